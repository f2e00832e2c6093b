"""Where Concept-Tuning looks for rare features, and the crops it takes there."""

import math

import torch
from torch import Tensor
from torch.nn.functional import one_hot


def patch_side(size: int, image_side: int, multiple: int = 16) -> int:
    """Scale `size`, given for 224 px images, to a whole `multiple` from 32 px to `image_side`."""
    units = max(round(size * image_side / 224 / multiple), math.ceil(32 / multiple))
    return min(units * multiple, image_side)


def top_wrong_classes(scores: Tensor, labels: Tensor, count: int) -> Tensor:
    """(B, min(count, C - 1)): the wrong classes with the highest scores."""
    wrong = scores.detach().scatter(1, labels[:, None], -torch.inf)
    return wrong.topk(min(count, scores.shape[1] - 1)).indices


def gap_coefficients(scores: Tensor, labels: Tensor, count: int) -> Tensor:
    """(B, C) weights that sum the true logit's margins over the `count` highest wrong ones."""
    wrong = top_wrong_classes(scores, labels, count)
    own = one_hot(labels, scores.shape[1]) * wrong.shape[1]
    return own.scatter(1, wrong, -1).to(scores.dtype)


def neutral_channel_maps(features: Tensor, gaps: Tensor, count: int) -> Tensor:
    """(B, count, h, w): the channels of (B, d, h, w) whose weight `gaps` (B, d) are nearest 0.

    Constant channels have no peak, so they come last.
    """
    constant = features.amax((2, 3)) == features.amin((2, 3))
    order = gaps.abs().masked_fill(constant, torch.inf).argsort(dim=1, stable=True)
    ranks = torch.arange(count, device=gaps.device) % gaps.shape[1]
    return features.take_along_dim(order[:, ranks, None, None], 1)


def spread_channel_maps(features: Tensor, gaps: Tensor, count: int) -> Tensor:
    """(B, count, h, w): sums over bands of channels, evenly spaced from the largest gap down.

    Nine bands of 2,048 channels start at ranks 0, 250, ..., 2,000 and are 30 wide.
    """
    dim = gaps.shape[1]
    starts = torch.arange(count, device=gaps.device) * (2000 * dim) // (2048 * max(count - 1, 1))
    band = torch.arange(max(1, round(30 * dim / 2048)), device=gaps.device)
    ranks = (starts[:, None] + band).flatten()
    channels = gaps.argsort(dim=1, descending=True, stable=True)[:, ranks, None, None]
    return features.take_along_dim(channels, 1).float().unflatten(1, (count, -1)).sum(2)


def crop_at_peaks(images: Tensor, maps: Tensor, side: int) -> Tensor:
    """(B, n, 3, side, side): a square on the peak cell of each (B, n, h, w) map, slid inside."""
    if not 1 <= side <= min(images.shape[2:]):
        raise ValueError(f"A patch of {side} px does not fit images of {tuple(images.shape[2:])}.")
    height, width = maps.shape[2:]
    peaks = maps.flatten(2).argmax(2)
    top = _first_pixel(peaks // width, height, images.shape[2], side)
    left = _first_pixel(peaks % width, width, images.shape[3], side)
    windows = images.unfold(2, side, 1).unfold(3, side, 1)  # a view: (B, 3, top, left, side, side)
    return windows[torch.arange(len(images), device=images.device)[:, None], :, top, left]


def _first_pixel(cell: Tensor, cells: int, pixels: int, side: int) -> Tensor:
    centre = (2 * cell + 1) * pixels // (2 * cells)
    return (centre - side // 2).clamp(0, pixels - side)
