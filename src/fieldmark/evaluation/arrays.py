"""The measures' inputs: tensors or NumPy arrays, checked once."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from fieldmark.errors import FieldmarkError

Array = Tensor | NDArray[Any]


def tensor(values: Array) -> Tensor:
    return torch.as_tensor(values).detach().cpu()


def labelled_rows(rows: Array, labels: Array) -> tuple[Tensor, Tensor]:
    """(N, D) floats of 32 bits or more, and (N,) class numbers."""
    rows, labels = tensor(rows), tensor(labels)
    if rows.ndim != 2 or labels.shape != rows.shape[:1]:
        raise FieldmarkError(
            f"Give one row and one label a photo, (N, D) and (N,), not {tuple(rows.shape)} and "
            f"{tuple(labels.shape)}."
        )
    if len(labels) and (labels.is_floating_point() or labels.min() < 0):
        raise FieldmarkError("Give the labels as class numbers, counted from 0.")
    return rows.to(torch.promote_types(rows.dtype, torch.float32)), labels.long()


def sample_rows(count: int, most: int | None, seed: int = 0) -> Tensor:
    """All of `count` row numbers, or a seeded choice of `most` of them, in rising order."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    return order[:most].sort().values
