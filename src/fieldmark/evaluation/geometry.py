"""Where the class means lie, and how tightly photos gather round them."""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from fieldmark.evaluation.arrays import Array, labelled_rows
from fieldmark.evaluation.ood import class_means

TITLES = {
    "train_val_distance": "Distance from training to validation prototypes",
    "prototype_norm": "Prototype norm",
    "principal_alignment": "|cos| of prototype and first principal component",
    "spread_ratio": "Spread within classes over distance between them",
}
_CLASSES_AT_ONCE = 1024


def prototype_geometry(
    train_features: Array, train_labels: Array, val_features: Array, val_labels: Array
) -> dict[str, float]:
    """Return four measures of the prototypes (class means), each averaged over the classes.

    Args:
        train_features: (N, D).
        train_labels: (N,), class numbers.
        val_features: (M, D), where M may be 0.
        val_labels: (M,).

    Returns:
        train_val_distance, prototype_norm, principal_alignment and spread_ratio, where defined.

    Example:
        >>> analysis.prototype_geometry(x, y, val_x, val_y)["spread_ratio"]
    """
    features, labels = labelled_rows(train_features, train_labels)
    classes, indices, counts = labels.unique(return_inverse=True, return_counts=True)
    means = class_means(features, indices, len(classes))
    groups = labels.argsort(stable=True).split(counts.tolist())
    spreads, alignments = [], []
    for mean, rows in zip(means, groups, strict=True):
        own = features[rows].double()
        centred = own - own.mean(0)
        spreads.append(centred.norm(dim=1).mean().item())
        if centred.isfinite().all() and (own != own[0]).any():
            alignments.append(cosine_similarity(mean, _first_component(centred), 0).abs().item())

    measures = {
        "prototype_norm": means.norm(dim=1),
        "principal_alignment": torch.tensor(alignments),
        "spread_ratio": torch.tensor(spreads) / _mean_distances(means.double()),
    }
    if len(val_labels):
        val_features, val_labels = labelled_rows(val_features, val_labels)
        val_classes, indices = val_labels.unique(return_inverse=True)
        val_means = class_means(val_features, indices, len(val_classes))
        shifts = (
            means[torch.isin(classes, val_classes)] - val_means[torch.isin(val_classes, classes)]
        )
        measures["train_val_distance"] = shifts.norm(dim=1)
    averages = {name: measures[name].mean() for name in TITLES if name in measures}
    return {name: value.item() for name, value in averages.items() if value.isfinite()}


def _first_component(centred: Tensor) -> Tensor:
    """Of (n, D), up to sign and length, from the smaller of its two Gram matrices."""
    if len(centred) < centred.shape[1]:
        return torch.linalg.eigh(centred @ centred.T).eigenvectors[:, -1] @ centred
    return torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -1]


def _mean_distances(means: Tensor) -> Tensor:
    """(K,): from each class mean to the others."""
    sums = [torch.cdist(block, means).sum(1) for block in means.split(_CLASSES_AT_ONCE)]
    return torch.cat(sums) / (len(means) - 1)
