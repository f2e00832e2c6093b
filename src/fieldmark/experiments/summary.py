"""From a study's results to one row for each arm, data set and amount."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fieldmark.evaluation.metrics import ALPHA
from fieldmark.experiments.cells import Result
from fieldmark.experiments.statistics import Estimate, holm, interval, over_seeds


@dataclass(frozen=True, kw_only=True)
class Row:
    """Scores are fractions; a margin is half the width of a 95% interval."""

    dataset: str
    amount: str
    arm: str
    seeds: int  # that finished
    failed: int
    mean: float | None = None
    margin: float | None = None
    difference: float | None = None  # from the baseline, on the seeds that both finished
    difference_margin: float | None = None
    p: float | None = None  # corrected for all the tests among the rows
    verdict: str = "failed"  # or baseline, better, worse, within noise, not tested
    seconds: float | None = None  # of one training
    cost: float | None = None  # over the baseline's
    trials: int = 0
    tuning_seconds: float = 0.0
    chosen: dict[str, Any] = field(default_factory=dict)
    extra: dict[str, dict[str, float | None]] = field(default_factory=dict)


def summarise(results: Sequence[Result], baseline: str = "ce", metric: str = "top1") -> list[Row]:
    columns: dict[tuple[str, str], dict[str, list[Result]]] = {}
    for result in results:
        arms = columns.setdefault((result.dataset, result.amount), {})
        arms.setdefault(result.arm, []).append(result)
    rows = [
        _row(own, arms.get(baseline, []), metric)
        for arms in columns.values()
        for own in arms.values()
    ]
    tested = {index: row.p for index, row in enumerate(rows) if row.p is not None}
    for index, p in zip(tested, holm(list(tested.values())), strict=True):
        direction = "better" if (rows[index].difference or 0) > 0 else "worse"
        rows[index] = replace(rows[index], p=p, verdict=direction if p < ALPHA else "within noise")
    return rows


def paired(
    own: Sequence[Result], other: Sequence[Result], metric: str = "top1"
) -> tuple[float | None, Estimate | None]:
    """The mean difference over the seeds that both finished; with two or more, its noise too."""
    theirs = {result.seed: result for result in other if result.test}
    pairs = [
        (result, theirs[result.seed]) for result in own if result.test and result.seed in theirs
    ]
    if not pairs:
        return None, None
    if all(one.labels == two.labels == pairs[0][0].labels for one, two in pairs):
        table = np.array(
            [photo_scores(one, metric) - photo_scores(two, metric) for one, two in pairs]
        )
    else:  # not the same test photos, so only the seeds pair up
        table = np.array([[_score(one, metric) - _score(two, metric)] for one, two in pairs])
    return float(table.mean()), over_seeds(table) if len(pairs) > 1 else None


def _row(results: list[Result], baseline: list[Result], metric: str) -> Row:
    first, scored = results[0], [result for result in results if result.test]
    row = Row(
        dataset=first.dataset,
        amount=first.amount,
        arm=first.arm,
        seeds=len(scored),
        failed=len(results) - len(scored),
        trials=first.trials,
        tuning_seconds=first.tuning_seconds,
        chosen=first.chosen,
    )
    if not scored:
        return row
    mean, margin = interval([_score(result, metric) for result in scored])
    seconds = fmean(result.seconds for result in scored)
    usual = [result.seconds for result in baseline if result.test]
    row = replace(
        row,
        mean=mean,
        margin=margin,
        seconds=seconds,
        cost=seconds / fmean(usual) if usual else None,
        extra={name: _extra(scored, name) for name in scored[0].extra},
    )
    if results is baseline:
        return replace(row, verdict="baseline")
    difference, estimate = paired(scored, baseline, metric)
    row = replace(row, difference=difference, verdict="not tested")
    return replace(row, difference_margin=estimate.margin(), p=estimate.p) if estimate else row


def _extra(results: list[Result], name: str) -> dict[str, float | None]:
    top1, margin = interval([result.extra[name]["top1"] for result in results])
    drop, drop_margin = interval([result.drop(name) for result in results])
    return {"top1": top1, "margin": margin, "drop": drop, "drop_margin": drop_margin}


def _score(result: Result, metric: str) -> float:
    assert result.test is not None
    return result.test[metric]


def photo_scores(result: Result, metric: str) -> NDArray[np.float64]:
    """Each test photo's part in the score, scaled so that their mean is the score."""
    hits = np.array([hit == "1" for hit in result.hits], dtype=np.float64)
    if metric == "top1":
        return hits
    _, classes, sizes = np.unique(result.labels, return_inverse=True, return_counts=True)
    return hits * len(hits) / (len(sizes) * sizes[classes])
