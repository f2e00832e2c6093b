"""Each cell's scores, and their summary over seeds. The fields are the keys of results.json."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fieldmark.errors import FieldmarkError
from fieldmark.evaluation.metrics import ALPHA
from fieldmark.experiments.grid import Cell
from fieldmark.experiments.statistics import Estimate, holm, interval, over_seeds, sample_sd
from fieldmark.runs.outputs import RunOutputs
from fieldmark.runs.run import Run


@dataclass(frozen=True, kw_only=True)
class CellResult:
    """The scores of one cell's run, or the `error` that it ended with."""

    arm: str  # the cell's variant
    dataset: str
    amount: str  # its label budget
    seed: int
    method: str
    error: str | None = None
    diverged: bool = False
    chosen: dict[str, Any] = field(default_factory=dict)  # by its search
    trials: int = 0
    val: dict[str, float] | None = None
    test: dict[str, float] | None = None
    extra: dict[str, dict[str, float]] = field(default_factory=dict)  # by further test set
    counts: dict[str, int] = field(default_factory=dict)
    kept_epoch: int | None = None
    seconds: float = 0.0
    tuning_seconds: float = 0.0
    run: str | None = None  # its folder, within `study`
    versions: dict[str, str] = field(default_factory=dict)  # these two as in its metrics.json
    device: str | None = None
    # The rest stay out of results.json.
    hits: str = field(default="", repr=False)  # "1" for each test photo that it gets right
    labels: list[int] = field(default_factory=list, repr=False)
    cell: Cell | None = field(default=None, repr=False)
    study: Path = field(default=Path(), repr=False)

    def to_json(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.repr}

    def open_run(self) -> Run:
        assert self.run is not None
        return Run(self.study / self.run)

    def score(self, split: str = "test", metric: str = "top1") -> float:
        """On "val", on "test", or on a further test set by its name."""
        if (scores := (self.extra | {"val": self.val, "test": self.test})[split]) is None:
            raise FieldmarkError(f"There are no {split} photos.")
        return scores[metric]

    def drop(self, test: str) -> float:
        """The share of its top-1 that it loses on a further test set."""
        own = self.score()
        return (own - self.extra[test]["top1"]) / own if own else 0.0


@dataclass(frozen=True, kw_only=True)
class SummaryRow:
    """Cells that differ only in their seed. A margin is half the width of a 95% interval."""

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
    sd: float | None = None  # of the seeds' scores


def hits_of(outputs: RunOutputs) -> str:
    """A "1" for each photo that the model gets right, and a "0" for each other."""
    return "".join(map(str, (outputs.logits.argmax(1) == outputs.labels).int().tolist()))


def summarise(
    results: Sequence[CellResult], baseline: str = "ce", metric: str = "top1"
) -> list[SummaryRow]:
    """A row for each variant, data set and label budget, tested against the baseline's."""
    columns: dict[tuple[str, str], dict[str, list[CellResult]]] = {}
    for result in results:
        variants = columns.setdefault((result.dataset, result.amount), {})
        variants.setdefault(result.arm, []).append(result)
    rows = [
        _row(own, variants.get(baseline, []), metric)
        for variants in columns.values()
        for own in variants.values()
    ]
    tested = {index: row.p for index, row in enumerate(rows) if row.p is not None}
    for index, p in zip(tested, holm(list(tested.values())), strict=True):
        direction = "better" if (rows[index].difference or 0) > 0 else "worse"
        rows[index] = replace(rows[index], p=p, verdict=direction if p < ALPHA else "within noise")
    return rows


def provenance(records: Sequence[Any]) -> dict[str, Any]:
    """The `versions` and `device` of cells or trials. Where they differ, each is listed."""

    def listed(values: Iterable[str | None]) -> str:
        return "; ".join(dict.fromkeys(filter(None, values)))

    packages = dict.fromkeys(name for record in records for name in record.versions)
    return {
        "versions": {name: listed(r.versions.get(name) for r in records) for name in packages},
        "device": listed(record.device for record in records) or None,
    }


def paired(
    own: Sequence[CellResult], other: Sequence[CellResult], metric: str = "top1"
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
        table = np.array(
            [[one.score(metric=metric) - two.score(metric=metric)] for one, two in pairs]
        )
    return float(table.mean()), over_seeds(table) if len(pairs) > 1 else None


def _row(results: list[CellResult], baseline: list[CellResult], metric: str) -> SummaryRow:
    first, scored = results[0], [result for result in results if result.test]
    row = SummaryRow(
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
    scores = [result.score(metric=metric) for result in scored]
    mean, margin = interval(scores)
    seconds = fmean(result.seconds for result in scored)
    usual = [result.seconds for result in baseline if result.test]
    row = replace(
        row,
        mean=mean,
        margin=margin,
        sd=sample_sd(scores),
        seconds=seconds,
        cost=seconds / fmean(usual) if usual else None,
        extra={name: _extra(scored, name) for name in scored[0].extra},
    )
    if results is baseline:
        return replace(row, verdict="baseline")
    difference, estimate = paired(scored, baseline, metric)
    row = replace(row, difference=difference, verdict="not tested")
    return replace(row, difference_margin=estimate.margin(), p=estimate.p) if estimate else row


def _extra(results: list[CellResult], name: str) -> dict[str, float | None]:
    top1, margin = interval([result.extra[name]["top1"] for result in results])
    drop, drop_margin = interval([result.drop(name) for result in results])
    return {"top1": top1, "margin": margin, "drop": drop, "drop_margin": drop_margin}


def photo_scores(result: CellResult, metric: str) -> NDArray[np.float64]:
    """Each test photo's part in the score, scaled so that their mean is the score."""
    hits = np.array([hit == "1" for hit in result.hits], dtype=np.float64)
    if metric == "top1":
        return hits
    _, classes, sizes = np.unique(result.labels, return_inverse=True, return_counts=True)
    return hits * len(hits) / (len(sizes) * sizes[classes])
