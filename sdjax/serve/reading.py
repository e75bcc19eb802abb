"""From the JSON of a request to checked prompts and parameters. Every field is honoured or refused by name."""

import dataclasses
import inspect
import json
import reprlib
from collections.abc import Callable
from typing import Any

from sdjax._checks import check_bool, check_int
from sdjax.frontend.inputs import Checked
from sdjax.llm import LLM
from sdjax.params import SamplingParams
from sdjax.serve.errors import Refusal
from sdjax.text.prompts import Prompt

_OWN = ("max_tokens", "logprobs", "detokenize")  # the routes read these in ways of their own
_SAMPLING = [field.name for field in dataclasses.fields(SamplingParams) if field.name not in (*_OWN, "trace")]
_IGNORED = ("user", "metadata", "safety_identifier", "prompt_cache_key", "request_id")  # they only label a request
# What sdjax lacks, and the values beside null that switch each off.
_OFF: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none",),
    "function_call": ("none",),
    "parallel_tool_calls": (False,),
    "suffix": ("",),
    "store": (False,),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "priority": (0,),
}
_MAX_LOGPROBS = 2**22  # entries in one reply
_MAX_TEXT = 2**20  # characters or tokens, for /tokenize and /detokenize


@dataclasses.dataclass
class Order:
    """What to generate, and how the reply is to look."""

    prompts: list[Prompt]
    checked: Checked  # Its grammar is not compiled yet.
    stream: bool
    usage: bool  # a stream ends with it
    running_usage: bool  # and has it in each chunk
    token_ids: bool
    prompt_logprobs: bool  # asked for by that name
    echo: bool = False
    scores_only: bool = False  # max_tokens=0


class _Fields:
    def __init__(self, fields: Any, name: str = "the body") -> None:
        if not isinstance(fields, dict):
            raise ValueError(f"{name} must be a JSON object, not {reprlib.repr(fields)}")
        self._left = {key: value for key, value in fields.items() if value is not None and key not in _IGNORED}

    def take(self, name: str, default: Any = None) -> Any:
        return self._left.pop(name, default)

    def flag(self, name: str, default: bool = False) -> bool:
        return check_bool(name, self.take(name, default))

    def given(self, names: list[str]) -> dict[str, Any]:
        return {name: self.take(name) for name in names if name in self._left}

    def refuse_the_rest(self) -> None:
        for name, value in self._left.items():
            if value not in _OFF.get(name, ()):
                raise Refusal(400, f"the field {reprlib.repr(name)} is not supported; leave it out", name[:100])


