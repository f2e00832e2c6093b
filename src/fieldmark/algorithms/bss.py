"""Batch Spectral Shrinkage."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fieldmark.algorithms.base import Batch, Method
from fieldmark.options import option
from fieldmark.parts.precision import full_precision


@dataclass(frozen=True, kw_only=True)
class BSSOptions:
    weight: float = option(1e-3, "Strength of the shrinkage (eta).", at_least=0)
    k: int = option(1, "How many of the smallest singular values to shrink.", at_least=1)


@full_precision
def weakest_energy(features: Tensor, k: int) -> Tensor:
    """The k smallest squared singular values of (B, D), summed; 0 if that would be all of them."""
    if min(features.shape) <= k:
        return features.new_zeros(())
    # The SVD raises on NaN. A diverged run should show in the cross-entropy, as for any method.
    return torch.linalg.svdvals(features.nan_to_num(0, 0, 0))[-k:].square().sum()


class BSS(Method):
    """BSS: shrink the weakest directions of each batch's features, which transfer worst.

    Chen et al., "Catastrophic Forgetting Meets Negative Transfer: Batch Spectral Shrinkage for
    Safe Transfer Learning", NeurIPS 2019.
    """

    Options = BSSOptions
    space: ClassVar = {"weight": (1e-4, 1e-3, 1e-2)}
    needs_pixels = False

    options: BSSOptions

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        features = self.net.features(batch.images)
        return {
            "ce": self.ce(self.net.head(features), batch.labels),
            "shrinkage": self.options.weight * weakest_energy(features, self.options.k),
        }
