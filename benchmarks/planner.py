"""What each of the planner's rules is worth: `record` real drafts and steps, then `replay` them without each rule.

A replay runs the real scheduler and planner (`planner_replay.py`). It does not model the drafters' own learning.
"""

import argparse
import itertools
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from planner_replay import CPU_DEPTH, MAX_TOKENS, WORKLOADS, Machine, RecordedDraft, RecordedText, Replay, calibrated
from tabulate import tabulate

from sdjax import LLM, SamplingParams, bench
from sdjax.bench.speed import tokenize
from sdjax.core.speculation import forecast, planner, policy
from sdjax.core.speculation.cost_model import StepLoad
from sdjax.core.speculation.planner import Planner, Setting
from sdjax.core.speculation.policy import AdaptiveDrafts

_TIMED_BATCHES = {1: 100, 4: 30, 16: 20}  # Each batch size is timed until its replies have this many tokens.

# These are projections, in milliseconds by a step's tokens: Llama-3.1-8B with a 1B draft, and a 27B with its own head.
_GPUS = {
    "H100": ({1: 5.82, 32: 6.38, 64: 6.99, 128: 8.0, 256: 10.5, 2048: 53.7}, 1.2, 0.004, False),
    "RTX 3090": ({1: 19, 16: 21, 32: 29, 64: 54, 128: 116, 2048: 1800}, 2.4, 0.02, True),
}


def record(args: argparse.Namespace) -> None:
    """Stores the drafts at every position of each reply, with and without the draft model, and some timed steps."""
    config = {"method": "auto", "model": args.draft, "num_tree_nodes": args.nodes}
    llm = LLM(args.model, speculative_config=config, max_model_len=2048, max_num_seqs=32)
    llm.warmup(use_tqdm=False)
    prompts = [tokens for _, tokens in tokenize(llm, bench.read_prompts(args.prompts, args.limit))]
    steps = [] if args.nodes else _timed_steps(llm, prompts)
    texts = {temperature: _texts(llm, prompts, temperature) for temperature in (0, 1)}
    args.file.write_bytes(pickle.dumps((steps, texts)))


def _generate(llm: LLM, prompts: list[list[int]], **values: Any) -> list[list[int]]:
    given = [{"prompt_token_ids": tokens} for tokens in prompts]
    return [list(result.outputs[0].token_ids) for result in llm.generate(given, SamplingParams(**values), False)]


def _timed_steps(llm: LLM, prompts: list[list[int]]) -> list[tuple[StepLoad, float]]:
    """Returns the work and the time of steps with random drafters and sizes."""
    own = llm.llm_engine._core.scheduler.policy.planner
    rng = np.random.default_rng(0)
    settings = itertools.cycle(np.repeat([Setting(True, CPU_DEPTH), Setting(True), Setting()], 6, axis=0).tolist())

    def random_sizes(accept_probs: np.ndarray, *_: int) -> np.ndarray:
        return np.minimum((accept_probs > 0).sum(1), rng.choice([0, 1, 2, 3, 5, 7, 15]))

    own.best = Setting(True, CPU_DEPTH)
    choices = {"choose_setting": lambda _: Setting(*next(settings)), "nodes_to_verify": random_sizes}
    with mock.patch.multiple(own, **choices, forget_text=mock.DEFAULT), mock.patch.object(own, "record") as recorded:
        for size, max_tokens in _TIMED_BATCHES.items():
            for start in range(0, max(4, size), size):
                _generate(llm, prompts[start : start + size], max_tokens=max_tokens, temperature=0)
    return [call.args[:2] for call in recorded.call_args_list if call.args[1]]


def _texts(llm: LLM, prompts: list[list[int]], temperature: float) -> list[RecordedText]:
    (outputs, model_free), (_, with_draft_model) = (
        _drafts(llm, prompts, temperature, depth) for depth in (0, CPU_DEPTH)
    )
    return list(map(RecordedText, map(len, prompts), map(len, outputs), model_free, with_draft_model))


def _drafts(llm: LLM, prompts: list[list[int]], temperature: float, depth: int) -> tuple[list, list]:
    """Returns the replies, and each one's drafts by position. No node is verified, so no position is skipped."""
    core = llm.llm_engine._core
    own = core.scheduler.policy
    seen: dict[int, dict[int, tuple]] = {}

    def learn(sequences: list, plan: Any, output: Any, *_: Any) -> None:
        drafts = core.runner.read_drafts()
        for sequence, part, drafting in zip(sequences, plan.scheduled, plan.drafting, strict=True):
            by_position = seen.setdefault(sequence.id, {})
            if drafting.drafts and drafting.use_draft_model == bool(depth) and not sequence.finish:
                by_position[len(sequence.output)] = drafts.of(part.row).paths()[1:], output.forecast[part.row, :-2]

    llm.reset_draft_history()
    setting = Setting(True, depth)
    choices = {
        "choose_setting": lambda _: setting,
        "best": setting,
        "p_min": 0.0,
        "p_cut": 0.0,
        "forget_text": lambda: None,
    }
    with (
        mock.patch.multiple(own.planner, **choices),
        mock.patch.multiple(own, learn=learn, nodes_to_verify=lambda decoding, _: [0] * len(decoding)),
    ):
        outputs = _generate(llm, prompts, max_tokens=MAX_TOKENS, temperature=temperature, seed=0)
    drafts = [
        {written: _judged(*draft, output[written:]) for written, draft in seen[one].items()}
        for one, output in zip(sorted(seen), outputs, strict=True)
    ]
    return outputs, drafts


