"""Renders and tokenizes a parsed request, and checks it against the model and the server's limits."""

import dataclasses
import inspect
import itertools
import json
import secrets
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from sdjax.chat.tools import ToolUse
from sdjax.chat.turns import Chats, Turn, Wishes
from sdjax.frontend.adapters import Lora
from sdjax.frontend.inputs import InputProcessor, ResolvedParams
from sdjax.frontend.llm_engine import LLMEngine
from sdjax.sampling_params import SamplingParams
from sdjax.serve.constraints import check_properties
from sdjax.serve.errors import Refusal
from sdjax.serve.generation import Generation, ParsedRequest
from sdjax.serve.models import Models
from sdjax.serve.options import ServeOptions
from sdjax.serve.protocol import Body, Conversation, GenerationBody
from sdjax.serve.store import Store
from sdjax.text.conversations import read_template
from sdjax.text.image_reader import Attachments
from sdjax.text.prompts import Client, Prompt

_MAX_LOGPROBS = 2**22  # One reply holds at most this many.


class ServerContext(NamedTuple):
    """What a request needs of the server, or of the command that runs a batch file."""

    inputs: InputProcessor
    model_name: str
    models: Models
    chat_template: str | None
    check_room: Callable[[int], None]  # It raises a `Refusal` unless that many choices can be taken.
    chats: Chats
    options: ServeOptions
    store: Store
    client: Client | None = None  # A batch file has none, since it is the owner's.

    @classmethod
    def of(cls, engine: LLMEngine, options: ServeOptions, check_room: Callable[[int], None]) -> "ServerContext":
        """Reads the chat template and the adapters that the options name."""
        names = options.model_names() or [engine.model_config.model]
        chats = engine.inputs.chats.with_parsers(options.tool_call_parser, options.reasoning_parser)
        models: dict[str, Lora | None] = dict.fromkeys(names)
        for request in options.lora_requests():
            if request.lora_name in models:
                raise ValueError(f"lora_modules would give two models the name {request.lora_name!r}")
            models[request.lora_name] = engine.adapters.resolve(request)
        template = read_template(options.chat_template)
        store = Store(options.max_stored_bytes)
        return cls(engine.inputs, names[0], models, template, check_room, chats, options, store)


def prepare(request: ParsedRequest, context: ServerContext, id_prefix: str) -> Generation:
    """Returns the request, ready to run once its grammar is compiled. This can be slow, and any thread may do it."""
    body, source, reader = request.body, request.source, context.inputs.reader
    params = sampling_params(request, context)
    context.check_room(params.n * (len(source) if isinstance(source, list) else 1))

    turn, given = _turn_and_prompts(request, context)
    prompts = [_read(one, request, context, params.truncate_prompt_tokens) for one in given]
    client = context.client._replace(user=body.user_digest) if context.client else None
    prompts = [dataclasses.replace(prompt.salted(body.cache_salt), client=client) for prompt in prompts]

    model_name = body.model or context.model_name
    resolved = _resolve(params, turn, context)
    resolved = resolved._replace(lora=context.models[model_name], chats=context.chats)
    request_id = f"{id_prefix}{secrets.token_hex(12)}"
    generation = Generation(
        request_id, model_name, request, prompts, resolved, context.inputs.vocabulary, context.options
    )
    if _most_logprobs(generation, reader.max_model_len) > _MAX_LOGPROBS:
        raise Refusal(400, f"the reply could hold more than {_MAX_LOGPROBS} logprobs; ask for less", "logprobs")
    return generation


def render(conversation: Conversation, context: ServerContext) -> Turn:
    """Applies the chat template. That is code, so a request may set its variables, but nothing that chooses one."""
    variables = conversation.chat_template_kwargs
    signature = inspect.signature(context.inputs.reader.tokenizer.apply_chat_template)
    reserved = signature.parameters.keys() | {"messages", "self"}
    if any(name in reserved or isinstance(value, dict | list) for name, value in variables.items()):
        raise Refusal(400, "chat_template_kwargs may only give simple values to variables", "chat_template_kwargs")
    use = ToolUse.read(conversation.tools, conversation.tool_choice, conversation.parallel_tool_calls)
    hides_tools = use.mode == "none" and context.options.exclude_tools_when_tool_choice_none
    opens_a_turn = conversation.add_generation_prompt
    options: dict[str, Any] = {
        "chat_template": context.chat_template,
        "add_generation_prompt": not conversation.continue_final_message if opens_a_turn is None else opens_a_turn,
        "continue_final_message": conversation.continue_final_message,
    }
    if use.tools and not hides_tools:
        options["tools"] = [tool.for_template() for tool in use.tools]
    wishes = Wishes(use, conversation.reasoning_effort, context.options.default_chat_template_kwargs or {})
    return context.chats.turn(conversation.messages, variables | options, wishes)


