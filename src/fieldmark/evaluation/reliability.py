"""The reliability diagram's numbers: accuracy against confidence."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fieldmark.evaluation.arrays import Array, labelled_rows
from fieldmark.evaluation.metrics import ECE_BINS, calibration_error


@dataclass(frozen=True, kw_only=True, eq=False)
class Reliability:
    edges: Tensor  # (bins + 1,); a bin is (low, high]
    count: Tensor  # (bins,)
    confidence: Tensor  # (bins,), NaN where a bin is empty
    accuracy: Tensor  # likewise
    ece: float


def reliability(probabilities: Array, labels: Array, bins: int = ECE_BINS) -> Reliability:
    """Photos in equal bins of their top probability."""
    probabilities, labels = labelled_rows(probabilities, labels)
    confidence, predicted = probabilities.max(1)
    edges = torch.linspace(0, 1, bins + 1, dtype=torch.float64)
    bin_of = torch.bucketize(confidence.double(), edges[1:-1])
    count = bin_of.bincount(minlength=bins)
    return Reliability(
        edges=edges,
        count=count,
        confidence=bin_of.bincount(confidence.double(), minlength=bins) / count,
        accuracy=bin_of.bincount((predicted == labels).double(), minlength=bins) / count,
        ece=calibration_error(probabilities, labels, bins),
    )
