"""`LLMEngine`: the one way to a model. `LLM`, `AsyncLLM`, the server and the commands are all built on it."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from sdjax._utils.checks import check_bool, check_float, check_switched_off
from sdjax.chat.turns import Chats
from sdjax.compat import keywords as vllm
from sdjax.config import Options
from sdjax.core.build import SharedTarget, build_core
from sdjax.core.messages import PARTS, Core, CoreLoad, MemoryUse
from sdjax.errors import EngineDeadError, EngineNotReadyError
from sdjax.frontend.adapters import Adapters
from sdjax.frontend.choice import Choice
from sdjax.frontend.engine_args import EngineArgs
from sdjax.frontend.forking import check_not_forked
from sdjax.frontend.inputs import InputProcessor, ResolvedParams, check_priority
from sdjax.frontend.lock import YieldingLock
from sdjax.frontend.model_executor import ModelExecutor
from sdjax.frontend.model_files import ModelFiles
from sdjax.frontend.outputs import Inbox, RequestState
from sdjax.frontend.requests import RequestTable
from sdjax.frontend.statistics import Statistics
from sdjax.frontend.tokenization import Tokenization
from sdjax.lora.request import LoRARequest
from sdjax.metrics import Metric
from sdjax.models.loading.checkpoint import with_stated_target
from sdjax.models.loading.published import with_published_drafter
from sdjax.outputs import RequestOutput, SpecStats
from sdjax.replicas import start_replicas
from sdjax.replicas.router import Router
from sdjax.sampling_params import RequestOutputKind, SamplingParams
from sdjax.text.detokenizer import Vocabulary
from sdjax.text.grammar_compiler import GrammarCompiler
from sdjax.text.prompts import PromptReader

SHUT_DOWN = "this engine has been shut down; create a new one"
_POLL = 0.01  # While requests are kept through a sleep, other threads look this often whether it has ended.


class ModelConfig(NamedTuple):
    """The part of vLLM's `model_config` that programs read: the model's name, and the longest request."""

    model: str
    max_model_len: int


class LLMEngine:
    """Takes requests, and runs one step at each call of `step`. Threads may share it.

    Args:
        options: The checked options. `from_engine_args` takes vLLM's keywords instead.
        shared_target: With this, `bench.compare` builds several engines over one copy of the target's weights.

    Example:
        engine = LLMEngine.from_engine_args(EngineArgs("HuggingFaceTB/SmolLM2-135M-Instruct"))
        engine.add_request("0", "The future of AI is", SamplingParams())
        while engine.has_unfinished_requests():
            for output in engine.step():
                print(output.outputs[0].text)
    """

    def __init__(self, options: Options, shared_target: SharedTarget | None = None) -> None:
        name = os.fspath(options.model)
        options = with_published_drafter(with_stated_target(options))
        files = ModelFiles.read(options)
        vocabulary, grammars = _text_tools(files)
        check_not_forked()
        core: Core
        if options.has_replicas:
            core = start_replicas(options, _build_replica)
        else:
            core = build_core(options, files.checkpoint, files.config, vocabulary, grammars, shared_target)
        images = files.image_reader(options, core.info)
        reader = PromptReader(
            files.tokenizer, files.config.vocab_size, core.info.max_model_len, files.chat_template, images
        )
        parsers = options.tool_call_parser, options.reasoning_parser
        chats = Chats(reader, vocabulary, files.eos_ids, files.checkpoint.fields()["model_type"], *parsers)

        self.options = options
        self.info = core.info
        self.model_config = ModelConfig(name, core.info.max_model_len)
        self.inputs = InputProcessor(options, chats, grammars, files.sampling_defaults, core.info.takes_predictions)
        self.adapters = Adapters(options, files, core.info.adaptable_modules)
        changes_distribution = bool(options.speculative_config and options.speculative_config.changes_distribution)
        self._statistics = [
            Statistics(core.info.draft_depth, not options.disable_log_stats, replica, changes_distribution)
            for replica in range(options.data_parallel_size)
        ]
        self._stats_at_reset = SpecStats()
        self._live: RequestTable | None = RequestTable(core, self._statistics)  # None after `shutdown`.
        self._lock = YieldingLock()  # It is held for one step at a time, so several threads' requests share steps.
        self._inbox = Inbox()  # This one is for `add_request` and `step`.
        self._kept_by: threading.Thread | None = None  # The thread that has called sleep(mode="keep").
        self._in_baseline = False

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        """Builds an engine from `EngineArgs`, which takes the options of `LLM`."""
        if not isinstance(engine_args, EngineArgs):
            raise ValueError(f"engine_args must be sdjax.EngineArgs, not {type(engine_args).__name__}")
        return cls(Options.parse(vars(engine_args)))

    # Requests by id, as in vLLM.

    def add_request(
        self,
        request_id: str,
        prompt: Any,
        params: SamplingParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        *,
        priority: int | None = 0,
        **unsupported: Any,
    ) -> str:
        """Checks and queues a request, and returns its id.

        Args:
            request_id: The name that its outputs carry, and that `abort_request` takes. Requests may share one.
            prompt: A prompt in any form that `LLM.generate` takes.
            params: How to sample. Its `output_kind` says what each output holds.
            arrival_time: When it arrived, as `time.time()` gives it, for the metrics. The default is now.
            lora_request: The adapter to run under, if any.
            tokenization_kwargs: As for `LLM.generate`, and so is `priority`.
            **unsupported: vLLM's other arguments, which must be switched off.
        """
        check_switched_off(unsupported, vllm.OFF_IN_ADD_REQUEST, "argument")
        check_priority(priority, 1)
        request = self.prepare(request_id, prompt, self.resolve(params, lora_request, tokenization_kwargs), self._inbox)
        if arrival_time is not None:
            request.arrival_time = check_float("arrival_time", arrival_time, 0)
        self.submit([request])
        return request_id

    def step(self) -> list[RequestOutput]:
        """Returns an output for each request of `add_request` that has news, and first runs a step if none has.

        The list may be empty, as during a long prompt.
        """
        return [output for _, output in self.collect(self._inbox)]

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Aborts the requests with this id, or with these ids. No output follows for them.

        An id that is unknown or has finished is ignored.
        """
        ids = check_request_ids(request_ids)

        def abort() -> None:
            requests = [one for one in self._inbox.unfinished | self._inbox.changed if one.request_id in ids]
            self._abort(requests)
            for request in requests:
                self._inbox.changed.pop(request, None)

        self._lock.run_after_current_work(abort)

    def get_num_unfinished_requests(self) -> int:
        """Returns how many requests are unfinished, among those of every caller.

        One of `add_request` counts until `step` has returned its last output.
        """
        with self._lock:
            return len(self._requests.unfinished) + sum(request.finished for request in self._inbox.changed)

    def has_unfinished_requests(self) -> bool:
        """Returns whether any caller has an unfinished request."""
        return self.get_num_unfinished_requests() > 0

    # Requests by handle. Each caller that shares the engine with others has an inbox of its own.

    def resolve(self, params: Any, lora_request: Any, tokenization_kwargs: Any = None) -> ResolvedParams:
        """Checks a request's settings, and returns what `prepare` takes as its `params`."""
        tokenization = Tokenization.parse(tokenization_kwargs, self.info.max_model_len)
        return self.inputs.resolve(params)._replace(lora=self.adapters.resolve(lora_request), tokenization=tokenization)

    def prepare(
        self, request_id: str, prompt: Any, params: Any, inbox: Inbox, kind: RequestOutputKind | None = None
    ) -> RequestState:
        """Checks and tokenizes a request, without holding up any step. `kind` overrules `params.output_kind`."""
        if not isinstance(request_id, str):
            raise ValueError(f"request_id must be a string, not {request_id!r}")
        resolved = self.inputs.resolve(params)
        read = self.inputs.read(prompt, resolved)
        choices = [
            Choice(sequence, self.inputs.vocabulary, self.info.proposers)
            for sequence in self.inputs.sequences(read, resolved)
        ]
        kind = kind or resolved.params.output_kind
        return RequestState(request_id, read, resolved, choices, inbox, kind, self.info.draft_depth)

    def submit(self, requests: Iterable[RequestState]) -> None:
        """Queues requests that `prepare` has made."""
        with self._lock:
            self.check_ready()
            for request in requests:
                self._requests.add(request)

    def collect(self, inbox: Inbox) -> list[tuple[RequestState, RequestOutput]]:
        """Returns the inbox's news. If it has none, a step runs first."""
        with self._lock:
            if inbox.changed or not self._requests.unfinished:
                return inbox.take()
            # The thread that put the engine to sleep would wait for itself, so it gets an error.
            if not self.is_keeping_requests() or self._kept_by is threading.current_thread():
                self._step(inbox.shows_compiling)
                return inbox.take()
        time.sleep(_POLL)
        return []

    def take(self, inbox: Inbox) -> list[tuple[RequestState, RequestOutput]]:
        """Returns the inbox's news, and runs no step."""
        with self._lock:
            return inbox.take()

    def abort(self, requests: Iterable[RequestState]) -> None:
        """Aborts the requests. Each that has not finished gets a last output, whose finish reason is "abort"."""
        self._lock.run_after_current_work(lambda: self._abort(requests))

    # Sleep and weights.

    def sleep(self, level: int | None = 1, mode: str = "abort") -> None:
        """Frees the device's memory until `wake_up`.

        Args:
            level: 1 keeps the weights in host memory, and 2 drops them.
            mode: What becomes of unfinished requests. "abort" ends them, "wait" finishes them first, and with "keep"
                they go on after waking.

        Example:
            engine.sleep(level=2)
            engine.wake_up(tags=["weights"])
            engine.update_weights(policy)
            engine.wake_up(tags=["kv_cache"])
        """
        check_level(level)
        check_mode(mode)
        with self._lock:
            if self._in_baseline:
                raise RuntimeError("the engine cannot sleep within without_drafter()")
            if mode == "abort":
                self._requests.abort(self._requests.unfinished)
            while mode == "wait" and self._requests.unfinished:
                self._step(show_compiling=False)
            self._kept_by = threading.current_thread() if mode == "keep" else None
            self._change_core("sleep", level or 1)

    def sleep_if_idle(self) -> bool:
        """Sleeps at level 1, unless it is asleep already or any caller has a request. Returns whether it did."""
        with self._lock:
            is_idle = not (self.is_sleeping() or self._requests.unfinished or self._in_baseline)
            if is_idle:
                self.sleep()
            return is_idle

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Wakes the parts that `tags` lists: "weights", "kv_cache" or, by default, both."""
        tags = PARTS if tags is None else tags
        if not isinstance(tags, list | tuple | set) or any(tag not in PARTS for tag in tags):
            raise ValueError(f"tags must be a list of {' and '.join(map(repr, PARTS))}, not {tags!r}")
        self._change_core("wake_up", tags)

    def is_sleeping(self) -> bool:
        """Returns whether the weights or the KV cache are asleep."""
        return self._core.is_sleeping()

    def is_keeping_requests(self) -> bool:
        """Returns whether requests wait for the engine to be ready again, after sleep(mode="keep")."""
        if self._kept_by is not None:
            with self._lock, contextlib.suppress(EngineNotReadyError):
                self.check_ready()
        return self._kept_by is not None

    def check_ready(self) -> None:
        """Raises `EngineNotReadyError` while it is asleep or lacks weights."""
        with self._lock:
            self._core.check_ready()
            self._kept_by = None

    def check_health(self) -> None:
        """Raises `EngineNotReadyError` while no replica is up, and `EngineDeadError` if none will be again."""
        self._core.check_health()

    def update_weights(self, weights: Any, draft: bool = False) -> None:
        """Copies new weights into the target or the drafter. Unfinished requests are recomputed with them.

        Args:
            weights: A `Decoder`, or a mapping or pairs of Hugging Face's names and JAX, NumPy or torch tensors. They
                may be a part of the model.
            draft: Whether they are the drafter's.
        """
        with self._lock:
            if tensors := self._rpc("check_weights", weights, draft):
                self._requests.weight_version += not draft
                self._change_core("update_weights", tensors, draft)

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        """Reads target and drafter from their checkpoints again, given the method "reload_weights".

        The signature is vLLM's. Any other method or argument is refused.
        """
        if method != "reload_weights" or timeout is not None or args or kwargs:
            raise ValueError(
                f"collective_rpc({method!r}, ...) is not supported, only collective_rpc('reload_weights') with no "
                "further arguments; to set weights, call update_weights"
            )
        with self._lock:
            self._requests.weight_version += 1  # Even a reload that fails gives up the old weights.
            try:
                self._change_core("reload_weights")
            except EngineNotReadyError:  # It was refused before it began.
                self._requests.weight_version -= 1
                raise
        return [None]

    @property
    def model_executor(self) -> ModelExecutor:
        """vLLM's way to `update_weights`, which TRL takes."""
        return ModelExecutor(self.update_weights)

    @property
    def weight_version(self) -> int:
        """The number of calls that have changed the target's weights."""
        return self._requests.weight_version

    def lend_models(self, borrower: Callable[..., Any]) -> Any:
        """Returns `borrower(target, drafter, proposer)`, which runs where the weights are, in the cache's memory."""
        with self._lock:
            self.check_ready()
            if self._in_baseline:
                raise RuntimeError("the engine has no drafter within without_drafter()")
            return self._change_core("lend_models", borrower)

    # Adapters. A request loads its own, so these only check one early, or free host memory.

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Reads and checks an adapter before any request needs it. Returns True."""
        return self.adapters.resolve(lora_request) is not None

    def remove_lora(self, lora_id: int) -> bool:
        """Frees an adapter's host memory, and returns whether it was held. Requests that use it go on."""
        return self.adapters.remove(lora_id)

    def list_loras(self) -> set[int]:
        """Returns the ids of the adapters that are held in host memory."""
        return self.adapters.ids()

    # Caches, figures and the end.

    def warmup(self, use_tqdm: bool = True) -> int:
        """Compiles every program that later requests can need, and returns how many the engine then has.

        `use_tqdm` shows a progress bar.
        """
        with self._lock:
            self.check_ready()
            self._change_core("warmup", use_tqdm)
            return self.load().programs

    def finish_compiling(self) -> int:
        """Waits for the programs that are compiling in the background. Returns how many the engine then has."""
        self._rpc("finish_compiling")
        return self.load().programs

    def reset_prefix_cache(self, reset_running_requests: bool | None = False, **unsupported: Any) -> bool:
        """Empties the prefix cache, and returns True.

        With `reset_running_requests`, those are recomputed too. They keep their tokens.
        """
        check_switched_off(unsupported, vllm.OFF_IN_RESET, "argument")
        recompute = check_bool("reset_running_requests", reset_running_requests or False)
        self._change_core("reset_prefix_cache", recompute)
        return True

    def reset_encoder_cache(self) -> None:
        """Does nothing, since an update of the weights leaves nothing stale. TRL calls it after each."""

    def reset_draft_history(self) -> None:
        """Empties what "auto", "suffix" and "recycle" have kept of earlier requests' text."""
        self._change_core("reset_draft_history")

    def get_tokenizer(self) -> Any:
        """Returns the model's tokenizer."""
        return self.inputs.reader.tokenizer

    def get_metrics(self) -> list[Metric]:
        """Returns counters, gauges and histograms since construction, under vLLM's names."""
        with self._lock:
            load = self._core.load()
            return [metric for one in self._statistics for metric in one.read(load, self.model_config.model)]

    def spec_stats(self, reset: bool = False) -> SpecStats:
        """Returns the totals of speculation since construction or the last reset. `reset` starts them again."""
        with self._lock:
            totals = sum((one.spec for one in self._statistics), SpecStats())
            since_reset = totals - self._stats_at_reset
            if reset:
                self._stats_at_reset = totals
            return since_reset

    def load(self) -> CoreLoad:
        """Returns the core's gauges and counters, such as its running and waiting sequences."""
        with self._lock:
            return self._core.load()

    def memory_use(self) -> MemoryUse:
        """Returns the bytes of the pools and rows, and the peak on a device."""
        return self._rpc("memory_use")

    def run_largest_dummy_step(self) -> None:
        """Runs the step that needs the most memory, on no requests."""
        with self._lock:
            self.check_ready()
            self._change_core("run_largest_dummy_step")

    @contextlib.contextmanager
    def without_drafter(self) -> Iterator[None]:
        """Runs every caller's steps within the block on a second core, which has the same weights and no drafter.

        It is a benchmark's baseline. There must be no requests at the start, and those left at the end are aborted.
        """
        with self._lock:
            self.check_ready()
            if self._requests.unfinished or self._in_baseline:
                raise RuntimeError("without_drafter() cannot be nested, and needs an engine that has no requests")
            self._in_baseline = True
            core = self._core
        try:
            with self._lock:
                self._requests.switch_to(self._change_core("enter_baseline") or core)
            yield
        finally:
            with self._lock:
                self._in_baseline = False
                self._requests.switch_to(core)
                self._change_core("leave_baseline")

    def shutdown(self) -> None:
        """Frees the weights, the caches and its own programs. So does dropping the last reference."""
        with self._lock:
            requests = self._live
            self._live = None
            if requests:
                requests.abort(requests.unfinished)
                requests.core.shutdown()

    def is_shut_down(self) -> bool:
        """Returns whether `shutdown` has been called."""
        return self._live is None

    @property
    def _core(self) -> Core:
        return self._requests.core

    @property
    def _requests(self) -> RequestTable:
        check_not_forked()
        if self._live is None:
            raise EngineDeadError(SHUT_DOWN)
        return self._live

    def _rpc(self, method: str, *arguments: Any) -> Any:
        """Makes one of the control calls that `Core` lists, between steps, at the core or at its replicas."""
        with self._lock:
            core = self._core
            if isinstance(core, Router):
                return core.rpc(method, *arguments)
            return getattr(core, method)(*arguments)

    def _change_core(self, method: str, *arguments: Any) -> Any:
        """Makes a control call that changes the core. If that does not return, the core is started again."""
        with self._lock, self._requests.changing_core():
            return self._rpc(method, *arguments)

    def _abort(self, requests: Iterable[RequestState]) -> None:
        if self._live:
            self._requests.abort(requests)

    def _step(self, show_compiling: bool) -> None:
        self._core.check_ready()
        self._kept_by = None
        self._requests.step(show_compiling)


def _text_tools(files: ModelFiles) -> tuple[Vocabulary | None, GrammarCompiler]:
    vocabulary = None if files.tokenizer is None else Vocabulary(files.tokenizer)
    return vocabulary, GrammarCompiler(files.tokenizer, files.config.vocab_size, files.eos_ids)


def _build_replica(options: Options) -> Core:
    """Builds a replica's core in its own process. That may be on another machine, so it finds the files again."""
    files = ModelFiles.read(options)
    return build_core(options, files.checkpoint, files.config, *_text_tools(files))


def check_level(level: Any) -> None:
    if isinstance(level, bool) or level not in (None, 1, 2):
        raise ValueError(f"sleep level must be 1 or 2, not {level!r}")


def check_mode(mode: Any) -> None:
    if not isinstance(mode, str) or mode not in ("abort", "wait", "keep"):
        raise ValueError(f"mode must be 'abort', 'wait' or 'keep', not {mode!r}")


def check_request_ids(given: Any) -> set[str]:
    """Returns one request id, or several, as a checked set."""
    ids = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for one in ids:
        if not isinstance(one, str):
            raise ValueError(f"a request id is a string, not {one!r}")
    return set(ids)
