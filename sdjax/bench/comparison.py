"""Compares drafters over one copy of a target, or engines that exist already."""

import dataclasses
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, overload

from sdjax._utils.checks import check_int
from sdjax.bench.machine import machine_name, measure_machine
from sdjax.bench.prompts import BenchPrompt, Question, as_questions
from sdjax.bench.report import Report
from sdjax.bench.settings import describe_engine, stated
from sdjax.bench.speed import Entrant, checked_params, prompt_ids, take_turns
from sdjax.bench.timing import Contender
from sdjax.compat.keywords import SHORTHANDS
from sdjax.config import Name, Options, SpeculativeConfig, speculative_keys
from sdjax.frontend.model_files import ModelFiles
from sdjax.frontend.shared_target import engines_over_one_target
from sdjax.llm import LLM
from sdjax.sampling_params import SamplingParams
from sdjax.text.prompts import PromptReader

PLAIN = "plain"

_Prompts = Name | Sequence[str | Question | BenchPrompt | tuple[str, Sequence[int]]] | None
_SHORTEST_CONTEXT = 1024


@overload
def compare(
    model: Name,
    drafters: Mapping[str, Any],
    prompts: _Prompts = None,
    params: SamplingParams | None = None,
    turns: int = 1,
    *,
    batch_size: int = 1,
    use_tqdm: bool = True,
    **llm_options: Any,
) -> Report: ...
@overload
def compare(
    contenders: Mapping[str, LLM | Contender],
    prompts: _Prompts = None,
    batch_size: int = 1,
    use_tqdm: bool = True,
    *,
    params: SamplingParams | None = None,
    turns: int = 1,
) -> Report: ...
def compare(*arguments: Any, **keywords: Any) -> Report:
    """Times several drafters, or several engines, in turns on the same prompts.

        compare(model, drafters, prompts=None, params=None, turns=1, *, batch_size=1, use_tqdm=True, **llm_options)
        compare(contenders, prompts=None, batch_size=1, use_tqdm=True, *, params=None, turns=1)

    The first entry that has no drafter is the baseline. If all have one, "plain" is added.

    Args:
        model: The target, whose weights are loaded once.
        drafters: A `speculative_config` for each name. None stands for no drafter.
        contenders: For each name an `LLM` with no requests, or a function from a batch of token ids to a `Timing`.
        prompts: A prompt file, or a list of texts, of `Question`s, or of pairs of a task and a text or token ids. By
            default they are sdjax's own.
        params: By default they are greedy, with 96 tokens.
        turns: How often all the prompts are run. From 2 on, the report has the spread.
        batch_size: How many prompts run together.
        use_tqdm: Whether to show progress.
        **llm_options: Keywords of `LLM`, for every engine.

    Example:
        report = bench.compare(model, {"lookup": "ngram", "auto": "auto"}, turns=3)
        print(report)
    """
    first = arguments[0] if arguments else keywords.get("contenders")
    if isinstance(first, Mapping):
        return compare_contenders(*arguments, **keywords)
    return compare_drafters(*arguments, **keywords)


def compare_drafters(
    model: Name,
    drafters: Mapping[str, Any],
    prompts: _Prompts = None,
    params: SamplingParams | None = None,
    turns: int = 1,
    *,
    batch_size: int = 1,
    use_tqdm: bool = True,
    **llm_options: Any,
) -> Report:
    """Is `compare` for a model and drafters."""
    _check_names("drafters", drafters)
    questions, params = as_questions(prompts), checked_params(params)
    check_int("turns", turns, 1)
    check_int("batch_size", batch_size, 1)
    if misplaced := [name for name in ("speculative_config", *SHORTHANDS) if llm_options.get(name) is not None]:
        raise ValueError(f"{misplaced[0]} would hold for every engine; give it in each drafter's own config")

    common = Options.parse({**llm_options, "model": model})
    configs = {name: _parsed(config) for name, config in drafters.items()}
    if all(configs.values()):
        configs = {_plain_name(configs): None, **configs}
    common = _sized_for(common, questions, params, batch_size)
    options = {name: dataclasses.replace(common, speculative_config=config) for name, config in configs.items()}
    with engines_over_one_target(options) as engines:
        llms = {name: LLM.from_engine(engine) for name, engine in engines.items()}
        return compare_contenders(llms, questions, batch_size, use_tqdm, params=params, turns=turns)


