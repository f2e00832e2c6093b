"""Temperature scaling and split-conformal thresholds, fitted on held-out photos."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from numbers import Real
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fieldmark.data.dataset import CHOSEN, RANDOM
from fieldmark.data.names import pluralise
from fieldmark.errors import FieldmarkError
from fieldmark.evaluation.acceptance import NEVER
from fieldmark.evaluation.metrics import count_unscored
from fieldmark.options import option

COVERAGE = 0.9  # of the conformal prediction sets
UNKNOWN_RATE = 0.05  # of photos that do belong to a class
MIN_RANDOM = 20  # held-out photos that were not chosen; fewer could not set the unknown rate
_ROUNDING = 1e-9  # 1 - 0.9 is a little less than a tenth
_RATE_TOLERANCE = 0.4  # a rate of 5% counts as kept from 3% to 7%


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """A temperature, and split-conformal thresholds for the prediction set and the unknown flag."""

    photos: int = 0  # that its thresholds were fitted on
    temperature: float = option(1.0, "divides the logits", above=0)
    coverage: float = COVERAGE
    unknown_rate: float = UNKNOWN_RATE
    candidate_floor: float | None = None  # None: too few photos to set one
    unknown_below: float | None = None  # likewise
    # Of the held-out photos, sorted, so that other rates can be chosen. Not in format 1.
    conformity_scores: tuple[float, ...] = ()  # the probability of the true class
    ood_scores: tuple[float, ...] = ()
    # Of the same photos, in the order of `ood_scores`. Older files lack them.
    confidences: tuple[float, ...] = ()
    is_wrong: tuple[bool, ...] = ()
    added_classes: int = 0  # since it was fitted
    unscored_classes: int = 0  # that had no held-out photo
    tuned_further: bool = False  # the backbone changed after the held-out photos were scored
    on_chosen: bool = False  # its photos were chosen for labelling, so no rate is guaranteed
    after_chosen: bool = False  # they were drawn from what was left once hard ones were chosen

    def __post_init__(self) -> None:
        if {len(self.confidences), len(self.is_wrong)} not in ({0}, {len(self.ood_scores)}):
            raise ValueError("its held-out scores differ in number")

    def probabilities(self, logits: Tensor) -> Tensor:
        return (logits.double() / self.temperature).softmax(1)

    def candidate_counts(self, ranked: Tensor) -> Tensor:
        """How many of each row's probabilities, in falling order, are candidates.

        A set may be empty: if it always held the top class, coverage could not fall below top-1.
        """
        if self.candidate_floor is None:
            return (ranked.cumsum(1) < self.coverage).sum(1) + 1
        return (ranked >= self.candidate_floor).sum(1).clamp_min(0 if self.conformity_scores else 1)

    def is_unknown(self, ood_score: Tensor) -> Tensor:
        return ood_score < (-math.inf if self.unknown_below is None else self.unknown_below)

    def acceptance_scores(self, confidences: Tensor, ood_score: Tensor) -> Tensor:
        """(N,), the confidences as `evaluation.acceptance` takes them: never an unknown photo."""
        return confidences.double().masked_fill(self.is_unknown(ood_score), NEVER)

    def held_out(self) -> tuple[Tensor, Tensor]:
        """The held-out photos' acceptance scores, and which are wrong; empty for an older file."""
        confidences, ood_score = torch.tensor(
            (self.confidences, self.ood_scores[: len(self.confidences)]), dtype=torch.float64
        )
        return self.acceptance_scores(confidences, ood_score), torch.tensor(self.is_wrong).bool()

    def at(self, coverage: float = COVERAGE, unknown_rate: float = UNKNOWN_RATE) -> Self:
        """With both thresholds set, as split-conformal quantiles, for these rates."""
        if not (isinstance(coverage, Real) and 0 < float(coverage) < 1):
            raise FieldmarkError(
                f"coverage must be above 0 and below 1, such as 0.9, not {coverage!r}."
            )
        if not (isinstance(unknown_rate, Real) and 0 <= float(unknown_rate) < 1):
            raise FieldmarkError(
                f"unknown_rate must be at least 0 and below 1, such as 0.05, not {unknown_rate!r}."
            )
        if self.photos and not self.conformity_scores:
            if (coverage, unknown_rate) == (self.coverage, self.unknown_rate):
                return self
            raise FieldmarkError(
                "This model is of format 1, whose coverage and unknown rate are fixed. "
                "Leave them out, or train it again."
            )
        floor = _low_quantile(self.conformity_scores, 1 - coverage)
        return replace(
            self,
            coverage=coverage,
            unknown_rate=unknown_rate,
            # A class that is as likely as the coverage asked for is never ruled out.
            candidate_floor=None if floor is None else min(floor, coverage),
            unknown_below=_low_quantile(self.ood_scores, unknown_rate),
        )

    def notes(self) -> list[str]:
        """Which of the rates are not guaranteed, and why."""
        notes = []
        has = f"held-out photos, and this model had {self.photos:,}"
        if not self.photos:
            notes.append("No photos were held out, so the confidence is not calibrated.")
        if self.on_chosen:
            notes.append(
                f"The photos were chosen for labelling, and fewer than {MIN_RANDOM} held-out ones "
                "were drawn at random. So the confidence, the candidates and the unknown flag come "
                "with no guarantee, and --max-error accepts nothing without --audit. Answer an "
                "audit without a goal in `fieldmark label`, and train again."
            )
        if self.after_chosen:
            notes.append(
                "The held-out photos were drawn from those left unlabelled after hard ones had "
                "been chosen. So the score and the rates are for that rest, and new photos may "
                "fare far worse."
            )
        if self.candidate_floor is None:
            notes.append(
                f"The candidates come with no guarantee: {100 * self.coverage:g}% coverage needs "
                f"{_fewest_photos(1 - self.coverage):,} {has}."
            )
        if self.unknown_rate and self.photos < _fewest_photos(self.unknown_rate):
            notes.append(
                f"No photo is flagged as unknown: a rate of {100 * self.unknown_rate:g}% needs "
                f"{_fewest_photos(self.unknown_rate):,} {has}."
            )
        elif self.unknown_rate and not self.on_chosen:
            low, high = _rate_interval(self.unknown_rate, self.photos)
            if max(self.unknown_rate - low, high - self.unknown_rate) > (
                _RATE_TOLERANCE * self.unknown_rate
            ):
                notes.append(
                    f"With {self.photos:,} held-out photos the unknown rate is rough: expect "
                    f"{low:.1%} to {high:.1%} of known photos to be flagged."
                )
        if self.tuned_further:
            notes.append(
                "The model was fine-tuned further after calibration, so it may flag more known "
                "photos as unknown than the rate says. Training with final_epochs=0 avoids that."
            )
        if self.unscored_classes:
            notes.append(
                f"{pluralise(self.unscored_classes, 'class')} had no held-out photo, so the "
                "confidence, the candidates and the unknown flag come with no guarantee there."
            )
        if self.photos and self.added_classes:
            notes.append(
                "Classes were added after calibration, so the confidence, the candidates and the "
                "unknown flag come with no guarantee. Training on all classes restores it."
            )
        return notes


