"""Linear centred kernel alignment (Kornblith et al., ICML 2019): how alike two layers are."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fieldmark.errors import FieldmarkError
from fieldmark.evaluation.arrays import Array, tensor


def cka(x: Array, y: Array) -> float:
    """Return the linear CKA of two layers, from 0 to 1. A constant layer gives 0.

    Args:
        x: Features (N, D).
        y: Features (N, E) of the same photos.

    Example:
        >>> analysis.cka(analysis.run_features(outputs), analysis.pretrained_features(outputs))
    """
    return cka_matrix([x], [y]).item()


def cka_matrix(layers_a: Sequence[Array], layers_b: Sequence[Array]) -> Tensor:
    """(A, B): every layer of one model against every layer of another."""
    a, b = ([tensor(layer) for layer in layers] for layers in (layers_a, layers_b))
    shapes = {tuple(layer.shape) for layer in (*a, *b)}
    if any(len(shape) != 2 or shape[0] != len(a[0]) or shape[0] < 2 for shape in shapes):
        raise FieldmarkError(
            f"CKA needs (N, D) features of the same two or more photos, not {sorted(shapes)}."
        )
    a, b = ([_centred(layer) for layer in layers] for layers in (a, b))
    if len(a[0]) <= max(width for _, width in shapes):  # the N x N products are the smaller
        return _unit_grams(a) @ _unit_grams(b).T
    cross = torch.stack([torch.stack([(y.T @ x).square().sum() for y in b]) for x in a])
    own_a, own_b = (torch.stack([(x.T @ x).norm() for x in layers]) for layers in (a, b))
    return (cross / own_a.outer(own_b)).nan_to_num(0)


def _centred(layer: Tensor) -> Tensor:
    shifted = layer.double() - layer[:1]  # exactly 0 in a constant column
    return shifted - shifted.mean(0)


def _unit_grams(layers: list[Tensor]) -> Tensor:
    grams = torch.stack([(x @ x.T).flatten() for x in layers])
    return normalize(grams, dim=1, eps=torch.finfo(grams.dtype).tiny)
