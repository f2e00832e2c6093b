"""Corrections for class imbalance."""

import torch
from torch import Tensor


def class_weights(labels: Tensor) -> Tensor:
    """(N,) weights that sum to 1, with an equal share for each class that is present."""
    counts = labels.bincount()
    return 1 / (counts[labels] * counts.count_nonzero()).double()


def log_prior(labels: Tensor, classes: int) -> Tensor:
    """(C,) log class frequencies, to add to the logits in a loss so that the prior is not learnt.

    Menon et al., "Long-tail learning via logit adjustment", ICLR 2021.
    """
    return torch.log(labels.bincount(minlength=classes).clamp_min(1) / len(labels))
