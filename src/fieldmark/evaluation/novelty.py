"""How much a photo looks like the class that it was given, from the class prototypes."""

from torch import Tensor
from torch.nn.functional import cosine_similarity


def class_means(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    """(N, D) -> the prototypes (C, D). A class without photos gets zeros."""
    sums = features.new_zeros(classes, features.shape[1]).float()
    sums.index_add_(0, labels, features.float())
    return sums / labels.bincount(minlength=classes).clamp_min(1)[:, None]


def familiarity(features: Tensor, logits: Tensor, prototypes: Tensor) -> Tensor:
    """(N,), low for a photo of none of the classes. No photo may be part of the prototypes."""
    return _score(features, logits, prototypes[logits.argmax(1)])


def left_out_familiarity(features: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    """As `familiarity`, of each photo against the class means of all the others."""
    classes, given = logits.shape[1], logits.argmax(1)
    sums = class_means(features, labels, classes) * labels.bincount(minlength=classes)[:, None]
    return _score(features, logits, sums[given] - features * (given == labels)[:, None])


def _score(features: Tensor, logits: Tensor, prototypes: Tensor) -> Tensor:
    return cosine_similarity(features.float(), prototypes)
