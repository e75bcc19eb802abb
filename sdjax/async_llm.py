"""`AsyncLLM`: vLLM's interface for asyncio."""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Mapping
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from sdjax._utils.checks import check_bool, check_switched_off
from sdjax.compat.keywords import OFF_IN_ADD_REQUEST
from sdjax.errors import EngineDeadError, EngineNotReadyError
from sdjax.frontend.engine_args import EngineArgs
from sdjax.frontend.engine_thread import EngineThread, OutputStream
from sdjax.frontend.inputs import check_priority
from sdjax.frontend.llm_engine import LLMEngine, check_level, check_mode, check_request_ids
from sdjax.frontend.outputs import RequestState
from sdjax.lora.request import LoRARequest
from sdjax.outputs import RequestOutput
from sdjax.sampling_params import RequestOutputKind, SamplingParams

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _coroutine_of(
    method: Callable[Concatenate[LLMEngine, _Arguments], _Result], between_steps: bool = True
) -> Callable[Concatenate["AsyncLLM", _Arguments], Coroutine[Any, Any, _Result]]:
    """Returns a method of `LLMEngine` as a coroutine of `AsyncLLM`, with the same signature and docstring.

    It runs on the engine's thread `between_steps`, or else on another thread, where it holds up no step.
    """

    @functools.wraps(method)
    async def call(self: "AsyncLLM", /, *arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        command = functools.partial(getattr(self.llm_engine, method.__name__), *arguments, **keywords)
        return await (self._call(command) if between_steps else asyncio.to_thread(command))

    return call


class AsyncLLM:
    """Steps an `LLMEngine` on a thread of its own. It works from any event loop, Jupyter's included.

    Args:
        llm_engine: The engine to step. `from_engine_args` builds a new one.

    Example:
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs("HuggingFaceTB/SmolLM2-135M-Instruct"))
        async for output in engine.generate("The future of AI is", SamplingParams(), "0"):
            print(output.outputs[0].text)
    """

    def __init__(self, llm_engine: LLMEngine) -> None:
        if not isinstance(llm_engine, LLMEngine):
            raise ValueError(f"AsyncLLM takes an LLMEngine, not {type(llm_engine).__name__}; see from_engine_args")
        self.llm_engine = llm_engine
        self.model_config = llm_engine.model_config
        self._thread = EngineThread(llm_engine)
        self._preparing: dict[object, str] = {}  # The request id of each call of `generate` that is still tokenizing.
        weakref.finalize(self, self._thread.stop, wait=False).atexit = False  # type: ignore[misc, unused-ignore]

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        """Builds an `LLMEngine` with these options, and returns an `AsyncLLM` over it."""
        return cls(LLMEngine.from_engine_args(engine_args))

    async def generate(
        self,
        prompt: Any,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int | None = 0,
        **unsupported: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Runs one request, and yields its outputs. Cancelling or closing the generator aborts the request.

        Args:
            prompt: A prompt in any form that `LLM.generate` takes.
            sampling_params: How to sample. Its `output_kind` says what each output holds.
            request_id: The name by which `abort` finds the request. Requests may share one.
            lora_request: The adapter to run under, if any.
            tokenization_kwargs: As for `LLM.generate`, and so is `priority`.
            **unsupported: vLLM's other arguments, which must be switched off.
        """
        check_switched_off(unsupported, OFF_IN_ADD_REQUEST, "argument")
        check_priority(priority, 1)
        settings = sampling_params, lora_request, tokenization_kwargs
        call = object()
        self._preparing[call] = request_id
        try:
            request = await asyncio.to_thread(
                lambda: self.prepare(request_id, prompt, self.llm_engine.resolve(*settings))
            )
        finally:
            was_aborted = self._preparing.pop(call, None) is None
        stream = OutputStream([request])
        try:
            await self.submit(stream, aborted=was_aborted)
            while stream.unfinished:
                for _, output in await stream.read():
                    yield output
        finally:
            self.release(stream)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Aborts the requests with this id, or with these ids. One that is unknown or has finished is ignored.

        Each gets a last output whose finish reason is "abort".
        """
        ids = check_request_ids(request_id)
        for call, one in list(self._preparing.items()):
            if one in ids:
                self._preparing.pop(call, None)
        await self._call(lambda: self._thread.abort_ids(ids))

    async def abort_all(self) -> None:
        """Aborts every request of this `AsyncLLM`, as `abort` does."""
        self._preparing.clear()
        await self._call(lambda: self._thread.abort_ids(None))

    # These three are `generate` in parts, for a consumer that has several prompts.

    def prepare(self, request_id: str, prompt: Any, params: Any, kind: RequestOutputKind | None = None) -> RequestState:
        """Checks and tokenizes a request. That can be slow, and any thread may do it."""
        return self.llm_engine.prepare(request_id, prompt, params, self._thread.inbox, kind)

    async def submit(self, stream: OutputStream, aborted: bool = False) -> None:
        """Hands the stream's requests to the engine. Whatever happens, `release` must follow.

        With `aborted`, they end before their first step.
        """

        def add() -> None:
            self._thread.add(stream)
            if aborted:
                self._thread.abort(stream.requests)

        await self._call(add)

    def release(self, stream: OutputStream) -> None:
        """Aborts what is left of the stream."""
        if stream.unfinished:
            self._thread.send(lambda: self._thread.abort(stream.requests))

    # Pausing, as around an update of the weights.

    async def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True) -> None:
        """Holds new requests back until `resume_generation`.

        Args:
            mode: What becomes of the requests in the engine. "abort" ends them, "wait" finishes them first, and
                "keep" freezes them where they are.
            clear_cache: Whether to empty the prefix cache then. Frozen requests are recomputed when they go on.

        Example:
            await engine.pause_generation(mode="keep")
            await engine.update_weights(policy)
            await engine.resume_generation()
        """
        check_mode(mode)
        check_bool("clear_cache", clear_cache)
        paused = await self._call(lambda: self._thread.pause(mode))
        await asyncio.wrap_future(paused)
        if clear_cache:
            await self.reset_prefix_cache(reset_running_requests=True)

    async def resume_generation(self) -> None:
        """Ends a pause. The requests that it has held back or frozen go on."""
        await self._call(self._thread.resume)

    async def is_paused(self) -> bool:
        """Returns whether a pause is on."""
        return self._thread.paused

    # The calls of `LLMEngine`.

    async def sleep(self, level: int | None = 1, mode: str = "abort") -> None:
        """Frees the device, as `LLMEngine.sleep` does. With mode="wait", requests stream until they have finished."""
        check_level(level)
        check_mode(mode)
        asleep = self._thread.send(lambda: self.llm_engine.sleep(level, mode), after_requests=mode == "wait")
        await asyncio.wrap_future(asleep)

    async def is_sleeping(self) -> bool:
        """Returns whether the weights or the KV cache are asleep. It waits for no step."""
        return self.llm_engine.is_sleeping()

    sleep_if_idle = _coroutine_of(LLMEngine.sleep_if_idle)
    wake_up = _coroutine_of(LLMEngine.wake_up)
    update_weights = _coroutine_of(LLMEngine.update_weights)
    collective_rpc = _coroutine_of(LLMEngine.collective_rpc)
    warmup = _coroutine_of(LLMEngine.warmup)
    reset_prefix_cache = _coroutine_of(LLMEngine.reset_prefix_cache)
    reset_draft_history = _coroutine_of(LLMEngine.reset_draft_history)
    get_metrics = _coroutine_of(LLMEngine.get_metrics)
    spec_stats = _coroutine_of(LLMEngine.spec_stats)
    add_lora = _coroutine_of(LLMEngine.add_lora, between_steps=False)
    remove_lora = _coroutine_of(LLMEngine.remove_lora, between_steps=False)
    list_loras = _coroutine_of(LLMEngine.list_loras, between_steps=False)

    def get_tokenizer(self) -> Any:
        """Returns the model's tokenizer."""
        return self.llm_engine.get_tokenizer()

    @property
    def failure(self) -> str | None:
        """The reason why it serves no more, or None while it does."""
        try:
            with contextlib.suppress(EngineNotReadyError):
                self.llm_engine.check_health()
        except EngineDeadError as error:
            return self._thread.failure or str(error)
        return self._thread.failure

    @property
    def errored(self) -> bool:
        """Whether it has stopped serving for good."""
        return self.failure is not None

    async def check_health(self) -> None:
        """Raises `EngineDeadError` after a failed step or `shutdown`, and otherwise what the `LLMEngine`'s does."""
        if failure := self._thread.failure:
            raise EngineDeadError(failure)
        self.llm_engine.check_health()

    def close(self) -> None:
        """Aborts its requests and ends its thread. The `LLMEngine` stays usable."""
        self._thread.stop(wait=True)

    def shutdown(self) -> None:
        """Closes it, and shuts the `LLMEngine` down."""
        self.close()
        self.llm_engine.shutdown()

    async def _call(self, command: Callable[[], _Result]) -> _Result:
        return await asyncio.wrap_future(self._thread.send(command))


AsyncLLMEngine = AsyncLLM