def calibrate(
    logits: Tensor, labels: Tensor, ood_score: Tensor | None = None, sampling: Sequence[str] = ()
) -> Calibration:
    """Fit the temperature and both thresholds. `ood_score` defaults to the confidence.

    `sampling` has each photo's `Sample.sampling`. The temperature promises no rate, so all photos
    serve it. Chosen ones set the thresholds only for want of others, and never `max_error`'s.
    """
    logits, photos = logits.double(), len(labels)
    # Smoothing by one photo keeps a small set without mistakes from giving full certainty.
    smoothing = 1 / (photos + 1)
    grid = torch.logspace(-1.5, 1.5, 121).tolist()

    @cache
    def loss(point: int) -> float:
        return cross_entropy(logits / grid[point], labels, label_smoothing=smoothing).item()

    # The loss is convex in 1 / temperature, so the best point is the first from which it rises.
    temperature = grid[
        bisect_left(range(len(grid) - 1), True, key=lambda n: loss(n) <= loss(n + 1))
    ]
    probabilities = (logits / temperature).softmax(1)
    ood_score = probabilities.amax(1) if ood_score is None else ood_score
    rows = ood_score.argsort(stable=True)
    if (is_fair := _fair_sample(sampling)) is not None:
        rows = rows[is_fair.to(rows.device)[rows]]
    on_chosen = is_fair is None and CHOSEN in sampling
    judged = rows[:0] if on_chosen else rows
    return Calibration(
        photos=len(rows),
        temperature=temperature,
        unscored_classes=count_unscored(labels, logits.shape[1]),
        conformity_scores=tuple(sorted(probabilities[rows, labels[rows]].tolist())),
        ood_scores=tuple(ood_score[rows].tolist()),
        confidences=tuple(probabilities.amax(1)[judged].tolist()),
        is_wrong=tuple((logits.argmax(1) != labels)[judged].tolist()),
        on_chosen=on_chosen,
    ).at()


def _fair_sample(sampling: Sequence[str]) -> Tensor | None:
    """(N,), the random photos if they are enough, or else all but the chosen if those are."""
    for kinds in ({RANDOM}, {RANDOM, ""}):
        if sum(is_fair := [each in kinds for each in sampling]) >= MIN_RANDOM:
            return torch.tensor(is_fair)
    return None


def _quantile_rank(rate: float, photos: int) -> int:
    """Which of the sorted scores, from 1, is the threshold for this rate; 0 if none can be."""
    return min(math.floor(rate * (photos + 1) + _ROUNDING), photos)


def _low_quantile(sorted_scores: Sequence[float], rate: float) -> float | None:
    """A value that a new draw falls below with probability at most `rate`, if there is one."""
    rank = _quantile_rank(rate, len(sorted_scores))
    return sorted_scores[rank - 1] if rank else None


def _rate_interval(rate: float, photos: int) -> tuple[float, float]:
    """Where the true rate of `_low_quantile` lies 9 times in 10. It has a beta distribution."""
    rank = _quantile_rank(rate, photos)
    rates = (torch.arange(10_000, dtype=torch.float64) + 0.5) / 10_000
    below = ((rank - 1) * rates.log() + (photos - rank) * (-rates).log1p()).softmax(0).cumsum(0)
    return rates[below < 0.05].numel() / 10_000, rates[below < 0.95].numel() / 10_000


def _fewest_photos(rate: float) -> int:
    return math.ceil((1 - _ROUNDING) / rate) - 1
