"""The product's figures, each drawn from plain numbers."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from fieldmark.evaluation.reliability import Reliability
from fieldmark.evaluation.tsne import Layout
from fieldmark.reporting.figures import COLOURS, GREY, drawing, label

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Line = Sequence[tuple[float, float]]  # a y of NaN breaks it

_MARKED_POINTS = 40
_CLASS_COLOURS = (*COLOURS, "#8c564b", "#a3a51e")
_CLASS_MARKERS = ("o", "^")
_SYMBOLS = ("●", "▲")


def lines(
    title: str,
    series: Mapping[str, Line],
    *,
    unit: str = "",
    across: str = "Epoch",
    stages: Sequence[tuple[float, str]] = (),
    legend: bool = False,
) -> "Figure":
    """With the `unit` "%" the values are shares. `stages` are names, each with its start."""
    with drawing(3.9, 2.5 + 0.2 * legend * math.ceil(len(series) / 2)) as figure:
        axes = figure.subplots()
        handles, names = [], []
        for colour, (name, points) in zip(COLOURS, series.items(), strict=False):
            if not points:
                continue
            x, y = np.array(points).T
            names.append(label(name, 20))
            if x.any():
                marker = "o" if len(points) <= _MARKED_POINTS else ""
                handles += axes.plot(x, y, color=colour, marker=marker)
            else:  # a probe: the level to beat
                handles.append(axes.axhline(y[-1], color=colour, linestyle="--", linewidth=1.2))
        for start, name in stages:
            axes.axvline(start, color=GREY, linewidth=0.8, linestyle=":")
            axes.annotate(
                name,
                (start, 0.02),
                (3, 0),
                ("data", "axes fraction"),
                "offset points",
                color=GREY,
                fontsize=8,
                rotation=90,
            )
        axes.set(title=label(title, 40), xlabel=across)
        axes.locator_params("x", integer=True, min_n_ticks=1, nbins=8)
        axes.locator_params("y", nbins=5)
        if unit == "%":
            axes.yaxis.set_major_formatter(lambda y, _: f"{round(100 * y, 2):g}%")
        if legend:
            figure.legend(handles, names, loc="outside lower center", ncols=2)
    return figure


def reliability_diagram(bins: Reliability, name: str = "") -> "Figure":
    with drawing(3.9, 3.9) as figure:
        top, bottom = figure.subplots(2, sharex=True, height_ratios=(4, 1))
        left, width = bins.edges[:-1].numpy(), float(bins.edges[1])
        bars = {"align": "edge", "width": width, "edgecolor": "white", "linewidth": 0.8}
        top.bar(left, bins.accuracy.nan_to_num().numpy(), color="#9fc9e3", **bars)
        top.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1)
        top.plot(bins.confidence.numpy(), bins.accuracy.numpy(), "o", clip_on=False)
        title = f"{label(name)}: " * bool(name) + f"ECE {bins.ece:.3f}"
        top.set(title=title, ylabel="Share right", xlim=(0, 1), ylim=(0, 1))
        top.yaxis.set_major_formatter("{x:.0%}")
        bottom.bar(left, bins.count.numpy(), color=GREY, **bars)
        bottom.set(xlabel="Confidence", ylabel="Photos")
        bottom.xaxis.set_major_formatter("{x:.0%}")
        bottom.locator_params("y", integer=True, nbins=2)
    return figure


def class_key(names: Sequence[str]) -> list[tuple[str, str, str]]:
    """The colour, symbol and numbered name of each class of `embedding`."""
    return [
        (_CLASS_COLOURS[slot % 10], _SYMBOLS[slot // 10], f"{slot + 1} {name}")
        for slot, name in enumerate(names)
    ]


def embedding(title: str, layout: Layout, key: Sequence[str] = ()) -> "Figure":
    """At most 20 classes. Prototypes carry their class's number; `key` names the numbers."""
    with drawing(3.9 + 3.2 * bool(key), 3.9) as figure:
        axes = _bare(figure.subplots(), title)
        handles = []
        for slot, number in enumerate(layout.classes):
            colour, marker = _CLASS_COLOURS[slot % 10], _CLASS_MARKERS[slot // 10]
            x, y = layout.points[layout.labels == number].numpy().T
            handles += axes.plot(x, y, marker, color=colour, alpha=0.75, markeredgewidth=0)
            ring = {"boxstyle": "circle,pad=0.2", "fc": "white", "ec": colour, "alpha": 0.9}
            x, y = layout.prototypes[slot].tolist()
            axes.text(x, y, str(slot + 1), ha="center", va="center", size=7, bbox=ring)
        axes.update_datalim(layout.prototypes.numpy())
        axes.margins(0.07)
        if key:
            names = [label(name, 44) for _, _, name in class_key(key)]
            figure.legend(handles, names, loc="outside right center", fontsize=7.5)
    return figure


def similarity(matrix: Tensor, rows: str, columns: str) -> "Figure":
    """Values from 0 to 1, for blocks counted from 1."""
    with drawing(3.9, 3.4) as figure:
        axes = figure.subplots()
        y, x = (np.arange(size + 1) + 0.5 for size in matrix.shape)
        cells = axes.pcolormesh(x, y, matrix.numpy(), vmin=0, vmax=1, cmap="magma", rasterized=True)
        axes.set(xlabel=label(f"Block of {columns}", 36), ylabel=label(f"Block of {rows}", 36))
        axes.locator_params(integer=True, min_n_ticks=1)
        axes.grid(False)
        figure.colorbar(cells, label="CKA").outline.set_visible(False)
    return figure


def class_gains(gains: Sequence[float], name: str, other: str) -> "Figure":
    """Each class's gain in top-1, from the greatest to the least."""
    with drawing(3.9, 2.8) as figure:
        axes = figure.subplots()
        points = 100 * np.sort(gains)[::-1]
        axes.stairs(points.clip(min=0), fill=True, color=COLOURS[0])
        axes.stairs(points.clip(max=0), fill=True, color=COLOURS[1])
        axes.axhline(0, color=GREY, linewidth=0.8)
        axes.set(
            title=label(f"{name} against {other}", 40),
            xlabel="Classes, by gain",
            ylabel="Top-1 gain, points",
            xlim=(0, len(points)),
        )
        axes.locator_params("x", integer=True)
    return figure


def _bare(axes: "Axes", title: str) -> "Axes":
    axes.set(title=label(title, 40), xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color="#e1e5e8")
    return axes
