"""The full report's sections that set runs' saved scores against each other."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from fieldmark.analysis.errors import ClassScore
from fieldmark.analysis.paired import is_beyond_chance, paired_outputs
from fieldmark.errors import FieldmarkError
from fieldmark.evaluation.ranking import hits, negative_transfer, per_class_win_ratio, win_ratio
from fieldmark.reporting import plots, training_curves
from fieldmark.reporting.blocks import STRIP, Chart, Charts, Section, Sheet, Tile
from fieldmark.reporting.html import percent
from fieldmark.reporting.run_page import MAX_CLASSES
from fieldmark.reporting.scored_run import ScoredRun
from fieldmark.reporting.tables import Table
from fieldmark.runs.outputs import RunOutputs

BASELINES = ("scratch", "probe")


class Lead(NamedTuple):
    """How far the best run is ahead of the second."""

    photos: int
    points: float
    is_clear: bool


def lead(best: ScoredRun, second: ScoredRun, runs: Sequence[ScoredRun]) -> Lead | None:
    """None unless all the runs scored the same photos."""
    counts = {len(run.predictions.right) for run in runs}
    try:
        for other in (run for run in runs if run is not best):
            counts.add(len(paired_outputs(best.run, other.run, best.split)[0].paths))
    except FieldmarkError:
        return None
    if len(counts) > 1:
        return None
    a, b = map(_hits, paired_outputs(best.run, second.run, best.split))
    return Lead(len(a), 100 * int(a.sum() - b.sum()) / len(a), is_beyond_chance(a, b))


def training_section(runs: Sequence[ScoredRun]) -> Section:
    section = Section("Training", training_curves.CAPTION)
    if drawn := training_curves.of_several_runs(runs):
        section.add(Charts(drawn))
    for run in runs:
        if text := training_curves.provenance(run):
            hidden = "" if all(run.tuned_stages.values()) else " Its curves are left out."
            section.add(f"{run.name}: {text}{hidden}")
    return section


def class_section(runs: Sequence[ScoredRun]) -> Section:
    section = Section("Class by class", "Top-1 / top-5, with the first run's weakest first.")
    scores = [{score.name: score for score in run.predictions.class_scores()} for run in runs]
    names = list(dict.fromkeys(name for each in scores for name in each))

    def cell(score: ClassScore | None) -> str:
        return f"{score.top1:.0%} / {score.top5:.0%}" if score else "n/a"

    rows = [[name, *(cell(each.get(name)) for each in scores)] for name in names[:MAX_CLASSES]]
    section.add(Table(["Class", *(run.name for run in runs)], rows))
    if names[MAX_CLASSES:]:
        section.add(f"The table holds {MAX_CLASSES:,} of {len(names):,} classes.")
    return section


def calibration_section(runs: Sequence[ScoredRun]) -> Section:
    section = Section(
        "Confidence",
        "Dots on the dashed line mean that the confidence is right; below it, too high. "
        "ECE is the mean gap.",
    )
    bins = {run.name: run.predictions.reliability for run in runs}
    drawn = {name: plots.reliability_diagram(each, name) for name, each in bins.items()}
    section.add(Charts([Chart(f"Reliability of {name}", figure) for name, figure in drawn.items()]))
    for run in runs:
        if run.calibration is None or not run.calibration.photos:
            section.add(f"The confidence shown for {run.name} is not calibrated.")
    return section


def win_ratio_section(runs: Sequence[ScoredRun]) -> Section:
    first, *others = runs
    section = Section(
        "Win ratio",
        f"Each run against {first.name}, on the photos that both scored. "
        "A class is won by the run that gets more of its photos right.",
    )
    rows, drawn, extremes = [], [], []
    for run in others:
        with section.note_failure(f"{run.name} against {first.name}"):
            own, theirs = paired_outputs(run.run, first.run, run.split)
            for k in (1, 3, 5):
                a, b = _hits(own, k), _hits(theirs, k)
                photos = map(percent, win_ratio(a, b).values())
                by_class = per_class_win_ratio(a, b, own.labels)
                won = (percent(by_class[side], 0) for side in "ab")
                rows.append([f"{run.name}, top-{k}", *photos, *won])
            gains = _class_gains(own, theirs)
            extremes.append([run.name, _extremes(gains, 1), _extremes(gains, -1)])
            figure = plots.class_gains(list(gains.values()), run.name, first.name)
            drawn.append(Chart(f"Class gains of {run.name}", figure))
    if rows:
        photos_header = ["Only this run right", f"Only {first.name} right", "Both", "Neither"]
        section.add(Table(["Run", *photos_header, "Classes won", "Classes lost"], rows))
        section.add(Table(["Run", "Gains most, in points", "Loses most"], extremes))
        section.add(Charts(drawn))
    return section


def negative_transfer_section(runs: Sequence[ScoredRun]) -> Section:
    section = Section(
        "Negative transfer",
        "The share of all photos that a baseline gets right and the run gets wrong. Against "
        "scratch it is what pre-training cost; against a probe, what tuning cost.",
    )
    pairs = list(_against_baselines(runs))
    if not pairs:
        section.add(
            "This needs a baseline. Train the same photos with --method probe or "
            "--method scratch, and give that run too."
        )
    rows, strips = [], []
    for run, baseline in pairs:
        title = f"{run.name} against {baseline.name}"
        with section.note_failure(title):
            own, theirs = paired_outputs(run.run, baseline.run, run.split)
            tuned, plain = _hits(own), _hits(theirs)
            lost, gained = (plain & ~tuned).nonzero()[:, 0], int((tuned & ~plain).sum())
            rate = percent(negative_transfer(plain, tuned), 2)
            rows.append([title, rate, f"{len(lost):,}", f"{gained:,}", f"{len(tuned):,}"])
            if len(lost):
                strips.append((title, _confident_mistakes(own, lost)))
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
    for name, a, b in zip(own.names, _hits(own).tolist(), _hits(theirs).tolist(), strict=True):
        leads[name] += a - b
    return {name: leads[name] / count for name, count in Counter(own.names).items()}


def _extremes(gains: dict[str, float], sign: int) -> str:
    names = sorted(gains, key=lambda name: -sign * gains[name])[:3]
    listed = [f"{name} ({100 * gains[name]:+.0f})" for name in names if sign * gains[name] > 0]
    return ", ".join(listed) or "none"


def _confident_mistakes(outputs: RunOutputs, rows: Tensor) -> list[Tile]:
    confidence = outputs.logits[rows].softmax(1).amax(1)
    tiles = []
    for row in rows[confidence.argsort(descending=True, stable=True)[:STRIP]].tolist():
        guess = outputs.classes[int(outputs.logits[row].argmax())]
        tiles.append(Tile.of(outputs.photo(row), f"{outputs.names[row]}\ntaken for {guess}"))
    return tiles
