"""Photos and their class prototypes, laid out in a plane."""

from typing import NamedTuple

import torch
from torch import Tensor

from fieldmark.errors import FieldmarkError, require
from fieldmark.evaluation.arrays import Array, labelled_rows, sample_rows
from fieldmark.evaluation.ood import class_means

_MIN_PHOTOS = 4


class TSNEResult(NamedTuple):
    rows: Tensor  # (n,), the photos that are shown
    labels: Tensor  # (n,)
    points: Tensor  # (n, 2)
    classes: Tensor  # (K,)
    prototypes: Tensor  # (K, 2)


def tsne(
    features: Array, labels: Array, classes: int = 20, most: int = 2000, seed: int = 0
) -> TSNEResult:
    """Return a t-SNE layout: photos' `rows`, `labels` and `points`; `classes` and `prototypes`.

    Args:
        features: (N, D).
        labels: (N,), class numbers.
        classes: How many of the first classes to show.
        most: The largest number of photos to show.
        seed: For the choice of photos and for t-SNE.

    Example:
        >>> x, y = analysis.tsne(features, labels).points.T
    """
    require("research", "t-SNE", "sklearn")
    from sklearn.manifold import TSNE

    features, labels = labelled_rows(features, labels)
    rows = torch.isin(labels, labels.unique()[:classes]).nonzero()[:, 0]
    shown, indices = labels[rows].unique(return_inverse=True)
    means = class_means(features[rows], indices, len(shown))
    rows = rows[sample_rows(len(rows), most, seed)]
    points = torch.cat([features[rows], means])
    # Identical points have no principal components to start from, and crash scikit-learn.
    if len(rows) < _MIN_PHOTOS or features.shape[1] < 2 or torch.allclose(points, points[:1]):
        raise FieldmarkError(
            f"t-SNE needs at least {_MIN_PHOTOS} photos, whose features are not all the same."
        )
    solver = TSNE(perplexity=min(30, (len(points) - 1) / 3), init="pca", random_state=seed)
    plane = torch.from_numpy(solver.fit_transform(points.numpy()))
    return TSNEResult(rows, labels[rows], plane[: len(rows)], shown, plane[len(rows) :])
