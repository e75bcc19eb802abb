"""`LLM`: vLLM's offline interface."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

from sdjax._utils.checks import check_switched_off
from sdjax._utils.progress import Progress
from sdjax.chat.parser import Message
from sdjax.chat.tools import ToolUse
from sdjax.chat.turns import Wishes
from sdjax.compat.keywords import OFF_IN_GENERATE
from sdjax.config import Name, Options
from sdjax.frontend.engine_args import EngineArgs, showing_options
from sdjax.frontend.inputs import ResolvedParams, check_priority
from sdjax.frontend.llm_engine import LLMEngine, ModelConfig
from sdjax.frontend.outputs import Inbox, RequestState
from sdjax.frontend.tokenization import Tokenization
from sdjax.lora.request import LoRARequest
from sdjax.metrics import Metric
from sdjax.outputs import RequestOutput, SpecStats
from sdjax.sampling_params import RequestOutputKind, SamplingParams
from sdjax.text.image_reader import Attachments
from sdjax.text.prompts import Prompt

if TYPE_CHECKING:
    from sdjax.frontend import keywords as hints

logger = logging.getLogger(__name__)

_Params = SamplingParams | Sequence[SamplingParams] | None
_Loras = LoRARequest | Sequence[LoRARequest | None] | None
_Priority = int | Sequence[int] | None
_Bar = bool | Callable[..., Any]
_Checked = list[tuple[Prompt, ResolvedParams]]


@showing_options
class LLM:
    """A model, an optional drafter, and the engine that runs them.

    The options have vLLM's names, and None means the default. Threads may share an `LLM`, and then share its steps.

    Example:
        llm = LLM(
            "HuggingFaceTB/SmolLM2-1.7B-Instruct",
            speculative_config={"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "num_speculative_tokens": 4},
        )
        print(llm.generate("The future of AI is")[0].outputs[0].text)
    """

    def __init__(self, model: Name, tokenizer: Name | None = None, **keywords: "Unpack[hints.Keywords]") -> None:
        self._start(LLMEngine(Options.parse({"model": model, "tokenizer": tokenizer, **keywords})))

    def _start(self, engine: LLMEngine) -> None:
        self.llm_engine = engine
        self._request_ids = map(str, itertools.count())

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        """Builds an `LLM` from `EngineArgs`, which holds the constructor's arguments."""
        if not isinstance(engine_args, EngineArgs):
            raise ValueError(f"engine_args must be sdjax.EngineArgs, not {type(engine_args).__name__}")
        return cls(**vars(engine_args))

    @classmethod
    def from_engine(cls, engine: LLMEngine) -> Self:
        """Returns an `LLM` over an engine that exists already."""
        llm = cls.__new__(cls)
        llm._start(engine)  # noqa: SLF001
        return llm

    @property
    def model_config(self) -> ModelConfig:
        """The model's name, and the longest request."""
        return self.llm_engine.model_config

    def __repr__(self) -> str:
        return f"LLM(model={self.model_config.model!r})"

    def generate(
        self,
        prompts: Any,
        sampling_params: _Params = None,
        use_tqdm: _Bar = True,
        *,
        lora_request: _Loras = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: _Priority = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """Completes one prompt or a list of them, and returns the results in the same order.

        Args:
            prompts: Each is a string, `{"prompt": ...}` or `{"prompt_token_ids": [...]}`. A dict may also have
                `"multi_modal_data": {"image": ...}`, with an image or a list of them.
            sampling_params: One for all prompts, or one for each. None takes the model's generation config.
            use_tqdm: Whether to show a progress bar, or a function that makes one as `tqdm` does.
            lora_request: The adapter of all prompts, or one for each.
            tokenization_kwargs: How prompts are tokenized and cut, such as
                `{"truncate_prompt_tokens": 512, "truncation_side": "right"}`.
            priority: vLLM's. It has no effect, since requests run in the order of their arrival.
            mm_processor_kwargs: Settings of the image processor, for the prompts that have none of their own.

        Raises:
            ValueError: If any prompt or parameter is bad. No request has started then.

        Example:
            for result in llm.generate(["Hello", "The future of AI is"], SamplingParams(max_tokens=32)):
                print(result.outputs[0].text)
        """
        check_switched_off(unsupported, OFF_IN_GENERATE, "argument")
        checked = self._check_prompts(prompts, sampling_params, lora_request, tokenization_kwargs, mm_processor_kwargs)
        check_priority(priority, len(checked))
        return self._run(checked, use_tqdm)

    def as_completed(
        self,
        prompts: Any,
        sampling_params: _Params = None,
        *,
        lora_request: _Loras = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[tuple[int, RequestOutput], None, None]:
        """Yields each prompt's index and result as it finishes. Closing the generator aborts the rest.

        The arguments are those of `generate`.

        Example:
            for index, result in llm.as_completed(prompts):
                print(index, result.outputs[0].text)
        """
        return self._as_completed(self._check_prompts(prompts, sampling_params, lora_request, tokenization_kwargs))

    def chat(
        self,
        messages: Any,
        sampling_params: _Params = None,
        use_tqdm: _Bar = True,
        *,
        lora_request: _Loras = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[Any] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template_content_format: str | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: _Priority = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """Replies to one conversation or a list of them, through the model's chat template.

        Beside its whole `text`, each output has that text's parts: `reasoning`, `content` and `tool_calls`.

        Args:
            messages: A list of dicts with a "role" and a "content", or a list of such lists. A content may be a list
                of parts, each text or an image.
            sampling_params: As for `generate`, and so are `use_tqdm`, `lora_request`, `tokenization_kwargs`,
                `priority` and `mm_processor_kwargs`.
            chat_template: A Jinja template to use in place of the engine's.
            add_generation_prompt: Ends the prompt with the start of the assistant's turn.
            continue_final_message: Goes on with the last message. It needs `add_generation_prompt=False`.
            tools: Tools in OpenAI's shape, or Python functions.
            tool_choice: "auto", "none", "required", or a dict that names a function or the allowed tools.
            parallel_tool_calls: With False, a reply has at most one call.
            reasoning_effort: Goes to the template. "none" turns thinking off, and any other value turns it on.
            chat_template_kwargs: Further variables for the template.
            chat_template_content_format: "auto", "string" or "openai". Each gives the template the form that it takes.

        Example:
            (result,) = llm.chat([{"role": "user", "content": "Name three rivers."}], SamplingParams(max_tokens=64))
            print(result.outputs[0].content)
        """
        check_switched_off(unsupported, OFF_IN_GENERATE, "argument")
        if chat_template_content_format not in (None, "auto", "string", "openai"):
            raise ValueError(
                f"chat_template_content_format={chat_template_content_format!r} is not supported; use 'auto'"
            )
        template = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations = messages if several else [messages]
        inputs = self.llm_engine.inputs
        use = _tool_use(template["tools"], tool_choice, parallel_tool_calls)

        def read(conversation: Any, resolved: ResolvedParams) -> tuple[Prompt, ResolvedParams]:
            turn = inputs.chats.turn(conversation, template, Wishes(use, reasoning_effort))
            limit = resolved.params.truncate_prompt_tokens
            attached = Attachments(turn.images, mm_processor_kwargs)
            prompt = resolved.tokenization.read_rendered(inputs.reader, turn.text, limit, attached)
            return prompt, inputs.resolve(resolved.in_turn(turn))

        checked = self._check(conversations, sampling_params, lora_request, tokenization_kwargs, read, "conversation")
        check_priority(priority, len(checked))
        results = self._run(checked, use_tqdm)
        for result, (_, resolved) in zip(results, checked, strict=True):
            _split_replies(result, resolved)
        return results

    def stream(
        self,
        prompt: Any,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int | None = None,
        **unsupported: Any,
    ) -> Generator[RequestOutput, None, None]:
        """Completes one prompt, and yields outputs that hold only what is new. Closing the generator aborts it.

        The arguments are those of `generate`, for a single prompt.

        Example:
            for chunk in llm.stream("The future of AI is"):
                print(chunk.outputs[0].text, end="")
        """
        check_switched_off(unsupported, OFF_IN_GENERATE, "argument")
        self.llm_engine.check_ready()
        check_priority(priority, 1)
        params = self.llm_engine.resolve(sampling_params, lora_request, tokenization_kwargs)
        request = self._prepare(prompt, params, Inbox(), RequestOutputKind.DELTA)
        return self._stream(request)

    def warmup(self, use_tqdm: bool = True) -> int:
        """Compiles every program that later requests can need. Returns how many the engine then has."""
        return self.llm_engine.warmup(use_tqdm)

    def sleep(self, level: int | None = 1, mode: str = "abort") -> None:
        """Frees the device until `wake_up`.

        Args:
            level: 1 keeps the weights in host memory, and 2 drops them.
            mode: Unfinished requests are aborted ("abort"), finished first ("wait"), or go on after waking ("keep").
        """
        self.llm_engine.sleep(level, mode)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Wakes "weights", "kv_cache" or, by default, both."""
        self.llm_engine.wake_up(tags)

    def is_sleeping(self) -> bool:
        """Returns whether the weights or the KV cache are asleep."""
        return self.llm_engine.is_sleeping()

    def update_weights(self, weights: Any, draft: bool = False) -> None:
        """Copies new weights into the target, or with `draft` into the drafter.

        `weights` is a `Decoder`, or JAX, NumPy or torch tensors by their Hugging Face names.

        Example:
            llm.update_weights(torch_model.state_dict())
        """
        self.llm_engine.update_weights(weights, draft)

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        """Reads target and drafter from their checkpoints again. The only `method` is "reload_weights"."""
        return self.llm_engine.collective_rpc(method, timeout, args, kwargs)

    def reset_prefix_cache(self, reset_running_requests: bool | None = False, **unsupported: Any) -> bool:
        """Empties the prefix cache, and returns True.

        With `reset_running_requests`, running requests compute their tokens again.
        """
        return self.llm_engine.reset_prefix_cache(reset_running_requests, **unsupported)

    def reset_draft_history(self) -> None:
        """Empties what "auto", "suffix" and "recycle" have kept of earlier requests' text."""
        self.llm_engine.reset_draft_history()

    def get_tokenizer(self) -> Any:
        """Returns the model's tokenizer, which is one of transformers'."""
        return self.llm_engine.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns what `sampling_params=None` means: the values of the model's generation config."""
        return self.llm_engine.inputs.default_params()

    def get_metrics(self) -> list[Metric]:
        """Returns counters, gauges and histograms since construction, under vLLM's names."""
        return self.llm_engine.get_metrics()

    def spec_stats(self, reset: bool = False) -> SpecStats:
        """Returns the totals of speculation since construction, or since the last call with `reset`."""
        return self.llm_engine.spec_stats(reset)

    def shutdown(self) -> None:
        """Frees the weights, the caches and the compiled programs. So does dropping the last reference."""
        self.llm_engine.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _check_prompts(
        self, prompts: Any, params: _Params, loras: _Loras, tokenization_kwargs: Any, mm_processor_kwargs: Any = None
    ) -> _Checked:
        several = isinstance(prompts, Sequence) and not isinstance(prompts, str | bytes)

        def read(prompt: Any, resolved: ResolvedParams) -> tuple[Prompt, ResolvedParams]:
            if isinstance(prompt, Mapping) and prompt.get("mm_processor_kwargs") is None:
                prompt = {**prompt, "mm_processor_kwargs": mm_processor_kwargs}
            return self.llm_engine.inputs.read(prompt, resolved), resolved

        return self._check(prompts if several else [prompts], params, loras, tokenization_kwargs, read, "prompt")

    def _check(
        self,
        items: Sequence[Any],
        given: _Params,
        loras: _Loras,
        tokenization_kwargs: Any,
        read: Callable[..., Any],
        noun: str,
    ) -> _Checked:
        """Returns each prompt or conversation as `read` gives it, with its parameters, before any of them runs."""
        engine = self.llm_engine
        engine.check_ready()
        params = _for_each_prompt(engine.inputs.resolve, given, len(items), "sampling_params")
        adapters = _for_each_prompt(engine.adapters.resolver(), loras, len(items), "lora_request")
        tokenization = Tokenization.parse(tokenization_kwargs, engine.info.max_model_len)
        pairs = zip(params, adapters, strict=True)
        params = [one._replace(lora=lora, tokenization=tokenization) for one, lora in pairs]
        return _each(read, list(zip(items, params, strict=True)), noun)

    def _prepare(
        self, prompt: Any, params: Any, inbox: Inbox, kind: RequestOutputKind = RequestOutputKind.FINAL_ONLY
    ) -> RequestState:
        return self.llm_engine.prepare(next(self._request_ids), prompt, params, inbox, kind)

    def _run(self, checked: _Checked, use_tqdm: _Bar) -> list[RequestOutput]:
        """Runs the requests to their ends, and returns their outputs in order."""
        inbox = Inbox(shows_compiling=bool(use_tqdm))
        requests = [self._prepare(prompt, params, inbox) for prompt, params in checked]
        outputs: dict[RequestState, RequestOutput] = {}
        progress = Progress(sum(len(request.choices) for request in requests), use_tqdm)
        with contextlib.closing(progress), self._aborting_at_exit(inbox):
            self.llm_engine.submit(requests)
            while len(outputs) < len(requests):
                finished = self.llm_engine.collect(inbox)
                for request, _ in finished:
                    request.raise_if_failed()
                outputs.update(finished)
                choices = sum(len(output.outputs) for _, output in finished)
                progress.update(choices, inbox.prompt_tokens, inbox.output_tokens)
        return [outputs[request] for request in requests]

    def _as_completed(self, checked: _Checked) -> Generator[tuple[int, RequestOutput], None, None]:
        """Runs the prompts for `as_completed`. At most twice as many as can run are in the engine at a time."""
        inbox = Inbox()
        waiting = enumerate(checked)
        running: dict[RequestState, int] = {}
        with self._aborting_at_exit(inbox):
            while True:
                room = 2 * self.llm_engine.info.max_num_seqs - len(running)
                if inbox.changed or (running and self.llm_engine.is_keeping_requests()):
                    room = 0  # The engine may be asleep, and what has finished is yielded first.
                for index, (prompt, params) in itertools.islice(waiting, room):
                    request = self._prepare(prompt, params, inbox)
                    self.llm_engine.submit([request])
                    running[request] = index
                if not running:
                    return
                for request, output in self.llm_engine.collect(inbox):
                    request.raise_if_failed()
                    yield running.pop(request), output

    def _stream(self, request: RequestState) -> Generator[RequestOutput, None, None]:
        with self._aborting_at_exit(request.inbox):
            self.llm_engine.submit([request])
            while True:
                for _, output in self.llm_engine.collect(request.inbox):
                    request.raise_if_failed()
                    finished = output.finished
                    yield output
                    if finished:
                        return

    @contextlib.contextmanager
    def _aborting_at_exit(self, inbox: Inbox) -> Generator[None, None, None]:
        """Aborts the inbox's unfinished requests when the `with` statement ends, however it does."""
        try:
            yield
        finally:
            self.llm_engine.abort(inbox.unfinished)


def _tool_use(tools: Any, choice: Any, parallel: Any) -> ToolUse:
    """Returns what a call of `chat` says of tools.

    A chat template may take tools in a shape of its own. Those only go to it, unless a choice is stated.
    """
    try:
        return ToolUse.read(tools, choice, parallel)
    except ValueError as error:
        if choice is not None or parallel is not None:
            raise
        logger.warning("No tool calls will be parsed: %s", error)
        return ToolUse()


def _split_replies(result: RequestOutput, resolved: ResolvedParams) -> None:
    """Fills in each output's `reasoning`, `content` and `tool_calls`."""
    assert resolved.turn
    for output in result.outputs:
        parser = resolved.turn.parser(result.prompt_token_ids, resolved.params)
        message = Message.of(parser.add(output)) if parser else Message(None, output.text, [])
        output.reasoning, output.content, output.tool_calls = message


def _for_each_prompt(resolve: Callable[[Any], Any], given: Any, count: int, name: str) -> list[Any]:
    """Resolves an argument that is one value for all prompts or a list of one for each, and returns such a list."""
    if not isinstance(given, list | tuple):
        return [resolve(given)] * count
    if len(given) != count:
        raise ValueError(f"there are {count} prompts but {len(given)} {name}; give one, or one per prompt")
    return _each(resolve, [(one,) for one in given], name)


def _each(function: Callable[..., Any], calls: Sequence[tuple[Any, ...]], noun: str) -> list[Any]:
    """Calls the function with each tuple of arguments. If there are several, an error names the bad one's place."""
    results = []
    for index, arguments in enumerate(calls):
        try:
            results.append(function(*arguments))
        except ValueError as error:
            if len(calls) == 1:
                raise
            raise ValueError(f"{noun} {index}: {error}") from error
    return results
