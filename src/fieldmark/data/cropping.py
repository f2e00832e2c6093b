"""Crop, resize and mirror a batch of photos on the device, with the filters that Pillow uses."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from fieldmark.data.threads import batched
from fieldmark.data.views import Crop, Pixels, Preprocessing

# A crop with a side of more input sides than this is resized on the host, to bound the memory.
# The papers' largest are 800 x 1067 px for an input of 224.
MAX_SCALE = 5
_CHUNK = 32  # photos that are held as floats at once
_WIDEST_FILTER = 3  # Lanczos's radius, in output pixels

Span = tuple[float, float, int]  # along one axis: a crop's start and end, and its region's length


class PackedBatch(NamedTuple):
    """The region of each photo that its crop reads."""

    pixels: Tensor  # uint8, flat: the regions end to end
    spans: Tensor  # (B, [rows, columns], Span); mirrored: start > end
    shapes: list[tuple[int, ...]]  # each region's (H, W, 3)


def _cubic(x: Tensor) -> Tensor:
    near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    return torch.where(x < 1, near, far * (x < 2))


FILTERS: dict[str, Callable[[Tensor], Tensor]] = {
    "bilinear": lambda x: (1 - x).clamp_min(0),
    "bicubic": _cubic,
    "lanczos": lambda x: x.sinc() * (x / 3).sinc() * (x < 3),
}


def pack(
    photos: Sequence[Pixels], crops: Sequence[Crop], inputs: Preprocessing, pinned: bool
) -> PackedBatch:
    """The host's part: copy only the pixels that each crop reads, with no padding between."""
    regions, spans = zip(*map(partial(_region, inputs), photos, crops), strict=True)
    sizes = [region.size for region in regions]
    pixels = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=pinned)
    for place, region in zip(pixels.split(sizes), regions, strict=True):
        place.view(region.shape).numpy()[:] = region
    shapes = [region.shape for region in regions]
    return PackedBatch(pixels, torch.tensor(spans, dtype=torch.float32, pin_memory=pinned), shapes)


def resized_crop(batch: PackedBatch, size: int, interpolation: str) -> Tensor:
    """uint8 (B, size, size, 3), on the batch's device."""
    flat = batch.pixels.split([math.prod(shape) for shape in batch.shapes])
    regions = [pixels.view(shape) for pixels, shape in zip(flat, batch.shapes, strict=True)]
    chunks = zip(batched(regions, _CHUNK), batch.spans.split(_CHUNK), strict=True)
    return torch.cat([_resample(*chunk, size, FILTERS[interpolation]) for chunk in chunks])


def _region(inputs: Preprocessing, photo: Pixels, crop: Crop) -> tuple[Pixels, list[Span]]:
    """The box with the margin that the filter reaches into, and the box's place within that."""
    left, top, right, bottom = crop.box
    if max(right - left, bottom - top) > MAX_SCALE * inputs.size:
        # Resampling at the same size changes nothing, so the device passes this one through.
        whole = (0, inputs.size, inputs.size)
        return inputs.resized_crop(Image.fromarray(photo), crop), [whole, whole]
    slices, spans = [], []
    for start, end, length in ((top, bottom, photo.shape[0]), (left, right, photo.shape[1])):
        reach = _WIDEST_FILTER * max(1, (end - start) / inputs.size)
        first, last = max(0, math.floor(start - reach)), min(length, math.ceil(end + reach))
        slices.append(slice(first, last))
        spans.append((start - first, end - first, last - first))
    if crop.mirrored:
        start, end, length = spans[1]
        spans[1] = (end, start, length)
    return photo[slices[0], slices[1]], spans


def _resample(
    regions: Sequence[Tensor], spans: Tensor, size: int, filter: Callable[[Tensor], Tensor]
) -> Tensor:
    """Resampling is linear, so each axis is one matrix product."""
    height, width = (max(region.shape[axis] for region in regions) for axis in (0, 1))
    pixels = spans.new_zeros(len(regions), height, width, 3)
    for place, region in zip(pixels, regions, strict=True):
        place[: region.shape[0], : region.shape[1]] = region
    down, across = (
        _weights(spans[:, axis], length, size, filter)
        for axis, length in enumerate((height, width))
    )
    with torch.autocast(pixels.device.type, enabled=False):
        rows = (down @ pixels.flatten(2)).view(len(regions), size, width, 3).clamp_(0, 255)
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
