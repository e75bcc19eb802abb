"""The results of a comparison, as rows, a table, a plot and files."""

import collections
import dataclasses
import html
import json
import os
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from sdjax import plot
from sdjax._utils.files import replacing
from sdjax.acceptance import DepthCounts
from sdjax.bench.machine import Machine
from sdjax.bench.replay_projection import ProjectedStats
from sdjax.bench.settings import versions
from sdjax.bench.table import csv_table, format_table, html_table
from sdjax.bench.timing import Summary, Timing
from sdjax.outputs import SpecStats

ALL_TASKS = "all"

Row = dict[str, Any]

# For each column of the table, its key in a row and its format. One that no row has a value for is left out.
_COLUMNS = {
    "task": ("task", ""),
    "engine": ("name", ""),
    "tokens/s": ("tokens_per_second", ".2f"),
    "speed-up": ("speedup", ".2f"),
    "tokens/step": ("tokens_per_step", ".2f"),
    "first token, s": ("first_token_seconds", ".2f"),
    "prefill tokens/s": ("prefill_tokens_per_second", ".1f"),
    "overall tokens/s": ("overall_tokens_per_second", ".2f"),
    "accepted": ("draft_acceptance_rate", ".0%"),
    "Spec-Bench speed-up": ("spec_bench_speedup", ".2f"),
    "projected speed-up": ("projected_speedup", ".2f"),
}
_DEPTHS_SHOWN = 8


class Place(NamedTuple):
    """Where a timing belongs. The two turns of a Spec-Bench question have the same place."""

    turn: int  # This is the pass over all the questions.
    batch: int


