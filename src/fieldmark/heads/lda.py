"""Linear discriminant analysis."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fieldmark.heads.base import FoldFeatures, HeadSolver
from fieldmark.parts.balance import log_prior

# The mean gap between a class mean's own logit and its nearest rival's. The covariance of a few
# photos would make the head far too confident; this gap needs a temperature near 1 on real photos.
_LOGIT_GAP = 7.0
_MAX_GAPS = 512  # classes whose gap is measured


@dataclass(frozen=True, kw_only=True)
class LDA(HeadSolver):
    """Linear discriminant analysis with a shrunk covariance, in closed form."""

    space: ClassVar = {"shrinkage": (0.03, 0.1, 0.3, 0.6, 0.85)}
    shrinkage: float = 0.3

    def fit(self, fold: FoldFeatures) -> tuple[Tensor, Tensor]:
        whitening, centre = fold.covariance.whitening(self.shrinkage), fold.covariance.means.mean(0)
        means = (fold.covariance.means - centre) @ whitening  # (C, D)
        bias = -means.square().sum(1) / 2
        measured = means[:: math.ceil(len(means) / _MAX_GAPS)]
        gaps = -torch.addmm(bias, measured, means.T).topk(2).values.diff()
        scale = _LOGIT_GAP / gaps.mean().clamp_min(1e-12)
        weight = scale * means @ whitening.T
        prior = 0 if fold.balanced else log_prior(fold.train.labels, fold.classes)
        return weight.float(), (scale * bias - weight @ centre).float() + prior
