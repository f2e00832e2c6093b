"""RUN/report.html: one run's scores and mistakes, from what it has saved.

Every training ends here, so this imports neither pandas, SciPy nor scikit-learn.
"""

import statistics
from pathlib import Path
from typing import Any

from fieldmark.analysis.errors import ClassScore, find_confusions
from fieldmark.data.names import pluralise
from fieldmark.errors import truncate_list
from fieldmark.reporting import html, plots, training_curves
from fieldmark.reporting.blocks import Chart
from fieldmark.reporting.scored_run import SPLIT_WORDS, ScoredRun
from fieldmark.runs.folder import REPORT
from fieldmark.runs.run import Run

MAX_PAIRS = 6
MAX_MISTAKES = 12
MAX_CLASSES = 2000
_MAX_ADVISED = 3  # weak classes


def write_run_page(folder: Path) -> Path:
    values = describe_run(ScoredRun(Run.open(folder)))
    return html.write_page(folder / REPORT, "run.html", sections=(), **values)


def describe_run(run: ScoredRun) -> dict[str, Any]:
    """The values of run.html."""
    scores = run.predictions.class_scores() if run.split else []
    values = {
        "run": run,
        "advice": advise(run, scores),
        "curves": list(training_curves.of_one_run(run)),
        "curves_caption": training_curves.CAPTION,
        "provenance": training_curves.provenance(run),
    }
    if run.split is None:
        return values

    mistakes = run.predictions.mistakes()
    pairs = find_confusions(mistakes)[:MAX_PAIRS]
    examples = {
        name: photos[0]
        for pair in pairs
        for name in (pair.first, pair.second)
        if (photos := run.training_photos.get(name))
    }
    shown = [*mistakes[:MAX_MISTAKES], *(pair.forth[0] for pair in pairs)]
    return values | {
        "split": SPLIT_WORDS[run.split],
        "wrong": len(mistakes),
        "scores": scores[:MAX_CLASSES],
        "scored_classes": len(scores),
        "pairs": pairs,
        "examples": examples,
        "mistakes": mistakes[:MAX_MISTAKES],
        "uris": html.thumbnails([*examples.values(), *(mistake.photo for mistake in shown)]),
        "reliability": Chart("Reliability", plots.reliability_diagram(run.predictions.reliability)),
    }


def advise(run: ScoredRun, scores: list[ClassScore]) -> list[tuple[str, str]]:
    """What to photograph next: each a subject, and the rest of its sentence."""
    sizes = {name: len(photos) for name, photos in run.training_photos.items()}
    usual = statistics.median_low(sizes.values())
    advice = []
    if unseen := [score.name for score in scores if score.name not in sizes]:
        advice.append((truncate_list(unseen), ": no training photos, so the model cannot name it."))

    weak = [score for score in scores if score.taken_for and sizes.get(score.name)][:_MAX_ADVISED]
    for score in weak:
        views = f", in views that set it apart from {score.taken_for}."
        has = pluralise(sizes[score.name], "training photo")
        advice.append((score.name, f"{views} It has {has}."))

    named = {score.name for score in weak}
    scarce = [name for name, size in sizes.items() if size <= usual / 2 and name not in named]
    if scarce:
        few = truncate_list(sorted(scarce, key=sizes.__getitem__))
        advice.append((few, f": at most half of the usual {usual:,} training photos."))

    scored = {score.name for score in scores}
    if run.split is None:
        advice.append(("More of every class", ", so that some can be held out to score the model."))
    elif unscored := [name for name in sizes if name not in scored]:
        split = SPLIT_WORDS[run.split]
        advice.append((truncate_list(unscored), f": no {split} photos, so no score."))
    if run.split != "test" or not advice:
        reason = ": such photos, as a test split, show how it holds up."
        advice.append(("Another day, place or camera", reason))
    return advice
