"""Times contenders on real prompts. They take turns, so that a noisy machine is fair to all."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from sdjax.acceptance import DepthCounts
from sdjax.bench.prompts import BenchPrompt, Question
from sdjax.bench.report import Place, Report
from sdjax.bench.timing import Contender, Timing
from sdjax.llm import LLM
from sdjax.sampling_params import SamplingParams
from sdjax.text.prompts import PromptReader

DEFAULT_SAMPLING: dict[str, Any] = {"temperature": 0, "max_tokens": 96}


class Entrant(NamedTuple):
    """A contender, with what is needed to hold a conversation with it, and to repeat one."""

    run: Contender
    reader: PromptReader | None = None  # Without one, it takes only token ids.
    forget: Callable[[], None] = lambda: None  # It empties what a drafter has learned of the answers.

    @classmethod
    def of(cls, llm: LLM, params: SamplingParams) -> "Entrant":
        engine = llm.llm_engine
        entrant = cls(time_llm(llm, params), engine.inputs.reader)
        remembers = params.speculate and _remembers(llm)
        return entrant._replace(forget=llm.reset_draft_history) if remembers else entrant


def checked_params(params: SamplingParams | None) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        raise ValueError(f"params must be sdjax.SamplingParams, not {type(params).__name__}")
    return params or SamplingParams(**DEFAULT_SAMPLING)


def take_turns(
    entrants: Mapping[str, Entrant], questions: Sequence[Question], batch_size: int, turns: int, use_tqdm: bool
) -> Report:
    """Puts every question to every entrant, `turns` times over. Each batch starts with the next entrant."""
    batches = [questions[start : start + batch_size] for start in range(0, len(questions), batch_size)]
    places = list(itertools.starmap(Place, itertools.product(range(turns), range(len(batches)))))
    names = list(entrants)
    report = Report([], {name: [] for name in names})
    for place in tqdm(places, desc="Timing", disable=not use_tqdm):
        batch = batches[place.batch]
        first = (place.turn + place.batch) % len(names)
        for name in names[first:] + names[:first]:
            if place.turn and not place.batch:
                entrants[name].forget()
            report.timings[name] += _converse(entrants[name], batch)

        tasks = {question.task for question in batch}
        exchanges = max(len(question.turns) for question in batch)
        report.tasks += [tasks.pop() if len(tasks) == 1 else "mixed"] * exchanges
        report.places += [place] * exchanges
    return report


def _converse(entrant: Entrant, questions: Sequence[Question]) -> list[Timing]:
    """Returns a timing for each turn of these questions. A later turn follows the entrant's own answers."""
    timings = []
    answers: list[list[str]] = [[] for _ in questions]
    for turn in range(max(len(question.turns) for question in questions)):
        going_on = [index for index, question in enumerate(questions) if turn < len(question.turns)]
        timing = entrant.run([prompt_ids(entrant.reader, questions[index], answers[index]) for index in going_on])
        choices = len(timing.outputs) // len(going_on)
        for place, index in enumerate(going_on):
            answers[index].append(timing.texts[place * choices] if timing.texts else "")
        timings.append(timing)
    return timings


def prompt_ids(reader: PromptReader | None, question: Question, answers: Sequence[str]) -> Any:
    """Returns the token ids of a question's turn that follows these answers. What is no text is passed on as it is."""
    asked = question.turns[: len(answers) + 1]
    if not isinstance(asked[-1], str):
        return asked[-1]
    if reader is None:
        raise ValueError("a contender that is a function takes token ids, so give prompts as pairs of a task and ids")
    earlier = [text for exchange in zip(asked, answers, strict=False) for text in exchange]
    return reader.read_turn(asked[-1], list(map(str, earlier))).token_ids


def time_llm(llm: LLM, params: SamplingParams) -> Contender:
    """Returns a contender for `compare` that generates with this engine and these parameters.

    With `speculate=False`, the steps are those of an engine that has no drafter at all.

    A run during which a program was compiled is thrown away and repeated. A drafter that remembers would then know the
    answer. So it is compiled in full now, and starts with no history.
    """
    engine = llm.llm_engine
    if params.speculate and _remembers(llm):
        llm.warmup(use_tqdm=False)
        llm.reset_draft_history()
    params = dataclasses.replace(params, seed=params.seed or 0)  # Contenders then write the same text.

    def run(prompts: list[list[int]]) -> Timing:
        with contextlib.nullcontext() if params.speculate else engine.without_drafter():
            llm.reset_prefix_cache()
            programs = engine.load().programs
            before = llm.spec_stats()
            results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
            has_compiled = engine.finish_compiling() > programs
        if has_compiled:
            return run(prompts)
        arrival = min(result.metrics.arrival_time for result in results)
        first = min(result.metrics.first_token_time or arrival for result in results)
        last = max(result.metrics.last_token_time or arrival for result in results)
        outputs = [output for result in results for output in result.outputs]
        stats = llm.spec_stats() - before
        stats = dataclasses.replace(stats, changes_distribution=stats.changes_distribution and params.speculate)
        depths = sum((result.metrics.depth_counts for result in results), DepthCounts())
        ids = [output.token_ids for output in outputs]
        texts = [output.text for output in outputs]
        return Timing(sum(map(len, prompts)), first - arrival, last - first, ids, stats.num_steps, texts, stats, depths)

    return run


def _remembers(llm: LLM) -> bool:
    """Returns whether the drafter may learn from earlier requests, as any in plain Python may."""
    speculative = llm.llm_engine.options.speculative_config
    return llm.llm_engine.info.remembers or bool(speculative and speculative.host_proposer is not None)


def tokenize(llm: LLM, prompts: Sequence[BenchPrompt]) -> list[tuple[str, list[int]]]:
    """Returns each prompt's task and token ids, as a user's turn if the model has a chat template."""
    return [(prompt.task, llm.llm_engine.inputs.reader.read_turn(prompt.text).token_ids) for prompt in prompts]