def attachments(turn: Turn, conversation: Conversation, body: Body, context: ServerContext) -> Attachments:
    """Returns a turn's images. Requests share processed images only if they would share cached prefixes."""
    if conversation.mm_processor_kwargs and not context.options.trust_request_mm_kwargs:
        raise Refusal(400, "mm_processor_kwargs in a request needs --trust-request-mm-kwargs", "mm_processor_kwargs")
    sender = (body.user_digest, body.cache_salt) if isinstance(body, GenerationBody) else None
    return Attachments(turn.images, conversation.mm_processor_kwargs or None, (context.client, sender), is_served=True)


def _turn_and_prompts(request: ParsedRequest, context: ServerContext) -> tuple[Turn | None, Iterable[Any]]:
    """Returns the turn that stands for all of the request's conversations, if it has any, and its prompts.

    Each conversation of a batch repeats the tools, so it is rendered only when the one before it has been read.
    """
    if isinstance(request.source, Conversation):
        turn = render(request.source, context)
        return turn, [turn]
    if (settings := request.conversation_settings) is None:
        return None, request.source
    turns = (render(settings.model_copy(update={"messages": messages}), context) for messages in request.source)
    first = next(turns)
    return first, itertools.chain([first], (_if_alike(turn, first) for turn in turns))


def _if_alike(turn: Turn, first: Turn) -> Turn:
    """Returns the turn, if its reply begins as that of the first does."""
    if turn.thinking != first.thinking or (turn.dialect.is_own and turn.begun != first.begun):
        raise Refusal(400, "these conversations begin their replies differently; send them apart", "messages")
    return turn


def sampling_params(request: ParsedRequest, context: ServerContext) -> SamplingParams:
    """Returns the request's sampling parameters. What it leaves out comes from the model's generation config."""
    defaults: dict[str, Any] = {"max_tokens": None} | context.inputs.sampling_defaults
    given = request.body.sampling | {name: value for name, value in request.sampling.items() if value is not None}
    if given.get("logprob_token_ids") and given.pop("logprobs", None) is None:  # The ids take the count's place.
        raise Refusal(400, "logprob_token_ids needs logprobs, on a route that has them", "logprob_token_ids")
    wanted = request.response_format
    if wanted.type != "text" and "structured_outputs" in given:
        raise Refusal(400, "give response_format or structured_outputs, not both", "response_format")
    if wanted.type == "json_object":
        given["structured_outputs"] = {"json_object": True}
    elif wanted.type == "json_schema":
        given["structured_outputs"] = {"json": wanted.json_schema["schema"]}
    return SamplingParams(**defaults | given)


def _read(given: Any, request: ParsedRequest, context: ServerContext, limit: int | None) -> Prompt:
    """Reads one of the request's prompts, which is a turn, text or token ids."""
    reader, side = context.inputs.reader, request.body.truncation_side
    if isinstance(given, Turn):
        settings = request.conversation_settings or request.source
        assert isinstance(settings, Conversation)
        attached = attachments(given, settings, request.body, context)
        return reader.read_text(given.text, request.add_special_tokens, limit, side, attached)
    if isinstance(given, str):
        return reader.read_text(given, request.add_special_tokens, limit, side)
    return reader.read({"prompt_token_ids": given}, limit, side)


def _resolve(params: SamplingParams, turn: Turn | None, context: ServerContext) -> ResolvedParams:
    """Checks the parameters against the model, and refuses schemas that would take too long to compile."""
    if turn and turn.use.needs_grammar:
        check_properties(json.dumps([tool.parameters for tool in turn.use.allowed]))
    resolved = context.inputs.resolve_without_compiling(params)
    if resolved.source and resolved.source.is_large and resolved.source.kind == "json":
        check_properties(resolved.source.text)
    return resolved.in_turn(turn) if turn else resolved


def _most_logprobs(generation: Generation, max_model_len: int) -> int:
    """Returns how many logprobs the reply could hold."""
    params = generation.params
    count = 0
    if params.prompt_logprobs is not None:
        count += generation.prompt_tokens * (1 + params.prompt_logprobs)
    if params.logprobs is not None:
        longest = min(params.max_tokens or max_model_len, max_model_len)
        count += len(generation.prompts) * longest * (1 + params.logprobs)
    return params.n * count
