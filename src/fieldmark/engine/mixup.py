"""Mixup, in a form that suits every method.

Zhang et al., "mixup: Beyond Empirical Risk Minimization", ICLR 2018, draw a share s from
Beta(alpha, alpha), and weight the losses for the two labels by s and 1 - s. The two photos are
exchangeable, so for any loss of one photo that has the same mean as drawing s from
Beta(alpha + 1, alpha) and taking the first label alone. With that draw, a term that reads
`Batch.labels` needs no change, and cross-entropy on the soft labels is still the paper's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fieldmark.algorithms.base import Batch


@dataclass(frozen=True, kw_only=True)
class Mixup:
    """Blends each photo of a batch with the one before it."""

    alpha: float
    classes: int
    seed: int

    def shares(self, count: int, key: Sequence[int]) -> Tensor:
        """(count,): each photo's own share of its blend. Another `key` gives another draw."""
        rng = np.random.default_rng([self.seed, *key, 0, 2])  # the crops' seeds end in 1
        return torch.from_numpy(rng.beta(self.alpha + 1, self.alpha, count)).float()

    def __call__(self, batch: Batch, shares: Tensor) -> Batch:
        def mix(rows: Tensor) -> Tensor:
            return rows.lerp(rows.roll(1, 0), 1 - shares.view(-1, *[1] * (rows.ndim - 1)))

        soft_labels = mix(one_hot(batch.labels, self.classes).float())
        return replace(batch, views=tuple(map(mix, batch.views)), soft_labels=soft_labels)
