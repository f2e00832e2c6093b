"""The figures of a comparison and of a search."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from fieldmark.reporting.figures import COLOURS, GREY, drawing, label

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Rows = Sequence[Mapping[str, Any]]

_MARKERS = "osD^v"  # for the arms that have to share a colour
_WIDTH = 4.4


def scores(rows: Rows, metric: str) -> "Figure":
    """A line for each arm over the amounts of data; for one amount, a point for each."""
    amounts, title = _distinct(rows, "amount"), f"Test {metric} (%)"
    arms = _distinct(rows, "arm")
    scored = [row for row in rows if row["mean"] is not None]
    if len(amounts) == 1:
        with drawing(_WIDTH, 0.9 + 0.36 * len(scored)) as figure:
            axes = figure.subplots()
            for place, row in enumerate(scored):
                _point(axes, place, row["mean"], row["margin"], _style(arms, row["arm"]))
            _name_rows(axes, [row["arm"] for row in scored], title)
        return figure

    with drawing(_WIDTH, 3 + 0.14 * len(arms)) as figure:
        axes = figure.subplots()
        lines: dict[str, Any] = {}
        for number, arm in enumerate(arms):
            aside = 0.3 * ((number + 0.5) / len(arms) - 0.5)  # so that the bars stay apart
            if own := [row for row in scored if row["arm"] == arm]:
                lines[arm] = axes.errorbar(
                    [amounts.index(row["amount"]) + aside for row in own],
                    [100 * row["mean"] for row in own],
                    [100 * (row["margin"] or 0) for row in own],
                    elinewidth=1,
                    **_style(arms, arm),
                )
        axes.set_xticks(range(len(amounts)), amounts)
        axes.set(xlabel="Training photos", ylabel=title)
        if lines:
            names = [label(arm, 22) for arm in lines]
            figure.legend(lines.values(), names, loc="outside lower center", ncols=2)
    return figure


def differences(rows: Rows, baseline: str) -> "Figure":
    arms, has_amounts = _distinct(rows, "arm"), len(_distinct(rows, "amount")) > 1
    compared = [row for row in rows if row["difference"] is not None]
    with drawing(_WIDTH, 0.9 + 0.36 * len(compared)) as figure:
        axes = figure.subplots()
        axes.axvline(0, color=GREY, linewidth=1)
        for place, row in enumerate(compared):
            style = _style(arms, row["arm"])
            if row["verdict"] not in ("better", "worse"):
                style["markerfacecolor"] = "white"
            _point(axes, place, row["difference"], row["difference_margin"], style)
        names = [row["arm"] + f" ({row['amount']})" * has_amounts for row in compared]
        _name_rows(axes, names, label(f"Points over {baseline}"))
    return figure


def trials(rows: Rows, metric: str) -> "Figure":
    with drawing(_WIDTH, 2.8) as figure:
        axes = figure.subplots()
        for state, face in (("pruned", "white"), ("complete", COLOURS[0])):
            numbers = [row["number"] for row in rows if row["state"] == state]
            points = [100 * row["score"] for row in rows if row["state"] == state]
            axes.plot(numbers, points, "o", color=COLOURS[0], markerfacecolor=face, zorder=3)
        axes.step(numbers, list(accumulate(points, max)), where="post", color=GREY)
        axes.locator_params(axis="x", integer=True)
        axes.set(xlabel="Trial", ylabel=f"Validation {metric} (%)")
    return figure


def _point(
    axes: "Axes", place: int, value: float, margin: float | None, style: Mapping[str, Any]
) -> None:
    axes.errorbar(100 * value, place, xerr=100 * (margin or 0), markersize=5, **style)


def _name_rows(axes: "Axes", names: Sequence[str], title: str) -> None:
    axes.set_yticks(range(len(names)), [label(name, 22) for name in names])
    axes.set(xlabel=title, ylim=(max(len(names), 1) - 0.5, -0.5))


def _style(arms: list[str], arm: str) -> dict[str, Any]:
    turn, colour = divmod(arms.index(arm), len(COLOURS))
    return {"color": COLOURS[colour], "marker": _MARKERS[turn % len(_MARKERS)]}


def _distinct(rows: Rows, key: str) -> list[str]:
    return list(dict.fromkeys(row[key] for row in rows))
