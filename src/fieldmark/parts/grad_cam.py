"""Where in a photo the evidence for a class lies (Selvaraju et al., "Grad-CAM", ICCV 2017)."""

from collections.abc import Callable

import torch
from torch import Tensor

from fieldmark.parts.precision import full_precision


@full_precision
def relevance(feature_map: Tensor, gradient: Tensor) -> Tensor:
    """Two (B, d, h, w) -> (B, h, w) in [0, 1]. Each map peaks at 1, unless it is all 0."""
    evidence = (gradient.mean((2, 3), keepdim=True) * feature_map).sum(1).relu()
    peak = evidence.amax((1, 2), keepdim=True)
    return evidence / peak.clamp_min(torch.finfo(peak.dtype).tiny)


def grad_cam(
    logits: Tensor,
    classes: Tensor,
    activation: Tensor,
    to_map: Callable[[Tensor], Tensor] = lambda activation: activation,
) -> Tensor:
    """The relevance of each cell of `activation` to one class a photo: (B, h, w), no gradient.

    `logits` (B, C) must have been computed from `activation`, which `to_map` turns into
    (B, d, h, w). Their graph stays usable, and no parameter's `grad` is touched.
    """
    chosen = logits.gather(1, classes[:, None]).sum()
    (gradient,) = torch.autograd.grad(chosen, activation, retain_graph=True)
    return relevance(to_map(activation.detach()), to_map(gradient))
