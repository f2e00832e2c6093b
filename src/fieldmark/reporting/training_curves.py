"""A run's history as lines. Epochs are counted on across the stages of a run."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from fieldmark.reporting import plots
from fieldmark.reporting.blocks import Chart
from fieldmark.reporting.scored_run import ScoredRun

Row = dict[str, Any]
Pick = str | Callable[[Row], float | None]  # a key of a history row, or a function of it
Panel = tuple[str, Pick, str]  # title, value, unit


def line(history: Sequence[Row], pick: Pick) -> plots.Line:
    """The rows that have this value; the line breaks where a new stage starts."""
    points: list[tuple[float, float]] = []
    stage = None
    for epoch, row in zip(_epochs(history), history, strict=True):
        value = row.get(pick) if isinstance(pick, str) else pick(row)
        if value is not None:
            if points and row["stage"] != stage:
                points.append((epoch, math.nan))
            points.append((epoch, value))
            stage = row["stage"]
    return points


def nested(group: str, name: str) -> Pick:
    return lambda row: row.get(group, {}).get(name)


def of_one_run(run: ScoredRun) -> Iterator[Chart]:
    """All of its stages, also those that were not kept."""
    if not run.epoch_stages:
        return
    history, stages = run.history, _stage_starts(run)
    series = {"Validation": line(history, "val_top1"), "Training": line(history, "train_top1")}
    if any(series.values()):
        yield Chart("accuracy", plots.lines("Top-1", series, unit="%", stages=stages, legend=True))
    for title, pick, unit in [_GAP, ("Validation loss", "val_loss", ""), *_optimisation(history)]:
        if points := line(history, pick):
            yield Chart(title, plots.lines(title, {title: points}, unit=unit, stages=stages))


def overlay(runs: Sequence[ScoredRun], panels: Sequence[Panel]) -> list[Chart]:
    """A line for each run in each panel, without the stages that were not kept."""
    charts = []
    for title, pick, unit in panels:
        series = {run.name: line(run.kept_history, pick) for run in runs}
        if any(series.values()):
            charts.append(Chart(title, plots.lines(title, series, unit=unit, legend=len(runs) > 1)))
    return charts


def of_several_runs(runs: Sequence[ScoredRun]) -> list[Chart]:
    if not any(run.has_kept_epochs for run in runs):
        return []
    rows = [row for run in runs for row in run.kept_history]
    accuracies = [("Validation top-1", "val_top1", "%"), ("Training top-1", "train_top1", "%")]
    return overlay(runs, [*accuracies, _GAP, *_optimisation(rows)])


def _epochs(history: Sequence[Row]) -> Iterator[int]:
    return accumulate(int("loss" in row) for row in history)  # a probe's row is no epoch


def _stage_starts(run: ScoredRun) -> list[tuple[float, str]]:
    starts: dict[str, float] = {}
    for epoch, row in zip(_epochs(run.history), run.history, strict=True):
        if "loss" in row:
            starts.setdefault(row["stage"], epoch - 0.5)
    kept = {row["stage"] for row in run.kept_history}
    if len(starts) == 1 and starts.keys() <= kept:
        return []
    return [
        (start, stage if stage in kept else f"{stage}, not kept") for stage, start in starts.items()
    ]


def _optimisation(history: Sequence[Row]) -> list[Panel]:
    terms = dict.fromkeys(term for row in history for term in row.get("loss", ()))
    losses = [(f"Loss term: {term}", nested("loss", term), "") for term in terms]
    names = dict.fromkeys(name for row in history for name in row.get("logged", ()))
    logged = [(f"Logged: {name}", nested("logged", name), "") for name in names]
    return [*losses, *logged, ("Learning rate", "lr", "")]


def _gap(row: Row) -> float | None:
    train, val = row.get("train_top1"), row.get("val_top1")
    return None if train is None or val is None else train - val


_GAP: Panel = ("Training minus validation top-1", _gap, "%")
