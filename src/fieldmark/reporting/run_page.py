"""RUN/report.html: the verdict on one run, from what it has saved."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from fieldmark.reporting import charts, curves, figures, findings, pages
from fieldmark.reporting.scored_run import SPLIT_WORDS, ScoredRun
from fieldmark.runs.folder import REPORT
from fieldmark.runs.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PAIRS = 6
MISTAKES = 12
CLASSES = 2000

Show = Callable[[str, "Figure"], Markup]


def write_run_page(folder: Path) -> Path:
    """Without matplotlib the page has all but its charts."""
    show = _inline if find_spec("matplotlib") else None
    return pages.write_page(
        folder / REPORT, "run.html", **describe_run(ScoredRun(Run.open(folder)), show)
    )


def describe_run(run: ScoredRun, show: Show | None) -> dict[str, Any]:
    """The values of run.html. `show` turns a named figure into what the page holds."""
    scores = findings.score_classes(run) if run.split else []
    values = {
        "run": run,
        "advice": findings.advise(run, scores),
        "can_draw": show is not None,
        "curves": [show(*each) for each in curves.of_one_run(run)] if show else [],
        "curves_caption": curves.CAPTION,
        "provenance": curves.provenance(run),
    }
    if run.split is None:
        return values

    mistakes = findings.find_mistakes(run)
    pairs = findings.find_confusions(mistakes)[:PAIRS]
    examples = {
        name: photos[0]
        for pair in pairs
        for name in (pair.first, pair.second)
        if (photos := run.training_photos.get(name))
    }
    shown = [*mistakes[:MISTAKES], *(pair.forth[0] for pair in pairs)]
    count, bins = len(run.predictions.right), run.predictions.reliability
    right = count - len(mistakes)
    return values | {
        "split": SPLIT_WORDS[run.split],
        "count": count,
        "right": right,
        "interval": findings.wilson_interval(right, count),
        "scores": scores[:CLASSES],
        "scored_classes": len(scores),
        "pairs": pairs,
        "examples": examples,
        "mistakes": mistakes[:MISTAKES],
        "uris": pages.thumbnails([*examples.values(), *(mistake.photo for mistake in shown)]),
        "ece": bins.ece,
        "confidence": run.predictions.confidence.mean().item(),
        "levels": findings.confidence_levels(run),
        "reliability": show and show("Reliability", charts.reliability_diagram(bins)),
    }


def _inline(name: str, figure: "Figure") -> Markup:
    return figures.inline(figure, name)
