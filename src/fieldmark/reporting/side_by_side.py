"""The full report's sections that set runs' saved scores against each other."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from fieldmark.errors import FieldmarkError
from fieldmark.evaluation.ranking import hits, negative_transfer, per_class_win_ratio, win_ratio
from fieldmark.reporting import charts, curves, findings
from fieldmark.reporting.pages import percent
from fieldmark.reporting.paired import paired_outputs
from fieldmark.reporting.run_page import CLASSES
from fieldmark.reporting.scored_run import ScoredRun
from fieldmark.reporting.sections import STRIP, Chart, Charts, Note, Section, Sheet, Table, Tile
from fieldmark.runs.outputs import RunOutputs

BASELINES = ("scratch", "probe")
_CHI_SQUARED_95 = 3.841


class Lead(NamedTuple):
    photos: int
    points: float
    is_clear: bool


def is_beyond_chance(a_hits: Tensor, b_hits: Tensor) -> bool:
    """McNemar's test at 5%, with the continuity correction."""
    only_a, only_b = int((a_hits & ~b_hits).sum()), int((b_hits & ~a_hits).sum())
    return max(abs(only_a - only_b) - 1, 0) > math.sqrt(_CHI_SQUARED_95 * (only_a + only_b))


def lead(best: ScoredRun, second: ScoredRun, runs: Sequence[ScoredRun]) -> Lead | None:
    """None unless all the runs scored the same photos."""
    for run in (run for run in runs if run is not best):
        try:
            shared, _ = paired_outputs(best.run, run.run, best.split)
        except FieldmarkError:
            return None
        if not len(shared.paths) == len(best.outputs.paths) == len(run.outputs.paths):
            return None
    a, b = map(_hits, paired_outputs(best.run, second.run, best.split))
    return Lead(len(a), 100 * int(a.sum() - b.sum()) / len(a), is_beyond_chance(a, b))


def training(runs: Sequence[ScoredRun]) -> Section:
    section = Section("Training", curves.CAPTION)
    if drawn := [Chart(*each) for each in curves.of_several_runs(runs)]:
        section.add(Charts(drawn))
    for run in runs:
        if text := curves.provenance(run):
            hidden = " Its curves are left out." * (not all(run.tuned_stages.values()))
            section.add(Note(f"{run.name}: {text}{hidden}"))
    return section


def classes(runs: Sequence[ScoredRun]) -> Section:
    section = Section("Class by class", "Top-1 / top-5, with the first run's weakest first.")
    scores = [{score.name: score for score in findings.score_classes(run)} for run in runs]
    names = list(dict.fromkeys(name for each in scores for name in each))

    def cell(score: findings.ClassScore | None) -> str:
        return f"{score.top1:.0%} / {score.top5:.0%}" if score else "n/a"

    rows = [[name, *(cell(each.get(name)) for each in scores)] for name in names[:CLASSES]]
    section.add(Table(["Class", *(run.name for run in runs)], rows))
    if names[CLASSES:]:
        section.add(Note(f"The table holds {CLASSES:,} of {len(names):,} classes."))
    return section


def confidence(runs: Sequence[ScoredRun]) -> Section:
    section = Section(
        "Confidence",
        "Dots on the dashed line mean that the confidence is right; below it, too high. "
        "ECE is the mean gap.",
    )
    diagrams = [
        Chart(f"Reliability of {run.name}", charts.reliability_diagram(bins, run.name))
        for run in runs
        for bins in [run.predictions.reliability]
    ]
    section.add(Charts(diagrams))
    for run in runs:
        if run.calibration is None or not run.calibration.photos:
            section.add(Note(f"The confidence shown for {run.name} is not calibrated."))
    return section