@dataclasses.dataclass(repr=False)
class Report:
    """The results of several contenders. It prints as a table, and a notebook shows it as one.

    `timings` holds, for each contender, a timing for each entry of `tasks`. The first contender is the baseline.

    Example:
        report = bench.compare(model, {"lookup": "ngram", "auto": "auto"})
        report.to_csv("drafters.csv")
        report.plot().savefig("drafters.png")
    """

    tasks: list[str]
    timings: dict[str, list[Timing]]
    machine: Machine | None = None
    weight_bytes: int = 0  # These are the target's and the drafter's.
    step_bytes: int = 0  # A plain step reads this much of the weights.
    pool_bytes: int = 0
    peak_bytes: int = 0
    places: list[Place] = dataclasses.field(default_factory=list)  # There is one for each entry of `tasks`.
    untimed: dict[str, dict[str, SpecStats]] = dataclasses.field(default_factory=dict)  # By name, and then by task.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    versions: dict[str, str] = dataclasses.field(default_factory=versions)

    @classmethod
    def from_stats(cls, stats: Mapping[str, SpecStats | Mapping[str, SpecStats]], **settings: Any) -> Self:
        """Returns a report with no timings, of what `spec_stats` or `replay` has returned.

        Args:
            stats: For each name, its statistics, or a dict of those by task.
            **settings: Whatever else the JSON file is to say of the experiment.

        Example:
            bench.Report.from_stats({"ngram": llm.spec_stats(), "suffix": other.spec_stats()})
        """
        if not isinstance(stats, Mapping) or not stats:
            raise ValueError(f"stats must be a dict from at least one name to SpecStats, not {stats!r}")
        untimed = {}
        for name, given in stats.items():
            by_task = dict(given) if isinstance(given, Mapping) else {ALL_TASKS: given}
            if not by_task or not all(isinstance(one, SpecStats) for one in by_task.values()):
                raise ValueError(f"stats[{name!r}] must be SpecStats, or a dict of those by task, not {given!r}")
            first, *others = by_task.values()
            total = by_task.pop(ALL_TASKS, None) or sum(others, first)
            untimed[str(name)] = {str(task): one for task, one in by_task.items()} | {ALL_TASKS: total}
        return cls([], {}, untimed=untimed, settings=settings)

    @property
    def rows(self) -> list[Row]:
        """A plain dict for each task and contender. Those of the task "all" come last."""
        tasks = dict.fromkeys([*self.tasks, *(task for by_task in self.untimed.values() for task in by_task)])
        tasks.pop(ALL_TASKS, None)
        rows = []
        for task in [*tasks, ALL_TASKS] if len(tasks) > 1 else [ALL_TASKS]:
            rows += [self._timed_row(name, task) for name in self.timings]
            rows += [_untimed_row(name, task, stats[task]) for name, stats in self.untimed.items() if task in stats]
        return rows

    def summary(self, contender: str, task: str = ALL_TASKS) -> Summary:
        """Returns a contender's speeds over one task, or by default over all."""
        if task not in (*self.tasks, ALL_TASKS):
            raise ValueError(f"there is no task {task!r}; the tasks are {', '.join(dict.fromkeys(self.tasks))}")
        return Summary.of([timing for _, timing in self._chosen(contender, task)])

    def same_outputs(self, contender: str) -> tuple[int, int]:
        """Returns how many of the contender's outputs equal the baseline's, and how many there are."""
        return self._same_outputs(contender, ALL_TASKS)

    def plot(self) -> Any:
        """Returns a figure of the speed-ups by task, or without timings of the tokens a step, and of acceptance."""
        return plot.comparison(self.rows)

    def to_json(self, path: str | os.PathLike[str]) -> None:
        """Writes the rows, the settings, the versions and the machine."""
        machine = dataclasses.asdict(self.machine) if self.machine else None
        memory = {name: getattr(self, name) for name in ("weight_bytes", "step_bytes", "pool_bytes", "peak_bytes")}
        whole = {"rows": self.rows, "settings": self.settings, "versions": self.versions, "machine": machine}
        _write(path, json.dumps(whole | {"memory": memory if self.peak_bytes else None}, indent=1, default=str) + "\n")

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes the rows. A name that a spreadsheet would take for a formula gets an apostrophe."""
        _write(path, csv_table(self.rows))

    def __repr__(self) -> str:
        return "\n\n".join([*(format_table(*table) for table in self._tables()), "\n".join(self._notes())])

    def _repr_html_(self) -> str:
        tables = "".join(html_table(*table) for table in self._tables())
        notes = "<br>".join(map(html.escape, self._notes()))
        return f'<div class="tex2jax_ignore mathjax_ignore">{tables}<p>{notes}</p></div>'

    @property
    def _baseline(self) -> str:
        return next(iter(self.timings))

    def _chosen(self, contender: str, task: str) -> list[tuple[Place, Timing]]:
        places = self.places or [Place(0, batch) for batch in range(len(self.tasks))]
        entries = zip(self.tasks, places, self.timings[contender], strict=True)
        return [(place, timing) for name, place, timing in entries if task in (name, ALL_TASKS)]

    def _same_outputs(self, contender: str, task: str) -> tuple[int, int]:
        ours = [output for _, timing in self._chosen(contender, task) for output in timing.outputs]
        theirs = [output for _, timing in self._chosen(self._baseline, task) for output in timing.outputs]
        return sum(a == b for a, b in zip(ours, theirs, strict=True)), len(ours)

    def _timed_row(self, contender: str, task: str) -> Row:
        own, baseline = self._chosen(contender, task), self._chosen(self._baseline, task)
        timings = [timing for _, timing in own]
        summary = Summary.of(timings)
        speeds = _speed_by_turn(own)
        speedups = [_ratio(*pair) for pair in zip(speeds, _speed_by_turn(baseline), strict=True)]
        is_alone = all(len(one.outputs) == 1 for one in timings)  # In a batch, prefill overlaps decoding.
        counted = [one.stats for one in timings if one.stats]
        depths = sum((one.depths for one in timings), DepthCounts())
        same, outputs = self._same_outputs(contender, task)
        return {
            "task": task,
            "name": contender,
            "tokens_per_second": summary.tokens_per_second,
            "tokens_per_second_std": _deviation(speeds),
            "speedup": _ratio(summary.tokens_per_second, self.summary(self._baseline, task).tokens_per_second),
            "speedup_std": _deviation(speedups),
            "tokens_per_step": summary.tokens_per_step,
            "first_token_seconds": summary.first_token_seconds,
            "prefill_tokens_per_second": summary.prefill_tokens_per_second if is_alone else None,
            "overall_tokens_per_second": summary.overall_tokens_per_second,
            "spec_bench_tokens_per_second": _spec_bench_speed(own) if is_alone else None,
            "spec_bench_speedup": _ratio(_spec_bench_speed(own), _spec_bench_speed(baseline)) if is_alone else None,
            "outputs": outputs,
            "same_outputs": same,
            **(_counts(sum(counted[1:], counted[0])) if counted else {}),
            "acceptance_by_depth": depths.rates,
            "verified_by_depth": depths.verified,
        }

    def _tables(self) -> list[tuple[list[str], list[list[str]]]]:
        """Returns the header and the cells of the main table, and of acceptance by depth if there is any."""
        rows = self.rows
        columns = {title: how for title, how in _COLUMNS.items() if any(row.get(how[0]) is not None for row in rows)}
        tables = [(list(columns), [[_cell(row, *how) for how in columns.values()] for row in rows])]

        overall = [row for row in rows if row["task"] == ALL_TASKS and row.get("acceptance_by_depth")]
        if overall:
            deepest = min(_DEPTHS_SHOWN, max(len(row["acceptance_by_depth"]) for row in overall))
            header = ["accepted at depth", *map(str, range(1, deepest + 1))]
            tables.append((header, [[row["name"], *_depth_cells(row, deepest)] for row in overall]))
        return tables

    def _notes(self) -> list[str]:
        lines = []
        for name in list(self.timings)[1:]:
            same, total = self.same_outputs(name)
            lines.append(f"{name}: {same} of {total} outputs equal those of {self._baseline}")
        rows = self.rows
        for name in dict.fromkeys(row["name"] for row in rows if row.get("changes_distribution")):
            lines.append(f"{name}: its acceptance rule changes the distribution of the text")
        if cards := dict.fromkeys(row["projected_for"] for row in rows if "projected_for" in row):
            lines.append(f"Projected, not measured, for: {', '.join(cards)}")
        if (turns := len({place.turn for place in self.places})) > 1:
            lines.append(f"± is the standard deviation over {turns} turns")
        if self.machine:
            lines.append(str(self.machine))
        if self.machine and self.step_bytes:
            lines.append(f"Bandwidth floor: {self.machine.bytes_per_second / self.step_bytes:.1f} plain steps/s")
        if self.peak_bytes:
            sizes = (size / 1e9 for size in (self.peak_bytes, self.weight_bytes, self.pool_bytes))
            lines.append("Peak memory: {:.2f} GB, with {:.2f} GB of weights and a {:.2f} GB pool".format(*sizes))
        if sampling := self.settings.get("sampling"):
            lines.append(f"Sampling: {json.dumps(sampling, default=str)}")
        return [*lines, ", ".join(f"{name} {version}" for name, version in self.versions.items())]


def _untimed_row(name: str, task: str, stats: SpecStats) -> Row:
    row = {"task": task, "name": name, "tokens_per_step": stats.tokens_per_step, **_counts(stats)}
    if isinstance(stats, ProjectedStats):
        row |= {"projected_speedup": stats.projected_speedup, "projected_for": stats.projected_steps.card}
    return row


def _counts(stats: SpecStats) -> Row:
    """Returns the statistics as a part of a row. A ratio with nothing to count is None."""
    ratios = ("draft_acceptance_rate", "mean_acceptance_length")
    return {name: getattr(stats, name) if stats.num_drafts else None for name in ratios} | dataclasses.asdict(stats)


def _speed_by_turn(entries: Sequence[tuple[Place, Timing]]) -> list[float]:
    turns = collections.defaultdict(list)
    for place, timing in entries:
        turns[place.turn].append(timing)
    return [Summary.of(timings).tokens_per_second for timings in turns.values()]


def _spec_bench_speed(entries: Sequence[tuple[Place, Timing]]) -> float:
    """Returns the mean over the questions of each one's tokens over its whole time, prefill included."""
    questions = collections.defaultdict(list)
    for place, timing in entries:
        questions[place].append(timing)
    return statistics.fmean(Summary.of(timings).overall_tokens_per_second for timings in questions.values())


def _ratio(speed: float, baseline: float) -> float | None:
    return speed / baseline if baseline else None


def _deviation(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.stdev(known) if len(known) > 1 else None


def _cell(row: Row, key: str, style: str) -> str:
    values = (row.get(key), row.get(f"{key}_std"))
    return " ± ".join(format(value, style) for value in values if value is not None)


def _depth_cells(row: Row, deepest: int) -> list[str]:
    pairs = zip(row["acceptance_by_depth"], row["verified_by_depth"], strict=True)
    cells = [f"{rate:.0%} of {verified}" for rate, verified in pairs]
    return (cells + [""] * deepest)[:deepest]


def _write(path: str | os.PathLike[str], text: str) -> None:
    with replacing(Path(path)) as partial:
        partial.write_bytes(text.encode(errors="backslashreplace"))
