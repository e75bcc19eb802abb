"""`AsyncLLM`: vLLM's interface for asyncio."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

from sdjax._utils.checks import check_bool, check_switched_off
from sdjax.compat.keywords import OFF_IN_ADD_REQUEST
from sdjax.errors import EngineDeadError, EngineNotReadyError
from sdjax.frontend.engine_args import EngineArgs
from sdjax.frontend.engine_thread import EngineThread, OutputStream
from sdjax.frontend.llm_engine import LLMEngine, check_level, check_mode, check_request_ids
from sdjax.frontend.outputs import RequestState
from sdjax.lora.request import LoRARequest
from sdjax.metrics import Metric
from sdjax.outputs import RequestOutput, SpecStats
from sdjax.sampling_params import RequestOutputKind, SamplingParams

_Result = TypeVar("_Result")


class AsyncLLM:
    """Steps an `LLMEngine` on a thread of its own. It works from any event loop, Jupyter's included.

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
        self._preparing: dict[object, str] = {}  # These calls of `generate` have not reached the thread yet.
        weakref.finalize(self, self._thread.stop, wait=False).atexit = False  # type: ignore[misc, unused-ignore]

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(LLMEngine.from_engine_args(engine_args))

    async def generate(
        self,
        prompt: Any,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        **unsupported: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs of `sampling_params.output_kind`. Cancelling or closing it aborts the request."""
        check_switched_off(unsupported, OFF_IN_ADD_REQUEST, "argument")
        call = object()
        self._preparing[call] = request_id
        try:
            request = await asyncio.to_thread(
                lambda: self.prepare(request_id, prompt, self.llm_engine.resolve(sampling_params, lora_request))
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
        """Each gets a last output whose finish reason is "abort". An id that is unknown or has finished is ignored."""
        ids = set(check_request_ids(request_id))
        for call, one in list(self._preparing.items()):
            if one in ids:
                self._preparing.pop(call, None)
        await self._call(lambda: self._thread.abort_ids(ids))

    async def abort_all(self) -> None:
        self._preparing.clear()
        await self._call(lambda: self._thread.abort_ids(None))

    # These three are `generate` in parts, for a consumer that has several prompts.

    def prepare(self, request_id: str, prompt: Any, params: Any, kind: RequestOutputKind | None = None) -> RequestState:
        """Checks and tokenizes a request. That can be slow, and any thread may do it."""
        return self.llm_engine.prepare(request_id, prompt, params, self._thread.inbox, kind)

    async def submit(self, stream: OutputStream, aborted: bool = False) -> None:
        """Returns when the engine has taken the stream's requests. Whatever happens, `release` must follow."""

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

        Those in the engine are aborted, or with mode="wait" finished first, or with "keep" frozen where they are.
        `clear_cache` then empties the prefix cache, and frozen requests are recomputed when they go on.
        """
        check_mode(mode)
        check_bool("clear_cache", clear_cache)
        await asyncio.wrap_future(await self._call(lambda: self._thread.pause(mode)))
        if clear_cache:
            await self.reset_prefix_cache(reset_running_requests=True)

    async def resume_generation(self) -> None:
        await self._call(self._thread.resume)

    async def is_paused(self) -> bool:
        return self._thread.paused

    # The calls of `LLMEngine`, which run between steps.

    async def sleep(self, level: int | None = 1, mode: str = "abort") -> None:
        check_level(level)
        check_mode(mode)
        asleep = self._thread.send(lambda: self.llm_engine.sleep(level, mode), after_requests=mode == "wait")
        await asyncio.wrap_future(asleep)

    async def sleep_if_idle(self) -> bool:
        return await self._call(self.llm_engine.sleep_if_idle)

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await self._call(lambda: self.llm_engine.wake_up(tags))

    async def is_sleeping(self) -> bool:
        return self.llm_engine.is_sleeping()

    async def update_weights(self, weights: Any, draft: bool = False) -> None:
        await self._call(lambda: self.llm_engine.update_weights(weights, draft))

    async def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        return await self._call(lambda: self.llm_engine.collective_rpc(method, timeout, args, kwargs))

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        return await asyncio.to_thread(self.llm_engine.add_lora, lora_request)

    async def remove_lora(self, lora_id: int) -> bool:
        return await asyncio.to_thread(self.llm_engine.remove_lora, lora_id)

    async def list_loras(self) -> set[int]:
        return await asyncio.to_thread(self.llm_engine.list_loras)

    async def warmup(self, use_tqdm: bool = True) -> int:
        return await self._call(lambda: self.llm_engine.warmup(use_tqdm))

    async def reset_prefix_cache(self, reset_running_requests: bool = False, **unsupported: Any) -> bool:
        return await self._call(lambda: self.llm_engine.reset_prefix_cache(reset_running_requests, **unsupported))

    async def reset_draft_history(self) -> None:
        await self._call(self.llm_engine.reset_draft_history)

    async def get_metrics(self) -> list[Metric]:
        return await self._call(self.llm_engine.get_metrics)

    async def spec_stats(self, reset: bool = False) -> SpecStats:
        return await self._call(lambda: self.llm_engine.spec_stats(reset))

    def get_tokenizer(self) -> Any:
        return self.llm_engine.get_tokenizer()

    @property
    def failure(self) -> str | None:
        """Why it serves no more, if it does not."""
        try:
            with contextlib.suppress(EngineNotReadyError):
                self.llm_engine.check_health()
        except EngineDeadError as error:
            return self._thread.failure or str(error)
        return self._thread.failure

    @property
    def errored(self) -> bool:
        return self.failure is not None

    async def check_health(self) -> None:
        """Raises `EngineDeadError` if a step has failed, or after `shutdown`, and otherwise what the engine's does."""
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
