"""Error analysis of one run: its mistakes, its weakest classes and the pairs that it confuses."""

import math
import statistics
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from fieldmark.evaluation.calibration import Calibration
from fieldmark.evaluation.metrics import reliability
from fieldmark.evaluation.ranking import hits
from fieldmark.runs.outputs import RunOutputs

_Z = statistics.NormalDist().inv_cdf(0.975)
_THRESHOLDS = (0.5, 0.7, 0.9, 0.99)
_ROWS_AT_ONCE = 2048


class Mistake(NamedTuple):
    photo: Path
    truth: str
    guess: str
    confidence: float


class ClassScore(NamedTuple):
    name: str
    scored: int  # photos
    right: int
    top1: float
    top5: float
    taken_for: str | None  # most often


class Confusion(NamedTuple):
    first: str
    second: str
    first_as_second: list[Mistake]  # the most confident first
    second_as_first: list[Mistake]  # never the longer list


class RunPredictions:
    """A run's answer for each scored photo. The tensors are (N,)."""

    def __init__(self, outputs: RunOutputs, calibration: Calibration) -> None:
        logits, labels = outputs.logits, outputs.labels
        tops = [calibration.probabilities(rows).amax(1) for rows in logits.split(_ROWS_AT_ONCE)]
        self.confidence = torch.cat(tops)
        self.guesses = [outputs.classes[index] for index in logits.argmax(1).tolist()]
        self.right = logits.argmax(1) == labels
        self.in_top5 = hits(logits, labels, 5)
        self.top1 = self.right.double().mean().item()
        self.interval = wilson_interval(int(self.right.sum()), len(labels))
        # As one column of top probabilities, where class 0 means right: (N, C) can be huge.
        self.reliability = reliability(self.confidence[:, None], (~self.right).long())
        # The logits are dropped: those of several large runs do not fit in memory together.
        self.outputs = replace(outputs, logits=torch.empty(len(labels), 0), labels=labels.clone())

    def mistakes(self) -> list[Mistake]:
        """The most confident first."""
        outputs, confidence = self.outputs, self.confidence.tolist()
        found = [
            Mistake(outputs.photo(row), outputs.names[row], self.guesses[row], confidence[row])
            for row in (~self.right).nonzero()[:, 0].tolist()
        ]
        return sorted(found, key=lambda mistake: -mistake.confidence)

    def class_scores(self) -> list[ClassScore]:
        """Each class that has scored photos, also one that the model lacks; the weakest first."""
        guesses: dict[str, Counter[str]] = defaultdict(Counter)
        in_top5: Counter[str] = Counter()
        for name, guess, hit in zip(
            self.outputs.names, self.guesses, self.in_top5.tolist(), strict=True
        ):
            guesses[name][guess] += 1
            in_top5[name] += hit
        scores = []
        for name, counts in guesses.items():
            total, right = counts.total(), counts[name]
            rival = next((guess for guess, _ in counts.most_common(2) if guess != name), None)
            scores.append(
                ClassScore(name, total, right, right / total, in_top5[name] / total, rival)
            )
        return sorted(scores, key=lambda score: (score.top1, -score.scored, score.name))

    def coverage(self) -> list[tuple[float, float, float]]:
        """Thresholds of confidence, each with the share of photos that reach it and their top-1."""
        reached = {threshold: self.confidence >= threshold for threshold in _THRESHOLDS}
        return [
            (threshold, rows.double().mean().item(), self.right[rows].double().mean().item())
            for threshold, rows in reached.items()
        ]


def wilson_interval(right: int, count: int) -> tuple[float, float]:
    """The 95% interval of a share. SciPy has it too, but is slow to import after training."""
    centre = right + _Z**2 / 2
    margin = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
    low, high = ((centre + sign * margin) / (count + _Z**2) for sign in (-1, 1))
    return max(low, 0.0), min(high, 1.0)


def find_confusions(mistakes: list[Mistake]) -> list[Confusion]:
    """Pairs of classes, by their mistakes in both directions."""
    ways: dict[tuple[str, str], list[Mistake]] = defaultdict(list)
    for mistake in mistakes:
        ways[mistake.truth, mistake.guess].append(mistake)
    pairs = []
    for (first, second), first_as_second in ways.items():
        second_as_first = ways.get((second, first), [])
        if (len(first_as_second), second) > (len(second_as_first), first):
            pairs.append(Confusion(first, second, first_as_second, second_as_first))
    return sorted(pairs, key=lambda pair: -len(pair.first_as_second) - len(pair.second_as_first))