class Reader:
    """Its methods take a request's body, may be slow, and may run on several threads at once."""

    def __init__(self, llm: LLM, name: str, template: str | None, check_room: Callable[[int], None]) -> None:
        self._llm, self._prompts, self._name, self._template = llm, llm._reader, name, template
        self._check_room = check_room

    def completion(self, body: bytes) -> Order:
        fields = self._open(body)
        given, echo, special = fields.take("prompt"), fields.flag("echo"), fields.flag("add_special_tokens", True)
        if not isinstance(given, str | list):
            raise Refusal(400, "prompt must be a string, a list of token ids, or a list of either", "prompt")
        several = isinstance(given, list) and given and isinstance(given[0], str | list)
        top, most = fields.take("logprobs"), fields.take("max_tokens", SamplingParams().max_tokens)
        values = {"logprobs": top, "max_tokens": max(1, check_int("max_tokens", most, 0))}

        def read(one: Any) -> Prompt:
            if isinstance(one, str):
                return self._prompts.read_text(one, special)
            return self._prompts.read({"prompt_token_ids": one})

        scores = top if echo else None
        order = self._order(fields, values, list(given) if several else [given], read, scores)
        return dataclasses.replace(order, echo=echo, scores_only=not most)

    def chat(self, body: bytes) -> Order:
        fields = self._open(body)
        messages, template = self._conversation(fields)
        top = check_int("top_logprobs", fields.take("top_logprobs", 0), 0)
        if not (wanted := fields.flag("logprobs")) and top:
            raise Refusal(400, "top_logprobs needs logprobs=true", "top_logprobs")
        most = fields.take("max_completion_tokens", fields.take("max_tokens", self._llm._defaults.get("max_tokens")))
        values = {"logprobs": top if wanted else None, "max_tokens": most}
        return self._order(fields, values, [messages], lambda one: self._prompts.read_chat(one, **template))

    def tokenize(self, body: bytes) -> dict[str, Any]:
        fields = self._open(body)
        text, spelled = fields.take("prompt"), fields.flag("return_token_strs")
        special = fields.flag("add_special_tokens", text is not None)
        if text is None:
            messages, template = self._conversation(fields)
            text = self._prompts.render(messages, **template)
        fields.refuse_the_rest()
        if not isinstance(text, str) or len(text) > _MAX_TEXT:
            raise Refusal(400, f"prompt must be a string of at most {_MAX_TEXT} characters", "prompt")
        tokens = self._prompts.encode(text, "the prompt", special)
        return {
            "count": len(tokens),
            "max_model_len": self._prompts.max_model_len,
            "tokens": tokens,
            "token_strs": self._prompts.tokenizer.convert_ids_to_tokens(tokens) if spelled else None,
        }

    def detokenize(self, body: bytes) -> dict[str, Any]:
        fields = self._open(body)
        tokens = fields.take("tokens")
        fields.refuse_the_rest()
        if not isinstance(tokens, list) or len(tokens) > _MAX_TEXT:
            raise Refusal(400, f"tokens must be a list of at most {_MAX_TEXT} token ids", "tokens")
        ids = [check_int("each of tokens", token, 0, self._prompts.vocab_size - 1) for token in tokens]
        return {"prompt": self._prompts.tokenizer.decode(ids, clean_up_tokenization_spaces=False)}

    def _open(self, body: bytes) -> _Fields:
        try:
            fields = _Fields(json.loads(body))
        except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
            raise ValueError(f"the body is not valid JSON: {error}") from error
        if (model := fields.take("model") or self._name) != self._name:
            raise Refusal(
                404, f"the model {reprlib.repr(model)} does not exist; this server has {self._name!r}", "model"
            )
        return fields

    def _conversation(self, fields: _Fields) -> tuple[Any, dict[str, Any]]:
        """A template is code, so a request may set its variables but none of the arguments that choose one."""
        variables, continues = fields.take("chat_template_kwargs", {}), fields.flag("continue_final_message")
        taken = inspect.signature(self._prompts.tokenizer.apply_chat_template).parameters.keys() | {"messages", "self"}
        if not isinstance(variables, dict) or any(
            name in taken or isinstance(value, dict | list) for name, value in variables.items()
        ):
            raise Refusal(400, "chat_template_kwargs may only give simple values to variables", "chat_template_kwargs")
        return fields.take("messages"), variables | {
            "chat_template": self._template,
            "add_generation_prompt": fields.flag("add_generation_prompt", not continues),
            "continue_final_message": continues,
        }

    def _order(
        self, fields: _Fields, own: dict[str, Any], given: list[Any], read: Callable[[Any], Prompt], echoed: Any = None
    ) -> Order:
        """`echoed` is how many logprobs an echo of the prompt shows."""
        values = self._llm._defaults | fields.given([*_SAMPLING, "best_of"]) | own
        scores = "prompt_logprobs" in values
        if echoed is not None and values.setdefault("prompt_logprobs", echoed) != echoed:
            raise Refusal(400, "with echo, prompt_logprobs must equal logprobs", "prompt_logprobs")
        if constraint := _constraint(fields.take("response_format", {"type": "text"})):
            if "structured_outputs" in values:
                raise Refusal(400, "give response_format or structured_outputs, not both", "response_format")
            values["structured_outputs"] = constraint
        options = _Fields(fields.take("stream_options", {}), "stream_options")
        form = fields.flag("stream"), options.flag("include_usage"), options.flag("continuous_usage_stats")
        token_ids = fields.flag("return_token_ids")
        salt = fields.take("cache_salt")
        options.flag("include_obfuscation")
        options.refuse_the_rest()
        fields.refuse_the_rest()
        params, intake = SamplingParams(**values), self._llm._intake
        self._check_room(params.n * len(given))
        prompts, checked = [read(one).salted(salt) for one in given], intake.check_without_compiling(params)
        params = checked.params
        if _logprobs(params, prompts, self._prompts.max_model_len) > _MAX_LOGPROBS:
            raise Refusal(400, f"the reply could hold more than {_MAX_LOGPROBS} logprobs; ask for less", "logprobs")
        return Order(prompts, checked, *form, token_ids, scores)


def _logprobs(params: SamplingParams, prompts: list[Prompt], context: int) -> int:
    """The most that a reply can hold."""
    read, written = (
        sum(len(one.token_ids) for one in prompts),
        len(prompts) * min(params.max_tokens or context, context),
    )
    sizes = ((read, params.prompt_logprobs), (written, params.logprobs))
    return params.n * sum(tokens * (1 + top) for tokens, top in sizes if top is not None)


def _constraint(response_format: Any) -> dict[str, Any] | None:
    fields = _Fields(response_format, "response_format")
    kind, details = fields.take("type"), fields.take("json_schema")
    fields.refuse_the_rest()
    if kind in ("text", "json_object"):
        return None if kind == "text" else {"json_object": True}
    if kind == "json_schema" and isinstance(details, dict) and "schema" in details:
        return {"json": details["schema"]}
    raise Refusal(
        400, "response_format needs the type text or json_object, or json_schema with a schema", "response_format"
    )
