"""The rotation that best carries one cloud of points onto another."""

import torch
from torch import Tensor

from fieldmark.parts.precision import full_precision

# The pull towards the identity, relative to the data's: small, yet well above float32 rounding.
TIE_BREAK = 1e-5


@full_precision
def best_rotation(source: Tensor, target: Tensor) -> Tensor:
    """Two (N, D) -> R (D, D), determinant +1, that minimises |source @ R.T - target| once centred.

    With N <= D many rotations fit equally well, and a plain SVD returns one that scrambles every
    direction the points do not span. This returns the one nearest the identity.
    """
    source, target = source - source.mean(0), target - target.mean(0)
    count, width = source.shape
    if 2 * count >= width:
        return _solve(source, target)
    # Nothing turns outside the points' joint span, so the SVD need be no larger than that.
    basis = torch.linalg.qr(torch.cat([source, target]).T).Q  # (D, 2N)
    turn = _solve(source @ basis, target @ basis)
    turn.diagonal().sub_(1)
    rotation = basis @ turn @ basis.T
    rotation.diagonal().add_(1)
    return rotation


def _solve(source: Tensor, target: Tensor) -> Tensor:
    covariance = target.T @ source
    covariance.diagonal().add_(TIE_BREAK * covariance.norm().clamp_min(1e-12))
    left, _, right = torch.linalg.svd(covariance)
    left[:, -1] *= torch.linalg.slogdet(left @ right).sign  # undo a reflection at the least cost
    return left @ right