def compare_contenders(
    contenders: Mapping[str, LLM | Contender],
    prompts: _Prompts = None,
    batch_size: int = 1,
    use_tqdm: bool = True,
    *,
    params: SamplingParams | None = None,
    turns: int = 1,
) -> Report:
    """Is `compare` for engines and functions."""
    _check_names("contenders", contenders)
    questions, params = as_questions(prompts), checked_params(params)
    check_int("turns", turns, 1)
    check_int("batch_size", batch_size, 1)
    for name, contender in contenders.items():
        if not (isinstance(contender, LLM) or callable(contender)):
            raise ValueError(
                f"the contender {name!r} is neither an LLM nor a function; "
                "to compare configs, name the model first: compare(model, {name: speculative_config})"
            )

    llms = {name: one for name, one in contenders.items() if isinstance(one, LLM)}
    reader = next((llm.llm_engine.inputs.reader for llm in llms.values()), None)
    for question in questions:  # A bad prompt is refused before anything is compiled.
        prompt_ids(reader, question, [])
    entrants = {
        name: Entrant.of(one, params) if isinstance(one, LLM) else Entrant(one, reader)
        for name, one in contenders.items()
    }
    baseline = next((name for name in contenders if name not in llms or not llms[name].llm_engine.info.proposers), None)
    if baseline is None:
        without_drafter = Entrant.of(next(iter(llms.values())), dataclasses.replace(params, speculate=False))
        entrants = {_plain_name(entrants): without_drafter, **entrants}
    else:
        entrants = {baseline: entrants[baseline], **entrants}

    report = take_turns(entrants, questions, batch_size, turns, use_tqdm)
    report.settings = {"questions": len(questions), "batch_size": batch_size, "turns": turns}
    if llms:
        report.settings["sampling"] = stated(dataclasses.replace(params, seed=params.seed or 0))
        report.settings["device"] = machine_name()
        report.settings["engines"] = {name: describe_engine(llm) for name, llm in llms.items()}
    return report


def measure(
    llm: LLM,
    prompts: _Prompts = None,
    params: SamplingParams | None = None,
    batch_size: int = 1,
    use_tqdm: bool = True,
    turns: int = 1,
) -> Report:
    """Times an engine without its drafter and with it, and measures the machine's limits and the memory.

    Args:
        llm: The engine, which must have no requests.
        prompts: As for `compare`. By default they are sdjax's own.
        params: By default they are greedy, with 96 tokens.
        batch_size: How many prompts run together.
        use_tqdm: Whether to show progress.
        turns: How often all the prompts are run.

    Example:
        print(bench.measure(LLM(model, speculative_config="auto")))
    """
    engine = llm.llm_engine
    name = "speculative" if engine.info.proposers else PLAIN
    report = compare_contenders({name: llm}, prompts, batch_size, use_tqdm, params=params, turns=turns)
    report.weight_bytes = engine.info.weight_bytes
    report.step_bytes = engine.info.step_bytes
    report.pool_bytes, report.peak_bytes = engine.memory_use()
    report.machine = measure_machine()  # It comes last, so that its arrays are not in the peak.
    return report


def _check_names(argument: str, entries: Any) -> None:
    if not isinstance(entries, Mapping) or not entries or not all(isinstance(name, str) for name in entries):
        raise ValueError(f"{argument} must be a dict with at least one name, not {reprlib.repr(entries)}")


def _parsed(config: Any) -> SpeculativeConfig | None:
    keys = speculative_keys({"speculative_config": config})
    return None if keys is None else SpeculativeConfig.parse(keys)


def _plain_name(taken: Mapping[str, Any]) -> str:
    if PLAIN in taken:
        raise ValueError(f"{PLAIN!r} names the baseline, which has no drafter; give this drafter another name")
    return PLAIN


def _sized_for(options: Options, questions: Sequence[Question], params: SamplingParams, batch_size: int) -> Options:
    """Returns the options with only the rows and the context that the questions need, unless they state others.

    Every engine has a KV cache of its own, and with the usual defaults the first would take all the memory.
    """
    rows = options.max_num_seqs or batch_size * params.n
    if options.max_model_len or params.max_tokens is None:
        return dataclasses.replace(options, max_num_seqs=rows)
    files = ModelFiles.read(options)
    context = files.config.max_length
    reader = PromptReader(files.tokenizer, files.config.vocab_size, context, files.chat_template)
    needed = 0
    for question in questions:
        asked = prompt_ids(reader, question, [""] * (len(question.turns) - 1))
        needed = max(needed, len(asked) + len(question.turns) * params.max_tokens)
    # An answer may take more tokens when it is read again. A power of two lets comparisons share their programs.
    length = max(_SHORTEST_CONTEXT, 2 ** (needed + needed // 8).bit_length())
    return dataclasses.replace(options, max_num_seqs=rows, max_model_len=min(length, context))
