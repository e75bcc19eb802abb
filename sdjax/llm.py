"""`LLM`: vLLM's offline interface."""

import contextlib
import dataclasses
import itertools
import os
import types
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, Self

from sdjax._checks import check_switched_off
from sdjax.config import Name, Options
from sdjax.core.build import build_engine
from sdjax.core.core import PARTS, Engine
from sdjax.core.scheduling.sequence import Request
from sdjax.frontend.forking import check_not_forked
from sdjax.frontend.inputs import Checked, Intake
from sdjax.frontend.lock import YieldingLock
from sdjax.frontend.outputs import Job
from sdjax.frontend.progress import Progress
from sdjax.metrics import Metric
from sdjax.models import Checkpoint
from sdjax.outputs import RequestOutput, SpecStats
from sdjax.params import SamplingParams
from sdjax.text.prompts import Prompt, PromptReader

_Params = SamplingParams | Sequence[SamplingParams] | None
_Bar = bool | Callable[..., Any]

_OFF = {"chat_template_content_format": "auto"} | dict.fromkeys(
    ("guided_options_request", "lora_request", "mm_processor_kwargs", "priority", "tokenization_kwargs")
)
_OFF_IN_RESET = {"reset_connector": False, "reset_running_requests": False}
_GENERATION_FIELDS = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")} | {
    "max_new_tokens": "max_tokens"
}


