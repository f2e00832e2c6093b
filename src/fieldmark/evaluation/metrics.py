"""Scores of predicted probabilities."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fieldmark.evaluation.arrays import Array, labelled_rows

ECE_BINS = 15
ALPHA = 0.05  # the significance level of intervals and tests
METRICS = {"top1": "top-1", "balanced": "balanced accuracy"}  # that a study can rank by


@dataclass(frozen=True, kw_only=True, eq=False)
class Reliability:
    """The numbers of a reliability diagram."""

    edges: Tensor  # (bins + 1,); a bin is (low, high]
    count: Tensor  # (bins,)
    confidence: Tensor  # (bins,), NaN where a bin is empty
    accuracy: Tensor  # likewise
    ece: float  # expected calibration error: the mean gap between the last two


def score(probabilities: Tensor, labels: Tensor) -> dict[str, float]:
    """top1, top5, balanced and ece of (N, C). A label of C or more is a class the model lacks."""
    right = (probabilities.argmax(1) == labels).double()
    top = probabilities.topk(min(5, probabilities.shape[1])).indices
    counts = labels.bincount()
    recalls = labels.bincount(right)[counts > 0] / counts[counts > 0]
    return {
        "top1": right.mean().item(),
        "top5": (top == labels[:, None]).any(1).double().mean().item(),
        "balanced": recalls.mean().item(),
        "ece": reliability(probabilities, labels).ece,
    }


def count_unscored(labels: Tensor, classes: int) -> int:
    """How many of a model's classes have no photo among these."""
    return classes - len(labels[labels < classes].unique())


def class_coverage(labels: Tensor, classes: int) -> dict[str, int]:
    """`unscored_classes`, if some of a model's classes have no photo among these."""
    unscored = count_unscored(labels, classes)
    return {"unscored_classes": unscored} if unscored else {}


def reliability(probabilities: Array, labels: Array, bins: int = ECE_BINS) -> Reliability:
    """Return accuracy against confidence by bin: `edges`, `count`, `confidence`, `accuracy`, `ece`.

    Args:
        probabilities: (N, C).
        labels: (N,), class numbers.
        bins: How many equal bins the top probability is divided into.

    Example:
        >>> analysis.reliability(outputs.logits.softmax(1), outputs.labels).ece
    """
    probabilities, labels = labelled_rows(probabilities, labels)
    confidence, predicted = probabilities.max(1)
    edges = torch.linspace(0, 1, bins + 1, dtype=torch.float64)
    bin_of = torch.bucketize(confidence.double(), edges[1:-1])
    right = (predicted == labels).double()
    count = bin_of.bincount(minlength=bins)
    return Reliability(
        edges=edges,
        count=count,
        confidence=bin_of.bincount(confidence.double(), minlength=bins) / count,
        accuracy=bin_of.bincount(right, minlength=bins) / count,
        ece=(bin_of.bincount(right - confidence).abs().sum() / len(labels)).item(),
    )
