"""What a run's scores come to: how sure they are, where it fails, and what would help."""

import math
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from fieldmark.data.names import pluralise
from fieldmark.errors import truncate_list
from fieldmark.evaluation.calibration import Calibration
from fieldmark.evaluation.ranking import hits
from fieldmark.evaluation.reliability import Reliability, reliability
from fieldmark.runs.outputs import RunOutputs

if TYPE_CHECKING:
    from fieldmark.reporting.scored_run import ScoredRun

_Z = statistics.NormalDist().inv_cdf(0.975)
_ADVISED_CLASSES = 3
_FLOORS = (0.5, 0.7, 0.9, 0.99)
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Predictions:
    """A run's answer for each scored photo; all are (N,)."""

    predicted: Tensor
    confidence: Tensor
    right: Tensor
    in_top5: Tensor

    @classmethod
    def of(cls, outputs: RunOutputs, calibration: Calibration) -> Self:
        logits, labels = outputs.logits, outputs.labels
        tops = [calibration.probabilities(rows).amax(1) for rows in logits.split(_ROWS_AT_ONCE)]
        predicted = logits.argmax(1)
        return cls(predicted, torch.cat(tops), predicted == labels, hits(logits, labels, 5))

    @property
    def reliability(self) -> Reliability:
        # As one column of top probabilities, where class 0 means right: (N, C) can be huge.
        return reliability(self.confidence[:, None], (~self.right).long())


@dataclass(frozen=True)
class Mistake:
    photo: Path
    truth: str
    guess: str
    confidence: float


@dataclass(frozen=True)
class ClassScore:
    name: str
    trained: int  # photos
    scored: int
    right: int
    in_top5: int
    taken_for: str | None  # most often

    @property
    def top1(self) -> float:
        return self.right / self.scored

    @property
    def top5(self) -> float:
        return self.in_top5 / self.scored


@dataclass(frozen=True)
class Confusion:
    first: str
    second: str
    forth: list[Mistake]  # the first taken for the second, the most confident first
    back: list[Mistake]  # never more than `forth`


def wilson_interval(right: int, count: int) -> tuple[float, float]:
    """The 95% interval of a share. It stays honest with few photos, and at 0% and 100%."""
    centre = right + _Z**2 / 2
    margin = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
    low, high = ((centre + sign * margin) / (count + _Z**2) for sign in (-1, 1))
    return max(low, 0.0), min(high, 1.0)


def find_mistakes(run: "ScoredRun") -> list[Mistake]:
    """The most confident first."""
    outputs, marks = run.outputs, run.predictions
    predicted, confidence = marks.predicted.tolist(), marks.confidence.tolist()
    rows = sorted((~marks.right).nonzero()[:, 0].tolist(), key=lambda row: -confidence[row])
    return [
        Mistake(
            outputs.photo(row), outputs.names[row], run.classes[predicted[row]], confidence[row]
        )
        for row in rows
    ]


def score_classes(run: "ScoredRun") -> list[ClassScore]:
    """Each class that has scored photos, also one that the model lacks; the weakest first."""
    guesses: dict[str, Counter[str]] = defaultdict(Counter)
    in_top5: Counter[str] = Counter()
    for name, predicted, hit in zip(
        run.outputs.names,
        run.predictions.predicted.tolist(),
        run.predictions.in_top5.tolist(),
        strict=True,
    ):
        guesses[name][run.classes[predicted]] += 1
        in_top5[name] += hit
    scores = [
        ClassScore(
            name=name,
            trained=len(run.training_photos.get(name, ())),
            scored=counts.total(),
            right=counts[name],
            in_top5=in_top5[name],
            taken_for=next((guess for guess, _ in counts.most_common(2) if guess != name), None),
        )
        for name, counts in guesses.items()
    ]
    return sorted(scores, key=lambda score: (score.top1, -score.scored, score.name))


def find_confusions(mistakes: list[Mistake]) -> list[Confusion]:
    """Pairs of classes, by their mistakes in both directions."""
    ways: dict[tuple[str, str], list[Mistake]] = defaultdict(list)
    for mistake in mistakes:
        ways[mistake.truth, mistake.guess].append(mistake)
    pairs = []
    for (first, second), forth in ways.items():
        back = ways.get((second, first), [])
        if (len(forth), second) > (len(back), first):
            pairs.append(Confusion(first, second, forth, back))
    return sorted(pairs, key=lambda pair: -len(pair.forth) - len(pair.back))


def confidence_levels(run: "ScoredRun") -> list[tuple[float, float, float]]:
    """Floors of confidence, each with the share of photos that reach it and their accuracy."""
    marks = run.predictions
    reached = {floor: marks.confidence >= floor for floor in _FLOORS}
    return [
        (floor, rows.double().mean().item(), marks.right[rows].double().mean().item())
        for floor, rows in reached.items()
    ]


def advise(run: "ScoredRun", scores: list[ClassScore]) -> list[tuple[str, str]]:
    """What to photograph next: each a subject, and the rest of its sentence."""
    sizes = {name: len(photos) for name, photos in run.training_photos.items()}
    usual = statistics.median_low(sizes.values())
    advice = []
    if strangers := [score.name for score in scores if score.name not in sizes]:
        advice.append(
            (truncate_list(strangers), ": no training photos, so the model cannot name it.")
        )

    weak = [score for score in scores if score.taken_for and score.trained][:_ADVISED_CLASSES]
    for score in weak:
        views = f", in views that set it apart from {score.taken_for}."
        advice.append((score.name, f"{views} It has {pluralise(score.trained, 'training photo')}."))

    named = {score.name for score in weak}
    scarce = [name for name, size in sizes.items() if size <= usual / 2 and name not in named]
    if scarce:
        few = truncate_list(sorted(scarce, key=sizes.__getitem__))
        advice.append((few, f": at most half of the usual {usual:,} training photos."))

    scored = {score.name for score in scores}
    if run.split is None:
        advice.append(("More of every class", ", so that some can be held out to score the model."))
    elif unscored := [name for name in sizes if name not in scored]:
        split = "test" if run.split == "test" else "validation"
        advice.append((truncate_list(unscored), f": no {split} photos, so no score."))
    if run.split != "test" or not advice:
        advice.append(
            (
                "Another day, place or camera",
                ": such photos, as a test split, show how it holds up.",
            )
        )
    return advice
