"""Measures tokens per second on real prompts. Contenders take turns, so that a noisy machine is fair to all."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm

from sdjax._utils.checks import check_int
from sdjax.bench.machine import Machine, measure_machine
from sdjax.bench.prompts import BenchPrompt, read_prompts
from sdjax.bench.table import format_table
from sdjax.llm import LLM
from sdjax.sampling_params import SamplingParams

DEFAULT_SAMPLING: dict[str, Any] = {"temperature": 0, "max_tokens": 96}
ALL_TASKS = "all"


@dataclasses.dataclass(frozen=True)
class Timing:
    """What one contender took for one batch of prompts."""

    prompt_tokens: int
    first_token_seconds: float  # It lasts until the first token of any of them.
    decode_seconds: float  # It lasts from then to the end.
    outputs: list[list[int]]
    steps: int | None = None  # These are the decode steps of all the requests.
    texts: list[str] = dataclasses.field(default_factory=list)


Contender = Callable[[list[list[int]]], Timing]


@dataclasses.dataclass(frozen=True)
class Summary:
    """One contender's speeds over some batches."""

    tokens_per_second: float  # It counts from each request's first token on.
    overall_tokens_per_second: float  # It includes the time of the prefill.
    prefill_tokens_per_second: float
    first_token_seconds: float
    tokens_per_step: float | None


@dataclasses.dataclass
class Report:
    """The timings of several contenders, which prints as a table.

    `timings` holds, for each contender, a timing for each entry of `tasks`. The first contender is the baseline.
    """

    tasks: list[str]
    timings: dict[str, list[Timing]]
    machine: Machine | None = None
    weight_bytes: int = 0  # These are the target's and the drafter's.
    step_bytes: int = 0  # A plain step reads this much of the weights.
    pool_bytes: int = 0
    peak_bytes: int = 0

    def summary(self, contender: str, task: str = ALL_TASKS) -> Summary:
        """Returns a contender's speeds over one task, or by default over all."""
        if task not in (*self.tasks, ALL_TASKS):
            raise ValueError(f"there is no task {task!r}; the tasks are {', '.join(dict.fromkeys(self.tasks))}")
        chosen = [
            one for name, one in zip(self.tasks, self.timings[contender], strict=True) if task in (name, ALL_TASKS)
        ]
        requests = sum(len(one.outputs) for one in chosen)
        tokens = sum(len(output) for one in chosen for output in one.outputs)
        first = sum(one.first_token_seconds for one in chosen)
        decode = sum(one.decode_seconds for one in chosen)
        steps = sum(one.steps or 0 for one in chosen)
        return Summary(
            (tokens - requests) / decode if decode else 0.0,
            tokens / (first + decode),
            sum(one.prompt_tokens for one in chosen) / first,
            first / len(chosen),
            (tokens - requests) / steps if steps else None,
        )

    def same_outputs(self, contender: str) -> tuple[int, int]:
        """Returns how many of the contender's outputs equal the baseline's, and how many there are."""
        ours = [output for one in self.timings[contender] for output in one.outputs]
        theirs = [output for one in self.timings[self._baseline] for output in one.outputs]
        return sum(a == b for a, b in zip(ours, theirs, strict=True)), len(ours)

    def __str__(self) -> str:
        tasks = list(dict.fromkeys(self.tasks))
        shown = dict.fromkeys([*tasks, ALL_TASKS] if len(tasks) > 1 else [ALL_TASKS])
        rows = [self._row(task, name) for task in shown for name in self.timings]
        lines = [format_table(list(rows[0]), [list(row.values()) for row in rows]), ""]
        for name in list(self.timings)[1:]:
            same, total = self.same_outputs(name)
            lines.append(f"{name}: {same} of {total} outputs equal those of {self._baseline}")
        if self.machine:
            lines.append(str(self.machine))
            lines.append(f"Bandwidth floor: {self.machine.bytes_per_second / self.step_bytes:.1f} plain steps/s")
        if self.peak_bytes:
            sizes = (size / 1e9 for size in (self.peak_bytes, self.weight_bytes, self.pool_bytes))
            lines.append("Peak memory: {:.2f} GB, with {:.2f} GB of weights and a {:.2f} GB pool".format(*sizes))
        return "\n".join(lines)

    @property
    def _baseline(self) -> str:
        return next(iter(self.timings))

    def _row(self, task: str, contender: str) -> dict[str, str]:
        own = self.summary(contender, task)
        baseline = self.summary(self._baseline, task).tokens_per_second
        alone = all(len(one.outputs) == 1 for one in self.timings[contender])  # In a batch, prefill overlaps decoding.
        return {
            "task": task,
            "engine": contender,
            "tokens/s": f"{own.tokens_per_second:.2f}",
            "speed-up": f"{own.tokens_per_second / baseline:.2f}" if baseline else "",
            "tokens/step": f"{own.tokens_per_step:.2f}" if own.tokens_per_step else "",
            "first token, s": f"{own.first_token_seconds:.2f}",
            "prefill tokens/s": f"{own.prefill_tokens_per_second:.1f}" if alone else "",
            "overall tokens/s": f"{own.overall_tokens_per_second:.2f}",
        }