def _judged(paths: list[tuple[int, ...]], rows: np.ndarray, following: list[int]) -> RecordedDraft:
    rows = rows.reshape(3, -1).copy()
    padding = 0, rows.shape[1] - len(paths)
    is_right = np.array([list(path) == following[: len(path)] for path in paths], bool)
    return RecordedDraft(np.pad(is_right, padding), np.pad(np.array(list(map(len, paths)), int), padding), rows)


def _changed(owner: type, method: str, change: Callable[[Any], Any]) -> Any:
    """Returns a patch that passes a method's results through `change`."""
    original = getattr(owner, method)
    return mock.patch.object(owner, method, lambda *arguments: change(original(*arguments)))


def _always(name: str, value: Any) -> Any:
    """Returns a patch that holds a field of the planner at this value."""
    return mock.patch.object(Planner, name, property(lambda _: value, lambda *_: None), create=True)


_WITHOUT = {
    "Exploring within the budget": mock.patch.object(planner, "_EXPLORATION_BUDGET", 0),
    "Exploring a promising draft model at once": mock.patch.object(Planner, "_is_promising", lambda *_: False),
    "Exploring plain decoding in the first batch": _always("_has_explored_plain", True),
    "Exploring a draft model on one request": mock.patch.object(AdaptiveDrafts, "_explored_on", lambda *_: None),
    "Dropping old drafts before exploring": mock.patch.object(Planner, "_drop_drafts_between", lambda *_: None),
    "Pausing the model-free drafters": _changed(Planner, "choose_setting", lambda one: one._replace(model_free=True)),
    "Ending a draft where it stops paying": _always("p_min", 0.2),
    "Charging a draft model for reading prompts": _always("_prompt_tokens", 0.0),
    "Charging it for its backlog": mock.patch.object(AdaptiveDrafts, "_backlog_share", lambda *_: 0),
    "Reviewing when the load has doubled": _always("_reviewed_requests", 2**20),
    "Crediting a draft model for ranking the others' nodes": mock.patch.object(
        forecast, "_PROB_BINS", np.arange(0, 1, 1e-4)
    ),
    "Smoothing forecasts that are a step old": mock.patch.object(policy, "_SMOOTHING", 1.0),
}


def replay(args: argparse.Namespace) -> None:
    """Prints the speed that each machine loses without each rule: over all the workloads, and on the worst of them."""
    machines = {}
    for file in args.files:
        steps, texts = pickle.loads(file.read_bytes())
        texts = {temperature: calibrated(own) for temperature, own in texts.items()}
        if steps:
            machines[file.stem] = Machine.fitted(steps, texts)
            continue
        for name, (*costs, has_head) in _GPUS.items():
            buckets = 16, 32, 64, 128, 256, 512, 1024, 2048
            machines[name] = Machine.projected(*costs, texts=texts, buckets=buckets, has_head=has_head, nodes=63)

    whole = {name: _seconds(machine, args.seeds) for name, machine in machines.items()}
    plain = {name: _seconds(machine, args.seeds, ["none"]) for name, machine in machines.items()}
    speedups = [np.exp(np.log(plain[name] / whole[name]).mean()) for name in machines]
    table = [["Speed-up with every rule", *(f"{speedup:.2f}" for speedup in speedups)]]
    for rule, patch in _WITHOUT.items():
        with patch:
            losses = [100 * np.log(_seconds(machine, args.seeds) / whole[name]) for name, machine in machines.items()]
        table.append([rule, *(f"{loss.mean():.1f}% ({loss.max():.0f}%)" for loss in losses)])
    print(tabulate(table, ["Rule", *machines], "github"))


def _seconds(machine: Machine, seeds: int, drafters: Any = ("model-free", "both")) -> np.ndarray:
    """Returns the time of each workload under each drafter."""

    def total(drafter: str, phases: list) -> float:
        return sum(Replay(machine, drafter, seed).run(phases) for seed in range(seeds))

    return np.array([[total(drafter, phases) for phases in WORKLOADS.values()] for drafter in drafters])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    recording = commands.add_parser("record", help=record.__doc__)
    recording.add_argument("model")
    recording.add_argument("draft")
    recording.add_argument("file", type=Path)
    recording.add_argument("--prompts", metavar="FILE")
    recording.add_argument("--limit", type=int, default=24)
    recording.add_argument("--nodes", type=int, help="record trees of this size, for the GPUs, and time no steps")
    recording.set_defaults(run=record)
    replaying = commands.add_parser("replay", help=replay.__doc__)
    replaying.add_argument("files", type=Path, nargs="+", help="your own recordings, which are pickles")
    replaying.add_argument("--seeds", type=int, default=2)
    replaying.set_defaults(run=replay)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
