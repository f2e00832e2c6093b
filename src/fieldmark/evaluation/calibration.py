"""Confidence that means what it says, fitted on validation photos."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

MISS_RATE = 0.1  # of the candidate sets
UNKNOWN_RATE = 0.05  # of photos that do belong to a class


@dataclass(frozen=True, kw_only=True)
class Calibration:
    photos: int = 0  # that it was fitted on
    temperature: float = 1.0
    candidate_floor: float | None = None  # None: too few photos to set one
    unknown_below: float = 0.0

    def probabilities(self, logits: Tensor) -> Tensor:
        return (logits.double() / self.temperature).softmax(1)

    def candidate_counts(self, ranked: Tensor) -> Tensor:
        """How many of each row's probabilities, in falling order, are candidates."""
        if self.candidate_floor is None:
            return (ranked.cumsum(1) < 1 - MISS_RATE).sum(1) + 1
        return (ranked >= self.candidate_floor).sum(1).clamp_min(1)


def calibrate(logits: Tensor, labels: Tensor) -> Calibration:
    """Fit the temperature, then both thresholds as split-conformal quantiles."""
    logits, photos = logits.double(), len(labels)
    # Smoothing by one photo keeps a small set without mistakes from giving full certainty.
    smoothing = 1 / (photos + 1)
    temperature = min(
        torch.logspace(-1.5, 1.5, 121).tolist(),
        key=lambda t: cross_entropy(logits / t, labels, label_smoothing=smoothing).item(),
    )
    probabilities = (logits / temperature).softmax(1)
    return Calibration(
        photos=photos,
        temperature=temperature,
        candidate_floor=_low_quantile(probabilities.gather(1, labels[:, None])[:, 0], MISS_RATE),
        unknown_below=_low_quantile(probabilities.amax(1), UNKNOWN_RATE) or 0.0,
    )


def _low_quantile(values: Tensor, rate: float) -> float | None:
    """A value that a new draw falls below with probability at most `rate`, if there is one."""
    rank = math.floor(rate * (len(values) + 1))
    return values.kthvalue(rank).values.item() if rank else None
