"""Scores of predicted probabilities."""

import torch
from torch import Tensor

ECE_BINS = 15
ALPHA = 0.05  # the significance level of intervals and tests
METRICS = {"top1": "top-1", "balanced": "balanced accuracy"}  # that a study can rank by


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
        "ece": calibration_error(probabilities, labels),
    }


def calibration_error(probabilities: Tensor, labels: Tensor, bins: int = ECE_BINS) -> float:
    """The mean gap between confidence and accuracy, over equal bins (low, high]."""
    confidence, predicted = probabilities.max(1)
    gaps = (predicted == labels).double() - confidence.double()
    inner_edges = torch.linspace(0, 1, bins + 1, dtype=torch.float64)[1:-1]
    bin_of = torch.bucketize(confidence.double(), inner_edges)
    return (bin_of.bincount(gaps).abs().sum() / len(labels)).item()