def wins(runs: Sequence[ScoredRun]) -> Section:
    first, *others = runs
    section = Section(
        "Win ratio",
        f"Each run against {first.name}, on the photos that both scored. "
        "A class is won by the run that gets more of its photos right.",
    )
    rows, drawn, extremes = [], [], []
    for run in others:
        with section.trying(f"{run.name} against {first.name}"):
            own, theirs = paired_outputs(run.run, first.run, run.split)
            for k in (1, 3, 5):
                a, b = _hits(own, k), _hits(theirs, k)
                photos = map(percent, win_ratio(a, b).values())
                by_class = per_class_win_ratio(a, b, own.labels)
                won = (percent(by_class[side], 0) for side in "ab")
                rows.append([f"{run.name}, top-{k}", *photos, *won])
            gains = _class_gains(own, theirs)
            extremes.append([run.name, _most(gains, 1), _most(gains, -1)])
            figure = charts.class_gains(list(gains.values()), run.name, first.name)
            drawn.append(Chart(f"Class gains of {run.name}", figure))
    if rows:
        photos_header = ["Only this run right", f"Only {first.name} right", "Both", "Neither"]
        section.add(Table(["Run", *photos_header, "Classes won", "Classes lost"], rows))
        section.add(Table(["Run", "Gains most, in points", "Loses most"], extremes, "name"))
        section.add(Charts(drawn))
    return section


def harm(runs: Sequence[ScoredRun]) -> Section:
    section = Section(
        "Negative transfer",
        "The share of all photos that a baseline gets right and the run gets wrong. Against "
        "scratch it is what pre-training cost; against a probe, what tuning cost.",
    )
    pairs = list(_against_baselines(runs))
    if not pairs:
        section.add(
            Note(
                "This needs a baseline. Train the same photos with --method probe or "
                "--method scratch, and give that run too."
            )
        )
    rows, strips = [], []
    for run, baseline in pairs:
        title = f"{run.name} against {baseline.name}"
        with section.trying(title):
            own, theirs = paired_outputs(run.run, baseline.run, run.split)
            tuned, plain = _hits(own), _hits(theirs)
            lost, gained = (plain & ~tuned).nonzero()[:, 0], int((tuned & ~plain).sum())
            rate = percent(negative_transfer(plain, tuned), 2)
            rows.append([title, rate, f"{len(lost):,}", f"{gained:,}", f"{len(tuned):,}"])
            if len(lost):
                strips.append((title, _surest_mistakes(own, lost)))
    if rows:
        section.add(Table(["Runs", "Rate", "Photos lost", "Photos gained", "Of"], rows))
    if strips:
        section.add(Sheet("Negative transfer", strips))
    return section


def _against_baselines(runs: Sequence[ScoredRun]) -> Iterator[tuple[ScoredRun, ScoredRun]]:
    for method in BASELINES:
        if baseline := next((run for run in runs if run.metrics["method"] == method), None):
            others = (run for run in runs if run.metrics["method"] not in (method, "scratch"))
            yield from ((run, baseline) for run in others)


def _hits(outputs: RunOutputs, k: int = 1) -> Tensor:
    return hits(outputs.logits, outputs.labels, k)


def _class_gains(own: RunOutputs, theirs: RunOutputs) -> dict[str, float]:
    leads: Counter[str] = Counter()
    for name, lead in zip(
        own.names, (_hits(own).int() - _hits(theirs).int()).tolist(), strict=True
    ):
        leads[name] += lead
    return {name: leads[name] / count for name, count in Counter(own.names).items()}


def _most(gains: dict[str, float], sign: int) -> str:
    names = sorted(gains, key=lambda name: -sign * gains[name])[:3]
    listed = [f"{name} ({100 * gains[name]:+.0f})" for name in names if sign * gains[name] > 0]
    return ", ".join(listed) or "none"


def _surest_mistakes(outputs: RunOutputs, rows: Tensor) -> list[Tile]:
    sureness = outputs.logits[rows].softmax(1).amax(1)
    tiles = []
    for row in rows[sureness.argsort(descending=True, stable=True)[:STRIP]].tolist():
        guess = outputs.classes[int(outputs.logits[row].argmax())]
        tiles.append(Tile.of(outputs.photo(row), f"{outputs.names[row]}\ntaken for {guess}"))
    return tiles
