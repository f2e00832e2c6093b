"""Let every class count alike, however many photos it has."""

import torch
from torch import Tensor


def class_weights(labels: Tensor) -> Tensor:
    """(N,) weights that sum to 1, with an equal share for each class that is present."""
    counts = labels.bincount()
    return 1 / (counts[labels] * counts.count_nonzero()).double()


def log_prior(labels: Tensor, classes: int) -> Tensor:
    """(C,) log shares of the classes. Added to the logits in a loss, they need not be learnt.

    Menon et al., "Long-tail learning via logit adjustment", ICLR 2021.
    """
    return torch.log(labels.bincount(minlength=classes).clamp_min(1) / len(labels))
