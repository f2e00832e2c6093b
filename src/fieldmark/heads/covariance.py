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
        width = features.shape[1]
        if 2 * len(features) < width:  # few photos span few axes, and those are quick to find
            self.axes, spreads, _ = torch.linalg.svd(residuals.T, full_matrices=False)
            variances = spreads.square()
        else:
            variances, self.axes = torch.linalg.eigh(residuals.T @ residuals)
        # With one photo a class nothing varies, and any shrinkage leaves the nearest mean.
        self.variances = variances.clamp_min(0) / (variances.sum() / width).clamp_min(1e-30)

    def whitening(self, shrinkage: float) -> Tensor:
        """(D, D). After `features @ whitening`, a class varies alike in every direction.

        `shrinkage`, above 0, is the share of the identity in the covariance.
        """
        scales = ((1 - shrinkage) * self.variances + shrinkage).rsqrt()
        if len(scales) == len(self.axes):
            return self.axes * scales
        rest = shrinkage**-0.5  # along the axes in which no photo varies
        whitening = self.axes * (scales - rest) @ self.axes.T
        whitening.diagonal().add_(rest)
        return whitening
