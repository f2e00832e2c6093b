"""ProtoReg's loss and its bank of class means."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fieldmark.parts.precision import full_precision
from fieldmark.parts.ranks import all_reduce_sum


class ProtoRegTerms(NamedTuple):
    """The two scalar terms of `protoreg_loss`."""

    aggregation: Tensor
    separation: Tensor


@full_precision
def protoreg_loss(features: Tensor, prototypes: Tensor, labels: Tensor) -> ProtoRegTerms:
    """Pull each feature to its class's prototype, and push it from the other prototypes.

    Args:
        features: Shape (B, D), of any length.
        prototypes: Shape (C, D), a row for each class.
        labels: Class indices, shape (B,).

    Returns:
        `aggregation` and `separation`: unweighted batch means over cosines, with no temperature.

    Example:
        >>> protoreg_loss(torch.eye(2), torch.eye(2), torch.tensor([0, 1]))
        ProtoRegTerms(aggregation=tensor(-1.), separation=tensor(0.))
    """
    cosines = normalize(features, dim=1) @ normalize(prototypes, dim=1).T  # (B, C)
    own = labels[:, None]
    return ProtoRegTerms(
        aggregation=-cosines.gather(1, own).mean(),
        separation=cosines.scatter(1, own, -torch.inf).logsumexp(1).mean(),
    )


class PrototypeBank(nn.Module):
    """Class means of the features seen between two refreshes, in the (C, D) buffer `prototypes`.

    Args:
        classes: The number of classes, C.
        dim: The width of a feature, D.

    Example:
        >>> bank = PrototypeBank(classes=2, dim=1)
        >>> bank.add(torch.tensor([[1.0], [3.0]]), torch.tensor([0, 0]))
        >>> bank.refresh()
        >>> bank.prototypes.tolist()
        [[2.0], [0.0]]
    """

    prototypes: Tensor
    sums: Tensor
    counts: Tensor

    def __init__(self, classes: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("prototypes", torch.zeros(classes, dim))
        self.register_buffer("sums", torch.zeros(classes, dim))
        self.register_buffer("counts", torch.zeros(classes))

    def add(self, features: Tensor, labels: Tensor) -> None:
        """Count (B, D) `features` with their (B,) `labels` towards the next refresh."""
        self.sums.index_add_(0, labels, features.detach().to(self.sums.dtype))
        self.counts.index_add_(0, labels, self.counts.new_ones(len(labels)))

    def refresh(self) -> None:
        """Move the prototypes to the means over all ranks. An unseen class keeps its own."""
        sums, counts = all_reduce_sum(self.sums), all_reduce_sum(self.counts)[:, None]
        self.prototypes.copy_(torch.where(counts > 0, sums / counts.clamp_min(1), self.prototypes))
        self.sums.zero_()
        self.counts.zero_()