def measure(
    llm: LLM,
    prompts: Sequence[BenchPrompt] | None = None,
    params: SamplingParams | None = None,
    batch_size: int = 1,
    use_tqdm: bool = True,
) -> Report:
    """Times an engine without its drafter and with it.

    Args:
        llm: The engine, which must have no requests.
        prompts: By default they are sdjax's own.
        params: By default they are greedy, with 96 tokens.
        batch_size: How many prompts run together.
        use_tqdm: Whether to show progress.

    Example:
        print(bench.measure(LLM(model, speculative_config="auto")))
    """
    params = params or SamplingParams(**DEFAULT_SAMPLING)
    engine = llm.llm_engine
    contenders = {"plain": time_llm(llm, dataclasses.replace(params, speculate=False))}
    if engine.info.proposers:
        contenders["speculative"] = time_llm(llm, params)
    prompts = read_prompts() if prompts is None else prompts
    report = compare(contenders, tokenize(llm, prompts), batch_size, use_tqdm)
    report.weight_bytes = engine.info.weight_bytes
    report.step_bytes = engine.info.step_bytes
    report.pool_bytes, report.peak_bytes = engine.memory_use()
    report.machine = measure_machine()  # It comes last, so that its arrays are not in the peak.
    return report


def compare(
    contenders: Mapping[str, Contender],
    prompts: Sequence[tuple[str, list[int]]],
    batch_size: int = 1,
    use_tqdm: bool = True,
) -> Report:
    """Runs every prompt through every contender. Each batch starts with the next contender in turn.

    Args:
        contenders: Functions from a batch of token ids to a `Timing`, by name. The first is the baseline.
        prompts: Pairs of a task and token ids.
        batch_size: How many prompts run together.
        use_tqdm: Whether to show progress.

    Example:
        bench.compare({"a": time_llm(a, params), "b": time_llm(b, params)}, [("qa", token_ids)])
    """
    if not prompts:
        raise ValueError("there are no prompts to time")
    check_int("batch_size", batch_size, 1)
    batches = [prompts[i : i + batch_size] for i in range(0, len(prompts), batch_size)]
    names = list(contenders)
    report = Report([], {name: [] for name in names})
    for turn, batch in enumerate(tqdm(batches, desc="Timing", disable=not use_tqdm)):
        tasks = {task for task, _ in batch}
        report.tasks.append(tasks.pop() if len(tasks) == 1 else "mixed")
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            report.timings[name].append(contenders[name]([ids for _, ids in batch]))
    return report


def time_llm(llm: LLM, params: SamplingParams) -> Contender:
    """Returns a contender for `compare` that generates with this engine and these parameters.

    With `speculate=False`, the steps are those of an engine that has no drafter at all.

    A run during which a program was compiled is thrown away and repeated. A drafter that remembers would then know the
    answer. So it is compiled in full now, and starts with no history.
    """
    engine = llm.llm_engine
    if params.speculate and engine.info.remembers:
        llm.warmup(use_tqdm=False)
        llm.reset_draft_history()
    params = dataclasses.replace(params, seed=params.seed or 0)  # Contenders then write the same text.

    def run(prompts: list[list[int]]) -> Timing:
        with contextlib.nullcontext() if params.speculate else engine.without_drafter():
            llm.reset_prefix_cache()
            programs = engine.load().programs
            steps = llm.spec_stats().num_steps
            results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
            has_compiled = engine.finish_compiling() > programs
        if has_compiled:
            return run(prompts)
        arrival = min(result.metrics.arrival_time for result in results)
        first = min(result.metrics.first_token_time or arrival for result in results)
        last = max(result.metrics.last_token_time or arrival for result in results)
        outputs = [output for result in results for output in result.outputs]
        steps = llm.spec_stats().num_steps - steps
        ids = [output.token_ids for output in outputs]
        texts = [output.text for output in outputs]
        return Timing(sum(map(len, prompts)), first - arrival, last - first, ids, steps, texts)

    return run


def tokenize(llm: LLM, prompts: Sequence[BenchPrompt]) -> list[tuple[str, list[int]]]:
    """Returns each prompt's task and token ids, as a user's turn if the model has a chat template."""
    return [(prompt.task, llm.llm_engine.inputs.reader.read_turn(prompt.text).token_ids) for prompt in prompts]
