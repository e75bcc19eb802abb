"""Plots, as matplotlib figures. They need the `plot` extra."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from sdjax.acceptance import DepthCounts
from sdjax.outputs import RequestOutput
from sdjax.tracing import TracedStep

_Curve = Mapping[int, float]
_Results = RequestOutput | Sequence[RequestOutput]

_NODE_STYLES: dict[str, dict[str, Any]] = {
    "committed": {"facecolor": "#e8e8e8", "edgecolor": "#e8e8e8"},
    "accepted": {"facecolor": "#a6ddce", "edgecolor": "#009e73"},
    "rejected": {"facecolor": "white", "edgecolor": "#666666"},
    "not verified": {"facecolor": "white", "edgecolor": "#aaaaaa", "linestyle": "--"},
    "correction": {"facecolor": "#f0c7a6", "edgecolor": "#d55e00"},
    "bonus": {"facecolor": "#f8eba3", "edgecolor": "#c9a900"},
    "plain": {"facecolor": "#e8e8e8", "edgecolor": "#666666"},
}
_LABEL = 14  # characters
_FEW_DRAFTS = 10
# A comparison shows the first of these that its rows have.
_MEASURES = {"speedup": "Speed-up over the baseline", "tokens_per_step": "Tokens a step"}


def acceptance(results: _Results | Mapping[str, _Results]) -> Any:
    """Returns a figure of the chance that a draft is accepted as far as each depth.

    Only what was verified counts: a draft that ends sooner, or that the planner cuts, lowers no later rate.

    Args:
        results: What `generate` returns, or a dict of such, which gives a line for each name. It needs no trace.

    Example:
        plot.acceptance({"code": llm.generate(code_prompts), "chat": llm.chat(conversations)})
    """
    groups = results if isinstance(results, Mapping) else {"": results}
    figure, axes = _figure()
    lines = []
    for name, group in groups.items():
        counts = _depth_counts(group)
        drafts = counts.verified[0] if counts.verified else 0
        lines += _draw_depths(axes, counts.survival, counts.verified, label=f"{name} ({drafts} drafts)".strip())
    _label_depths(axes, "Drafts accepted to that depth")
    _legend(axes, lines)
    return figure


def comparison(rows: Sequence[Mapping[str, Any]]) -> Any:
    """Returns a figure of each contender's speed-up by task, and of its acceptance by depth.

    Args:
        rows: Those of a `bench.Report`, whose `plot` calls this. Without timings, the bars are tokens a step.

    Example:
        plot.comparison([row for row in report.rows if row["name"] != "ngram"])
    """
    key = next((key for key in _MEASURES if any(row.get(key) is not None for row in rows)), None)
    if key is None:
        raise ValueError(f"comparison takes the rows of a report, not {reprlib.repr(rows)}")
    names = list(dict.fromkeys(row["name"] for row in rows))
    colours = {name: f"C{index}" for index, name in enumerate(names)}
    last_task = rows[-1]["task"]
    with_depths = [row for row in rows if row["task"] == last_task and row.get("acceptance_by_depth")]

    height = max(3.2, 1.3 + 0.2 * len(rows))
    figure, axes = _figure(_MEASURES[key], "", (10 if with_depths else 6.4, height), 2 if with_depths else 1)
    _draw_bars(axes, rows, key, colours)
    for row in with_depths:
        rates, verified = row["acceptance_by_depth"], row["verified_by_depth"]
        _draw_depths(figure.axes[1], rates, verified, color=colours[row["name"]])
    if with_depths:
        _label_depths(figure.axes[1], "Accepted, of those verified at that depth")
    legend = figure.legend(axes.containers[1::2], names, loc="outside upper center", ncols=4, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def draft_tree(step: TracedStep) -> Any:
    """Returns a figure of a step's draft: each node's token, probability and proposers, and the target's own token.

    Args:
        step: One step of an output that was generated with `SamplingParams(trace=True)`.

    Example:
        plot.draft_tree(output.trace.steps[1])
    """
    if not isinstance(step, TracedStep):
        raise ValueError(f"draft_tree takes one step, such as output.trace.steps[1], not {reprlib.repr(step)}")
    labels, parents, kinds = _tree_of(step)
    places = _lay_out(parents)
    columns, rows = (max(axis) + 1 for axis in zip(*places, strict=True))
    figure, axes = _figure("", "", (max(5, 1.5 * columns), 0.5 + 0.5 * rows))
    boxes = {}
    for label, parent, kind, (x, y) in zip(labels, parents, kinds, places, strict=True):
        style = _NODE_STYLES[kind]
        if parent is not None:
            left, top = places[parent]
            width = 1 if kind in ("rejected", "not verified") else 2
            line = {"color": style["edgecolor"], "linestyle": style.get("linestyle", "-"), "linewidth": width}
            axes.plot([left, x - 0.5, x - 0.5, x], [top, top, y, y], zorder=width, **line)
        box = {"boxstyle": "round,pad=0.3", "label": kind, **style}
        text = axes.text(x, y, label, ha="center", va="center", fontsize=8, color="black", bbox=box, parse_math=False)
        boxes[kind] = text.get_bbox_patch()
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    axes.axis("off")
    handles = [boxes[kind] for kind in _NODE_STYLES if kind in boxes]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False, fontsize=8)
    return figure


def speedups(curves: _Curve | Mapping[str, _Curve], x_label: str) -> Any:
    """Returns a figure of the speed-up over plain decoding, against a size.

    Args:
        curves: A dict from sizes to speed-ups, as `sdjax.bench` measures it, or a dict of such with a name for each.
        x_label: What the sizes are.

    Example:
        plot.speedups({1: 2.1, 4: 1.6, 16: 1.1}, "Batch size")
    """
    if not isinstance(curves, Mapping):
        raise ValueError(
            f"speedups takes a dict from sizes to speed-ups, or a dict of such, not {reprlib.repr(curves)}"
        )
    named: Mapping[Any, Any] = (
        curves if all(isinstance(one, Mapping) for one in curves.values()) else {"speculation": curves}
    )
    figure, axes = _figure(x_label, "Speed-up over plain decoding")
    for name, points in named.items():
        axes.plot(*zip(*sorted(points.items()), strict=True), marker="o", label=name)
    sizes = sorted({size for points in named.values() for size in points})
    if sizes and sizes[-1] >= 16 * sizes[0]:
        axes.set_xscale("log")
        axes.minorticks_off()
    axes.set_xticks(sizes, map(str, sizes))
    _legend(axes, axes.lines)
    axes.axhline(1, color="gray", linewidth=1)
    return figure


def _draw_bars(axes: Any, rows: Sequence[Mapping[str, Any]], key: str, colours: Mapping[str, str]) -> None:
    """Draws a group of bars for each task, with the spread and the value of each."""
    tasks = list(dict.fromkeys(row["task"] for row in rows))
    thickness = 0.8 / len(colours)
    for index, (name, colour) in enumerate(colours.items()):
        own = [row for row in rows if row["name"] == name]
        places = [tasks.index(row["task"]) - 0.4 + (index + 0.5) * thickness for row in own]
        spreads = [row.get(f"{key}_std") or 0 for row in own]
        bars = axes.barh(places, [row.get(key) or 0 for row in own], thickness, xerr=spreads, color=colour)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize="small")
    axes.set_yticks(range(len(tasks)), tasks, parse_math=False)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.axvline(1, color="gray", linewidth=1, zorder=0)


def _draw_depths(axes: Any, shares: Sequence[float], verified: Sequence[int], **style: Any) -> list[Any]:
    """Draws a share for each depth, and returns the line. A share of only a few drafts gets a hollow marker."""
    (line,) = axes.plot(range(1, len(shares) + 1), shares, marker="o", clip_on=False, **style)
    if unsure := [depth for depth, count in enumerate(verified, 1) if count < _FEW_DRAFTS]:
        heights = [shares[depth - 1] for depth in unsure]
        axes.scatter(unsure, heights, s=14, color="white", linewidths=0, zorder=3, clip_on=False)
    return [line]


def _label_depths(axes: Any, y_label: str) -> None:
    deepest = max([1, *(len(line.get_xdata()) for line in axes.lines)])
    hollow = f" (hollow: under {_FEW_DRAFTS} drafts got there)" if axes.collections else ""
    axes.set(xlabel=f"Depth in the draft{hollow}", ylabel=y_label, ylim=(0, 1))
    axes.set_xticks(range(1, deepest + 1, math.ceil(deepest / 16)))
    axes.yaxis.set_major_formatter("{x:.0%}")


def _depth_counts(results: _Results) -> DepthCounts:
    """Returns the sum of the results' counts."""
    results = [results] if isinstance(results, RequestOutput) else results
    if not isinstance(results, Sequence) or not results or not all(isinstance(one, RequestOutput) for one in results):
        raise ValueError(f"acceptance takes what generate returns, or a dict of such, not {reprlib.repr(results)}")
    # A stream's chunks each count all that came before, so only the last is taken.
    latest = [*(one for one in results[:-1] if one.finished), results[-1]]
    if not all(result.metrics.spec_token_acceptance_counts for result in latest):
        raise ValueError("these results come from an engine with no drafter; give it a speculative_config")
    return sum((result.metrics.depth_counts for result in latest), DepthCounts())


