"""Plots, as matplotlib figures. They need the `plot` extra."""

from collections.abc import Mapping
from typing import Any


def speedups(curves: Mapping[str, Mapping[int, float]], x_label: str) -> Any:
    """A line for each name, from a size to the speed-up over plain decoding."""
    figure, axes = _figure(x_label, "Speed-up over plain decoding")
    for name, points in curves.items():
        axes.plot(*zip(*sorted(points.items()), strict=True), marker="o", label=name)
    sizes = sorted({size for points in curves.values() for size in points})
    if sizes and sizes[-1] >= 16 * sizes[0]:
        axes.set_xscale("log")
        axes.minorticks_off()
    axes.set_xticks(sizes, map(str, sizes))
    axes.axhline(1, color="gray", linewidth=1)
    for text in axes.legend(frameon=False, fontsize="small").get_texts():
        text.set_parse_math(False)
    return figure


def _figure(x_label: str, y_label: str, size: tuple[float, float] = (6.4, 3.8)) -> tuple[Any, Any]:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plots need matplotlib; install sdjax's `plot` extra") from error
    figure, axes = pyplot.subplots(figsize=size, layout="constrained")
    pyplot.close(figure)  # or a notebook would show it twice
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
