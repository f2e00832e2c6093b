"""How much a photo looks like one of the classes, from the class prototypes."""

from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

# Distance finds photos of other things; a little of the head's doubt helps with look-alikes.
_CONFIDENCE_POWER = 0.2


def class_means(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    """(N, D) -> the prototypes (C, D). A class without photos gets zeros."""
    sums = features.new_zeros(classes, features.shape[1]).float()
    sums.index_add_(0, labels, features.float())
    return sums / labels.bincount(minlength=classes).clamp_min(1)[:, None]


def familiarity(features: Tensor, logits: Tensor, prototypes: Tensor) -> Tensor:
    """(N,), low for a photo of none of the classes. No photo may be part of the prototypes."""
    return _score(_cosines(features, prototypes), logits)


def left_out_familiarity(features: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    """As `familiarity`, of each photo against the class means of all the others."""
    features, classes = features.float(), logits.shape[1]
    means = class_means(features, labels, classes)
    others = means[labels] * labels.bincount()[labels, None] - features  # (N, D), a sum
    own = cosine_similarity(features, others)[:, None]
    return _score(_cosines(features, means).scatter(1, labels[:, None], own), logits)


def _cosines(features: Tensor, prototypes: Tensor) -> Tensor:
    return normalize(features.float()) @ normalize(prototypes).T


def _score(cosines: Tensor, logits: Tensor) -> Tensor:
    return cosines.amax(1) * logits.float().softmax(1).amax(1) ** _CONFIDENCE_POWER
