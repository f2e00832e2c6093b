"""Crop, resize and mirror a batch of photos on the device, with the filters that Pillow uses."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fieldmark.data.views import Crop, Pixels


class PaddedBatch(NamedTuple):
    pixels: Tensor  # uint8 (B, H, W, 3): each photo in the top left corner
    spans: Tensor  # (B, [rows, columns], [start, end, the photo's length]); mirrored: start > end


def _cubic(x: Tensor) -> Tensor:
    near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    return torch.where(x < 1, near, far * (x < 2))


FILTERS: dict[str, Callable[[Tensor], Tensor]] = {
    "bilinear": lambda x: (1 - x).clamp_min(0),
    "bicubic": _cubic,
    "lanczos": lambda x: x.sinc() * (x / 3).sinc() * (x < 3),
}


def pad_and_collate(photos: Sequence[Pixels], crops: Sequence[Crop], pinned: bool) -> PaddedBatch:
    height, width = (max(photo.shape[axis] for photo in photos) for axis in (0, 1))
    # The margins get no weight, so they need no clearing.
    pixels = torch.empty(len(photos), height, width, 3, dtype=torch.uint8, pin_memory=pinned)
    spans = []
    for place, photo, crop in zip(pixels.numpy(), photos, crops, strict=True):
        rows, columns, _ = photo.shape
        place[:rows, :columns] = photo
        left, top, right, bottom = crop.box
        across = (right, left) if crop.mirrored else (left, right)
        spans.append(((top, bottom, rows), (*across, columns)))
    return PaddedBatch(pixels, torch.tensor(spans, dtype=torch.float32, pin_memory=pinned))


def resized_crop(batch: PaddedBatch, size: int, interpolation: str) -> Tensor:
    """uint8 (B, size, size, 3). Resampling is linear, so each axis is one matrix product."""
    pixels = batch.pixels
    count, height, width, _ = pixels.shape
    down, across = (
        _weights(batch.spans[:, axis], length, size, FILTERS[interpolation])
        for axis, length in enumerate((height, width))
    )
    with torch.autocast(pixels.device.type, enabled=False):
        rows = (down @ pixels.flatten(2).float()).view(count, size, width, 3).clamp_(0, 255)
        views = torch.einsum("bxw,bywc->byxc", across, rows)
    return views.round_().clamp_(0, 255).to(torch.uint8, memory_format=torch.contiguous_format)


def _weights(spans: Tensor, length: int, size: int, filter: Callable[[Tensor], Tensor]) -> Tensor:
    """(B, size, length): the share of each source pixel in each output pixel."""
    start, end, extent = spans[..., None, None].unbind(1)
    step = (end - start) / size
    centres = start + step * (torch.arange(size, device=spans.device)[:, None] + 0.5)
    sources = torch.arange(length, device=spans.device) + 0.5
    weights = filter((sources - centres).abs() / step.abs().clamp_min(1)) * (sources < extent)
    return weights / weights.sum(2, keepdim=True)
