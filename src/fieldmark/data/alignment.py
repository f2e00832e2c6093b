"""Aligns two pictures of which either may be a light crop of the other.

`margins` are the shares of the top, bottom, left and right that only one of the two shows: the
first where they are positive, and the second where they are negative.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

MAX_MARGIN = 0.15

_BLUR = 0.6  # a Gaussian's sigma, in output pixels: with less, aliasing would show as a difference


def overlap(one: Floats, other: Floats, margins: Floats, side: int) -> tuple[Floats, Floats]:
    """Resample the part that both pictures show, without its outermost pixels.

    The pictures are (n, height, width), the margins (n, 4) or (1, 4), and the results
    (n, side - 2, side - 2).
    """
    return _crop(one, np.maximum(margins, 0), side), _crop(other, np.maximum(-margins, 0), side)


def refine(one: Floats, other: Floats, margins: Floats) -> Floats:
    """Better margins, given the `overlap` at these: one Gauss-Newton step (Lucas-Kanade)."""
    side = one.shape[-1] + 2
    down, across = np.gradient((one + other) * (side / 2), axis=(1, 2))
    x = _centres(side)
    y = x[:, None]
    jacobian = np.stack([down * (1 - y), down * -y, across * (1 - x), across * -x], 1)
    jacobian = jacobian.reshape(len(one), 4, -1)
    # The damping keeps a plain picture, which fits anywhere, in its place.
    hessian = jacobian @ jacobian.swapaxes(1, 2) + side**2 * np.eye(4, dtype=np.float32)
    step = np.linalg.solve(hessian, jacobian @ (other - one).reshape(len(one), -1, 1))
    return np.clip(margins + step[..., 0], -MAX_MARGIN, MAX_MARGIN).astype(np.float32)


def _crop(pictures: Floats, margins: Floats, side: int) -> Floats:
    rows = _weights(margins[:, :1], margins[:, 1:2], pictures.shape[-2], side)
    columns = _weights(margins[:, 2:3], margins[:, 3:], pictures.shape[-1], side)
    return rows @ pictures @ columns.swapaxes(1, 2)


def _weights(before: Floats, after: Floats, length: int, side: int) -> Floats:
    """(n, side - 2, length): each output pixel as a mean of the input's, along one axis."""
    inputs = ((np.arange(length, dtype=np.float32) + 0.5) / length - before) / (1 - before - after)
    squares = np.square((inputs[:, None] - _centres(side)[:, None]) * (side / _BLUR))
    weights = np.exp(-0.5 * np.minimum(squares, 40))  # smaller ones would be slow denormals
    return weights / weights.sum(2, keepdims=True)


def _centres(side: int) -> Floats:
    return (np.arange(1, side - 1, dtype=np.float32) + 0.5) / side
