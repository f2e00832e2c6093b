"""Multinomial logistic regression, by L-BFGS."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, hardshrink

from fieldmark.heads.base import FoldFeatures, HeadSolver
from fieldmark.parts.balance import log_prior
from fieldmark.parts.precision import full_precision


@full_precision
def fit_logistic(
    features: Tensor,
    labels: Tensor,
    classes: int,
    l2: float,
    *,
    bias: bool = True,
    iterations: int = 200,
    shift: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Minimise the summed cross-entropy plus (l2 / 2) * |W|^2 * mean |z|^2; return W and b.

    Scaling the penalty by the features' mean square length makes one `l2` suit any backbone.
    `shift` (C,) is added to the logits while fitting, and is no part of b.
    """
    scale = features.detach().square().sum(1).mean().sqrt().clamp_min(1e-12)
    unit = features.detach() / scale  # (N, D)
    centre = unit.mean(0) * bias  # the bias absorbs it, and the problem is better conditioned
    unit = unit - centre
    weight = unit.new_zeros(classes, unit.shape[1], requires_grad=True)
    offset = unit.new_zeros(classes, requires_grad=bias)
    optimiser = torch.optim.LBFGS(
        [weight, offset] if bias else [weight],
        max_iter=iterations,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    def objective() -> Tensor:
        optimiser.zero_grad()
        logits = torch.addmm(offset if shift is None else offset + shift, unit, weight.T)
        # With many classes most gradients are denormal, which slows a CPU's products eightfold.
        logits.register_hook(lambda gradient: hardshrink(gradient, 1e-20))
        loss = cross_entropy(logits, labels, reduction="sum")
        loss = loss + l2 / 2 * weight.square().sum()
        loss.backward()
        return loss.detach()

    optimiser.step(objective)
    return (weight / scale).detach(), (offset - weight @ centre).detach()


@dataclass(frozen=True, kw_only=True)
class WhitenedLogistic(HeadSolver):
    """Logistic regression on features that are whitened by the within-class covariance."""

    space: ClassVar = {"shrinkage": (0.1, 0.3, 0.6, 0.9)}
    shrinkage: float = 0.3

    def fit(self, fold: FoldFeatures) -> tuple[Tensor, Tensor]:
        features, labels = fold.train
        whitening = fold.covariance.whitening(self.shrinkage).float()
        centre = features.mean(0)  # or the penalty would scale with the mean, and not the spread
        whitened = (features - centre).to(fold.device) @ whitening.to(fold.device)
        shift = log_prior(labels, fold.classes).to(fold.device) if fold.balanced else None
        weight, bias = fit_logistic(
            whitened, labels.to(fold.device), fold.classes, 0.05, iterations=40, shift=shift
        )
        weight = weight.cpu() @ whitening.T
        return weight, bias.cpu() - weight @ centre