def _tree_of(step: TracedStep) -> tuple[list[str], list[int | None], list[str]]:
    """Returns each box's label, parent and kind. The root comes first."""
    labels, kinds = [_quoted(step.root)], ["committed"]
    last_accepted = 0
    parents: list[int | None] = [None]
    for index, node in enumerate(step.draft, 1):
        others = f" +{len(node.proposers) - 1}" if len(node.proposers) > 1 else ""
        labels.append(f"{_quoted(node.text)}\n{node.prob:.0%} {''.join(node.proposers[:1])[:_LABEL]}{others}")
        parents.append(node.parent + 1)
        kinds.append("accepted" if node.accepted else "rejected" if node.verified else "not verified")
        if node.accepted:
            last_accepted = index
    for token in step.tokens:
        if token.origin != "draft":
            labels.append(_quoted(token.text) if token.text else f"[{token.token_id}]")
            parents.append(last_accepted)
            kinds.append(token.origin)
    return labels, parents, kinds


def _lay_out(parents: Sequence[int | None]) -> list[tuple[int, int]]:
    """Returns each node's column and row. A first child is level with its parent, and each leaf has its own row."""
    places, rows = {}, 0

    def place(node: int, column: int) -> None:
        nonlocal rows
        places[node] = column, rows
        children = [child for child, parent in enumerate(parents) if parent == node]
        rows += not children
        for child in children:
            place(child, column + 1)

    place(0, 0)
    return [places[node] for node in range(len(parents))]


def _quoted(text: str) -> str:
    """Returns a token's text shortened and in quotes, so that spaces and line breaks show."""
    return repr(text if len(text) <= _LABEL else text[: _LABEL - 1] + "…")


def _legend(axes: Any, lines: Sequence[Any]) -> None:
    for text in axes.legend(handles=list(lines), frameon=False, fontsize="small").get_texts():
        text.set_parse_math(False)


def _figure(
    x_label: str = "", y_label: str = "", size: tuple[float, float] = (6.4, 3.8), panels: int = 1
) -> tuple[Any, Any]:
    """Returns a new figure and the axes of its first panel."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plots need matplotlib; install sdjax's `plot` extra") from error
    figure, _ = pyplot.subplots(1, panels, figsize=size, layout="constrained")
    pyplot.close(figure)  # or a notebook would show it twice
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set(xlabel=x_label, ylabel=y_label)
    return figure, figure.axes[0]
