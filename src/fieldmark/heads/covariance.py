"""The covariance that classes share, and the whitening that follows from it."""

import torch
from torch import Tensor


class WithinClassCovariance:
    """Of features (N, D), in which every class must occur. One fit serves any shrinkage."""

    def __init__(self, features: Tensor, labels: Tensor, classes: int) -> None:
        features = features.double()
        sums = features.new_zeros(classes, features.shape[1]).index_add_(0, labels, features)
        self.means = sums / labels.bincount(minlength=classes)[:, None]
        residuals = features - self.means[labels]
        variances, self.axes = torch.linalg.eigh(residuals.T @ residuals)
        # With one photo a class nothing varies, and any shrinkage leaves the nearest mean.
        self.variances = variances.clamp_min(0) / variances.mean().clamp_min(1e-30)

    def whitening(self, shrinkage: float) -> Tensor:
        """(D, D). After `features @ whitening`, a class varies alike in every direction.

        `shrinkage`, above 0, is the share of the identity in the covariance.
        """
        return self.axes * ((1 - shrinkage) * self.variances + shrinkage).rsqrt()
