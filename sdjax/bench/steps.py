"""Times one step of the whole engine, on dummy weights. It says nothing about acceptance."""

import dataclasses
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp

from sdjax.bench.machine import Machine, measure_machine
from sdjax.bench.shapes import SHAPES, folder_for
from sdjax.config import Options
from sdjax.core.runner.sizing import DoesNotFit
from sdjax.frontend.llm_engine import LLMEngine
from sdjax.llm import LLM
from sdjax.platform import allocator
from sdjax.platform.devices import default_device
from sdjax.sampling_params import RequestOutputKind, SamplingParams
from sdjax.spec import Draft, Proposer, Requests


class Case(NamedTuple):
    """A step to time."""

    model: str  # It is a name in SHAPES, a folder or a hub id.
    requests: int
    tokens: int  # Each request has this many new ones: 1 and its draft.
    context: int  # At 0 the step is a prefill of `tokens`.
    draft: str | None = None  # This is a draft model, "mtp" or "auto". With none, drafts cost nothing to make.
    depth: int | None = None  # This is a tree's. With none, the draft is a chain.
    quantization: str | None = None

    def __str__(self) -> str:
        model = f"{self.model} in {self.quantization}" if self.quantization else self.model
        if not self.context:
            return f"{model}, prefill of {self.tokens}"
        if self.draft == "auto":
            return f'{model}, {self.requests} x "auto", context {self.context}'
        drafts = f", {self.draft} {'tree' if self.depth else 'draft'}" if self.draft else ""
        return f"{model}, {self.requests} x {self.tokens}, context {self.context}{drafts}"

    def speculative_config(self, scratch: Path) -> Any:
        """Returns the drafter that makes such steps. Under "auto", `tokens` is only the most that a step may have."""
        if self.draft == "auto":
            return "auto"
        shape = {"num_speculative_tokens": self.depth or self.tokens - 1, "num_tree_nodes": self.tokens - 1}
        if self.draft == "mtp":
            return {"method": "mtp", **shape}
        if self.draft:
            return {"model": folder_for(self.draft, scratch), **shape}
        return {"proposer": _Filler(self.tokens - 1)} if self.context and self.tokens > 1 else None


class StepCost(NamedTuple):
    """What a step took, and the least that it could take."""

    case: Case
    seconds: float
    floor_seconds: float  # The machine needs this long to read the target's weights and cached keys and values.
    drafted: float = 0  # On average, a draft had this many nodes.

    def __str__(self) -> str:
        return f"{self.case!s:<58} {1e3 * self.seconds:9.2f} ms   floor {1e3 * self.floor_seconds:7.2f} ms"


_GPU_CASES = (
    Case("Qwen2.5-0.5B", 1, 1, 512),
    *(Case("Qwen2.5-3B", 1, tokens, 512) for tokens in (1, 6)),
    *(Case("Qwen2.5-3B", 1, tokens, 512, "Qwen2.5-0.5B") for tokens in (3, 6)),
    *(Case("Llama-3.1-8B", 1, tokens, 512) for tokens in (1, 32, 64)),
    Case("Llama-3.1-8B", 1, 6, 16000),
    *(Case("Llama-3.1-8B", 32, tokens, 1024) for tokens in (1, 4)),
    Case("Llama-3.1-8B", 1, 2048, 0),
    Case("Llama-3.1-8B", 1, 5, 512, "Llama-3.2-1B"),
    Case("Llama-3.1-8B", 1, 6, 512, "EAGLE-3-8B"),
    Case("Llama-3.1-8B", 1, 33, 512, "EAGLE-3-8B", depth=5),
    Case("Llama-3.1-8B", 1, 64, 512, "auto"),
)


_DIFFERENT_TOKENS = 128  # Every vocabulary has this many.


@dataclasses.dataclass(frozen=True)
class _Filler(Proposer):
    """Always proposes a full draft, of tokens that will not be accepted. They differ, or they would share experts."""

    def propose(self, weights: Any, state: Any, requests: Requests) -> tuple[Draft, Any]:
        tokens = jnp.arange(requests.num_rows * self.depth).reshape(-1, self.depth) % _DIFFERENT_TOKENS
        return Draft(tokens, jnp.zeros(tokens.shape), jnp.full(requests.num_rows, self.depth)), state


