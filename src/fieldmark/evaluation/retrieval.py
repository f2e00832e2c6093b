"""How well features find photos of the same class."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fieldmark.errors import FieldmarkError
from fieldmark.evaluation.arrays import Array, labelled_rows, sample_rows, tensor

_COSINES_AT_ONCE = 2**24


def neighbours(features: Array, queries: Array | Sequence[int], k: int) -> tuple[Tensor, Tensor]:
    """Return the cosines and row numbers, (Q, min(k, N - 1)) each, of each query's nearest rows.

    Args:
        features: (N, D).
        queries: Q row numbers. A row is not its own neighbour.
        k: How many neighbours to find.

    Example:
        >>> cosines, rows = analysis.neighbours(features, [0], k=5)
    """
    gallery = normalize(tensor(features).float(), dim=1)
    cosines, rows = [], []
    for block in torch.as_tensor(queries).long().split(max(1, _COSINES_AT_ONCE // len(gallery))):
        similarity = (gallery[block] @ gallery.T).scatter_(1, block[:, None], -torch.inf)
        nearest = similarity.topk(min(k, len(gallery) - 1))
        cosines.append(nearest.values)
        rows.append(nearest.indices)
    return torch.cat(cosines), torch.cat(rows)


def retrieval(
    features: Array, labels: Array, ks: Sequence[int] = (1, 3, 5), most_queries: int | None = None
) -> dict[str, float]:
    """Return map@K, precision@K and hit_rate@K, when each photo queries the others by cosine.

    Args:
        features: (N, D).
        labels: (N,), class numbers.
        ks: The values of K.
        most_queries: Use a seeded sample of this many queries. The gallery stays whole.

    Example:
        >>> analysis.retrieval(features, labels)["map@5"]
    """
    features, labels = labelled_rows(features, labels)
    if len(labels) < 2 or min(ks, default=0) < 1:
        raise FieldmarkError("Retrieval needs two photos or more, and each K at least 1.")
    queries = sample_rows(len(labels), most_queries)
    _, found = neighbours(features, queries, max(ks))
    relevant = (labels[found] == labels[queries, None]).double()  # (Q, K)
    precision = relevant.cumsum(1) / torch.arange(1, relevant.shape[1] + 1)
    scores = {}
    for k in ks:
        count = relevant[:, :k].sum(1)
        average_precision = (relevant * precision)[:, :k].sum(1) / count.clamp_min(1)
        scores[f"map@{k}"] = average_precision.mean().item()
        scores[f"precision@{k}"] = count.mean().item() / k
        scores[f"hit_rate@{k}"] = (count > 0).double().mean().item()
    return scores
