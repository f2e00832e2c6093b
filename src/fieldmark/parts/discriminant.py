"""Linear discriminant analysis with a shrunk covariance: a head in closed form."""

import torch
from torch import Tensor

# Between a class mean's own logit and its nearest rival's. The covariance of a few photos would
# make the head far too sure; this gap needs a temperature near 1 on real photos.
_GAP = 7.0


class Discriminant:
    """Fitted to features (N, D), in which every class must occur. One fit serves any shrinkage.

    A shrinkage, above 0, is the share of the identity in the within-class covariance.
    """

    def __init__(self, features: Tensor, labels: Tensor, classes: int) -> None:
        features = features.double()
        sums = features.new_zeros(classes, features.shape[1]).index_add_(0, labels, features)
        self.means = sums / labels.bincount(minlength=classes)[:, None]
        residuals = features - self.means[labels]
        variances, self.axes = torch.linalg.eigh(residuals.T @ residuals)
        # With one photo a class nothing varies, and any shrinkage leaves the nearest mean.
        self.variances = variances.clamp_min(0) / variances.mean().clamp_min(1e-30)

    def whitening(self, shrinkage: float) -> Tensor:
        """(D, D). After `features @ whitening`, a class varies alike in every direction."""
        return self.axes * ((1 - shrinkage) * self.variances + shrinkage).rsqrt()

    def head(self, shrinkage: float) -> tuple[Tensor, Tensor]:
        """W and b for equally likely classes."""
        whitening, centre = self.whitening(shrinkage), self.means.mean(0)
        means = (self.means - centre) @ whitening  # (C, D)
        bias = -means.square().sum(1) / 2
        gaps = [
            -torch.addmm(bias, rows, means.T).topk(2).values.diff() for rows in means.split(512)
        ]
        scale = _GAP / torch.cat(gaps).mean().clamp_min(1e-12)
        weight = scale * means @ whitening.T
        return weight.float(), (scale * bias - weight @ centre).float()