def cases_for(model: str | None) -> Sequence[Case]:
    """Returns the cases to time.

    With no model they are every standard one on a GPU, and the smallest shape on a CPU.
    """
    on_cpu = default_device().platform == "cpu"
    if not on_cpu and (standard := [case for case in _GPU_CASES if model in (None, case.model)]):
        return standard
    model = model or next(iter(SHAPES))
    return [*(Case(model, 1, tokens, 256) for tokens in (1, 6, 32)), Case(model, 8, 1, 256), Case(model, 1, 256, 0)]


def start_jax_for(options: dict[str, Any]) -> None:
    """Starts JAX with these `LLM` options' share of memory, which measuring the machine would ignore."""
    parsed = Options.parse({"model": "dummy"} | options)
    allocator.start_jax(parsed.gpu_memory_utilization, parsed.enable_sleep_mode)


def step_costs(
    cases: Sequence[Case] | None = None, machine: Machine | None = None, **options: Any
) -> Iterator[StepCost]:
    """Yields the cost of each case, timed on an engine of its own with steps queued back to back.

    Args:
        cases: The steps to time. By default they are the standard ones for this device.
        machine: Its bandwidth gives each step's floor. By default it is measured.
        **options: Keywords of `LLM`.

    Example:
        for cost in bench.step_costs(dtype="bfloat16"):
            print(cost)
    """
    start_jax_for(options)
    machine = machine or measure_machine()
    for case in cases or cases_for(None):
        with tempfile.TemporaryDirectory() as scratch:
            yield _step_cost(case, machine, Path(scratch), options)


def _step_cost(case: Case, machine: Machine, scratch: Path, options: dict[str, Any]) -> StepCost:
    steps = 8 if default_device().platform == "cpu" else 100
    most_steps = steps + case.requests * (1 + case.context // 128) + 9  # Some pass before all requests are running.
    tokens_per_step = case.tokens if case.draft else 1  # A dummy draft model may be always right.
    room = most_steps * tokens_per_step + 2 * case.tokens
    own: dict[str, Any] = {"load_format": "dummy", "skip_tokenizer_init": True}
    own["speculative_config"] = case.speculative_config(scratch)
    sizes: dict[str, Any] = {"max_model_len": case.context + room, "max_num_seqs": case.requests}
    sizes["quantization"] = case.quantization
    with LLM(folder_for(case.model, scratch), **sizes | options | own) as llm:
        info = llm.llm_engine.info
        if info.longest_requests_at_once < case.requests:
            raise DoesNotFit(f"{case}: the KV cache holds only {info.kv_cache_tokens} tokens")
        seconds = _time_decode(llm.llm_engine, case, steps) if case.context else _time_prefill(llm, case)
        stats = llm.spec_stats()
        drafted = stats.num_draft_tokens / max(1, stats.num_drafts)
        cached = case.requests * info.kv_bytes_read(case.context)
        return StepCost(case, seconds, (info.step_bytes + cached) / machine.bytes_per_second, drafted)


def _time_decode(engine: LLMEngine, case: Case, steps: int) -> float:
    params = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True, output_kind=RequestOutputKind.DELTA)
    written = {str(index): 0 for index in range(case.requests)}
    for index, request_id in enumerate(written):
        engine.add_request(request_id, {"prompt_token_ids": [index] * case.context}, params)
    while min(written.values()) < 3:
        for output in engine.step():
            written[output.request_id] += len(output.outputs[0].token_ids)
    engine.step()
    engine.finish_compiling()
    engine.step()
    started = time.perf_counter()
    for _ in range(steps):
        engine.step()
    seconds = (time.perf_counter() - started) / steps
    if engine.get_num_unfinished_requests() < case.requests:
        raise RuntimeError(f"{case}: a request ended while it was being timed")
    return seconds


def _time_prefill(llm: LLM, case: Case) -> float:
    times = []
    for first in range(4):
        prompt = [(first + place) % _DIFFERENT_TOKENS for place in range(case.tokens)]
        started = time.perf_counter()
        llm.generate({"prompt_token_ids": prompt}, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
        times.append(time.perf_counter() - started)
        llm.llm_engine.finish_compiling()
    return min(times)