class LLM:
    """A model, an optional drafter, and the engine that runs them.

    `model` is a hub id or a folder. The keywords are vLLM's; `sdjax.config.Options` lists them.

        llm = LLM("HuggingFaceTB/SmolLM2-1.7B-Instruct",
                  speculative_config={"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "num_speculative_tokens": 4})
        print(llm.generate("The future of AI is")[0].outputs[0].text)
    """

    def __init__(self, model: Name, tokenizer: Name | None = None, **keywords: Any) -> None:
        options = Options.parse({"model": model, "tokenizer": tokenizer, **keywords})
        checkpoint = Checkpoint(model, options.revision)
        config = checkpoint.config()
        eos_ids, self._defaults = _read_generation_config(checkpoint, options.generation_config)
        loaded = None
        if not options.skip_tokenizer_init:
            revision = options.tokenizer_revision or (None if tokenizer else options.revision)
            loaded = Checkpoint(tokenizer or model, revision).tokenizer()
            eos_ids |= {loaded.eos_token_id} - {None}
        check_not_forked()
        engine = build_engine(options, checkpoint, config, loaded)
        self._live_engine: Engine | None = engine
        self._reader = PromptReader(loaded, config.vocab_size, engine.limits.max_model_len)
        self._intake = Intake(options, self._reader, engine.vocabulary, eos_ids, engine.proposer_names)
        self._name, self._stats_at_reset = os.fspath(model), SpecStats()
        self._lock = YieldingLock()  # held for one step at a time, so that several threads' requests share steps
        self.llm_engine = types.SimpleNamespace(
            model_config=types.SimpleNamespace(model=self._name, max_model_len=engine.limits.max_model_len)
        )

    def generate(
        self, prompts: Any, sampling_params: _Params = None, use_tqdm: _Bar = True, **unsupported: Any
    ) -> list[RequestOutput]:
        """Completes one prompt or a list: each a string, {"prompt": ...} or {"prompt_token_ids": [...]}."""
        check_switched_off(unsupported, _OFF, "argument")
        several = isinstance(prompts, Sequence) and not isinstance(prompts, str | bytes)
        return self._run(
            _each(self._reader.read, prompts if several else [prompts], "prompt"), sampling_params, use_tqdm
        )

    def chat(
        self,
        messages: Any,
        sampling_params: _Params = None,
        use_tqdm: _Bar = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template_content_format: str | None = None,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """Replies to one conversation or a list of them, through the model's chat template."""
        check_switched_off(unsupported, _OFF, "argument")
        if chat_template_content_format not in (None, "auto", "string"):
            raise ValueError(
                f"chat_template_content_format={chat_template_content_format!r} is not supported; use 'string'"
            )
        template = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        prompts = _each(
            lambda one: self._reader.read_chat(one, **template), messages if several else [messages], "conversation"
        )
        return self._run(prompts, sampling_params, use_tqdm)

    def stream(
        self, prompt: Any, sampling_params: SamplingParams | None = None, **unsupported: Any
    ) -> Generator[RequestOutput, None, None]:
        """Yields outputs that hold only what is new. Closing the generator aborts the request."""
        check_switched_off(unsupported, _OFF, "argument")
        self._engine.check_ready()
        return self._stream(self._intake.job(self._reader.read(prompt), self._checked(sampling_params)))

    def warmup(self, use_tqdm: bool = True) -> int:
        """Compiles every program that later requests can need. Returns how many the engine then has."""
        with self._lock:
            engine = self._engine
            engine.check_ready()
            engine.runner.compiler.show_progress = False
            engine.warmup(use_tqdm)
            return len(engine.runner.compiler)

    def sleep(self, level: int | None = 1) -> None:
        """Aborts all requests and frees the device. Level 1 keeps the weights in host memory; level 2 drops them."""
        if isinstance(level, bool) or level not in (None, 1, 2):
            raise ValueError(f"sleep level must be 1 or 2, not {level!r}")
        with self._lock:
            self._engine.sleep(level or 1)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Wakes "weights", "kv_cache" or, by default, both."""
        if tags is not None and (not isinstance(tags, list | tuple | set) or any(tag not in PARTS for tag in tags)):
            raise ValueError(f"tags must be a list of {' and '.join(map(repr, PARTS))}, not {tags!r}")
        with self._lock:
            self._engine.wake_up(PARTS if tags is None else tags)

    def is_sleeping(self) -> bool:
        return bool(self._engine.asleep)

    def update_weights(self, weights: Mapping[str, Any] | Iterable[tuple[str, Any]], draft: bool = False) -> None:
        """Copies JAX or NumPy arrays, named and laid out as in Hugging Face's checkpoint, into target or drafter."""
        with self._lock:
            engine = self._engine
            model = engine.runner.drafter if draft else engine.runner.target
            if tensors := model.checked(weights):
                engine.update_weights(model, tensors)

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        """Only "reload_weights", which reads target and drafter from their checkpoints again."""
        if method != "reload_weights" or timeout is not None or args or kwargs:
            raise ValueError(
                f"collective_rpc({method!r}, ...) is not supported, only collective_rpc('reload_weights') with no "
                "further arguments; to set weights, call update_weights"
            )
        with self._lock:
            self._engine.reload_weights()
        return [None]

    def reset_prefix_cache(self, **unsupported: Any) -> bool:
        check_switched_off(unsupported, _OFF_IN_RESET, "argument")
        with self._lock:
            self._engine.scheduler.allocator.forget_all()
        return True

    def reset_draft_history(self) -> None:
        """Empties what "auto", "suffix" and "recycle" have kept of earlier requests' text."""
        with self._lock:
            self._engine.forget_history()

    def get_tokenizer(self) -> Any:
        return self._reader.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What `sampling_params=None` means: the values of the model's generation config."""
        try:
            return SamplingParams(**self._defaults)
        except ValueError as error:
            raise ValueError(f"in the model's generation config, {error}, by passing sampling_params") from error

    def get_metrics(self) -> list[Metric]:
        """Counters, gauges and histograms since construction, under vLLM's names."""
        with self._lock:
            return self._engine.statistics.read(self._engine.scheduler, self._name)

    def spec_stats(self, reset: bool = False) -> SpecStats:
        """Totals since construction or the last reset."""
        with self._lock:
            totals, before = dataclasses.replace(self._engine.statistics.spec), self._stats_at_reset
            if reset:
                self._stats_at_reset = totals
            return totals - before

    def shutdown(self) -> None:
        """Frees the weights, the caches and the compiled programs. So does dropping the last reference."""
        with self._lock:
            engine, self._live_engine = self._live_engine, None
            if engine:
                engine.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    @property
    def _engine(self) -> Engine:
        check_not_forked()
        if self._live_engine is None:
            raise RuntimeError("this LLM has been shut down; create a new one")
        return self._live_engine

    def _run(self, prompts: list[Prompt], sampling_params: _Params, use_tqdm: _Bar) -> list[RequestOutput]:
        self._engine.check_ready()
        jobs = list(map(self._intake.job, prompts, self._params_for(len(prompts), sampling_params)))
        requests = [request for job in jobs for request in job.requests]
        with contextlib.closing(Progress(requests, use_tqdm)) as progress, self._running(requests, bool(use_tqdm)):
            for request in requests:
                while not request.finished:
                    with self._lock:
                        progress.update(() if request.finished else self._engine.step())
        return [output for job in jobs if (output := job.news())]

    def _as_finished(
        self, prompts: Sequence[Prompt], params: SamplingParams
    ) -> Generator[tuple[int, RequestOutput], None, None]:
        """Each prompt's place and result. Only a few more than can run are in the engine at a time."""
        checked, waiting, jobs = self._checked(params), enumerate(prompts), dict[int, Job]()
        with self._running([], show_compiling=False) as requests:
            while True:
                with self._lock:
                    for index, prompt in itertools.islice(waiting, 2 * self._engine.limits.rows - len(jobs)):
                        jobs[index] = self._intake.job(prompt, checked)
                        for request in jobs[index].requests:
                            self._engine.add(request)
                    requests[:] = [request for job in jobs.values() for request in job.requests]
                    if not jobs:
                        return
                    self._engine.step()
                for index in [index for index, job in jobs.items() if job.finished]:
                    if output := jobs.pop(index).news():
                        yield index, output

    def _stream(self, job: Job) -> Generator[RequestOutput, None, None]:
        with self._running(job.requests, show_compiling=False):
            output = None
            while not (output and output.finished):
                with self._lock:
                    if not (output := job.news()):
                        self._engine.step()
                if output:
                    yield output

    @contextlib.contextmanager
    def _running(self, requests: list[Request], show_compiling: bool) -> Generator[list[Request], None, None]:
        """Whatever the list holds at the end is aborted."""
        try:
            with self._lock:
                self._engine.check_ready()
                self._engine.runner.compiler.show_progress = show_compiling
                for request in requests:
                    self._engine.add(request)
            yield requests
        finally:
            with self._lock:
                if self._live_engine:
                    self._live_engine.abort(requests)

    def _params_for(self, count: int, given: _Params) -> list[Checked]:
        if not isinstance(given, list | tuple):
            return [self._checked(given)] * count
        if len(given) != count:
            raise ValueError(f"there are {count} prompts but {len(given)} sampling_params; give one, or one per prompt")
        return _each(self._intake.check, given, "sampling_params")

    def _checked(self, params: Any) -> Checked:
        return self._intake.check(self.get_default_sampling_params() if params is None else params)


def _each(read: Callable[[Any], Any], items: Sequence[Any], noun: str) -> list[Any]:
    """Names the place of a bad item in a list."""
    results = []
    for index, item in enumerate(items):
        try:
            results.append(read(item))
        except ValueError as error:
            if len(items) == 1:
                raise
            raise ValueError(f"{noun} {index}: {error}") from error
    return results


def _read_generation_config(checkpoint: Checkpoint, choice: Name) -> tuple[frozenset[int], dict[str, Any]]:
    """The EOS ids and the default sampling values. "vllm" keeps only the former; a folder overrides both."""
    own = choice in ("auto", "vllm")
    chosen = checkpoint if own else Checkpoint(choice)
    fields = chosen.generation_config(required=not own)
    eos_ids = (checkpoint if fields["eos_token_id"] is None else chosen).eos_ids()
    values = {ours: fields[theirs] for theirs, ours in _GENERATION_FIELDS.items() if fields.get(theirs) is not None}
    return eos_ids, {} if choice == "vllm" else values
