"""Out-of-distribution detection, from the class prototypes."""

from torch import Tensor
from torch.nn.functional import normalize

# The cosine detects unrelated photos; the confidence helps a little with similar, unseen classes.
# Stored thresholds rest on this formula, so a change needs a new format of the model file.
_CONFIDENCE_POWER = 0.2


def class_means(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    """(N, D) -> the prototypes (C, D). A class without photos gets zeros."""
    sums = features.new_zeros(classes, features.shape[1]).float()
    sums.index_add_(0, labels, features.float())
    return sums / labels.bincount(minlength=classes).clamp_min(1)[:, None]


def ood_score(features: Tensor, logits: Tensor, prototypes: Tensor) -> Tensor:
    """(N,), low for a photo of none of the classes. No photo may be part of the prototypes."""
    cosines = normalize(features.float()) @ normalize(prototypes).T
    return cosines.amax(1) * logits.float().softmax(1).amax(1) ** _CONFIDENCE_POWER
