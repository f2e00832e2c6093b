"""Confirms a copy in its detail: photos from one rig agree in their thumbnails, but not here."""

from collections import defaultdict, deque
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fieldmark.data.alignment import Floats, overlap, refine
from fieldmark.data.photos import UnreadablePhoto, decode
from fieldmark.data.threads import prefetch
from fieldmark.data.thumbnails import Candidate

_SIDE, _PATCH = 128, 4  # of the comparison and of its patches, in pixels
# How far a copy may be from its original, in levels of 255. Chosen on training photos of five sets.
_PATCH_RMS = 3.5  # of brightness, in the worst patch
_SHIFT = 0.35  # in pixels: an edge may also differ by as much as this shift would make it
_SHADING, _CHROMA = 0.9, 8  # at a quarter of the size
# A part that moved on a plain ground could pass for a crop or a mirror image: both need texture.
_MIN_TEXTURED = 0.1  # the share of patches
_MIN_MARGIN = 0.01  # less is no crop
_SMOOTH = 0.4  # the share of patches in which the sensor's noise is measured
_NOISE_RMS, _SHARED_NOISE = 0.25, 0.15  # above that level, a copy keeps at least this share of it
_CACHED = 512  # decoded photos, of 75 KB each


class _Photo(NamedTuple):
    planes: NDArray[np.uint8]  # Y, Cb and Cr, made square
    side: int  # up to which it has detail, rather than the noise of compression


def confirm_pairs(
    root: Path,
    paths: Sequence[str],
    candidates: Sequence[Candidate],
    verdicts: dict[tuple[str, str], bool],
) -> list[tuple[str, str]]:
    """The candidates that are copies. `verdicts` holds those already known, and gains the rest.

    Each photo tries its candidates, the closest first, until one is no copy. So thousands of
    photos of one background cost one comparison each.
    """
    load = lru_cache(_CACHED)(lambda index: _load(root / paths[index]))

    def names(pair: Candidate) -> tuple[str, str]:
        return paths[pair.one], paths[pair.other]

    def is_copy(pair: Candidate) -> bool:
        try:
            return _agree(load(pair.one), load(pair.other), pair)
        except UnreadablePhoto:  # gone since the survey; whoever reads it next says so
            return False

    queues: dict[int, deque[Candidate]] = defaultdict(deque)
    for pair in candidates:
        queues[pair.one].append(pair)
        queues[pair.other].append(pair)
    copies: set[tuple[str, str]] = set()
    while queues:
        tried = {index: queues[index].popleft() for index in sorted(queues)}
        new = [pair for pair in dict.fromkeys(tried.values()) if names(pair) not in verdicts]
        verdicts.update(zip(map(names, new), prefetch(is_copy, new, depth=8), strict=True))
        confirmed = {index: pair for index, pair in tried.items() if verdicts[names(pair)]}
        copies.update(map(names, confirmed.values()))
        queues = {index: queues[index] for index in confirmed if queues[index]}
    return sorted(copies)


def _load(path: Path) -> _Photo:
    image = decode(path, _SIDE * 3 // 2)
    square = image.resize((_SIDE * 5 // 4,) * 2, Image.Resampling.BICUBIC).convert("YCbCr")
    return _Photo(np.asarray(square).transpose(2, 0, 1), max(16, min(image.size) * 2 // 3))


def _agree(one: _Photo, other: _Photo, pair: Candidate) -> bool:
    side = min(one.side, other.side)
    first = one.planes.astype(np.float32, order="C")
    second = other.planes[..., :: -1 if pair.mirrored else 1].astype(np.float32, order="C")
    margins = np.array([pair.margins], np.float32)
    for size in (32, 32, min(64, side), side):  # from coarse to fine
        margins = refine(*overlap(first[:1], second[:1], margins, size), margins)

    (a,), (b,) = overlap(first[:1], second[:1], margins, side)
    down, across = np.gradient((a + b) / 2)
    edges = _patch_means(down**2 + across**2)
    is_moved = pair.mirrored or np.abs(margins).max() > _MIN_MARGIN
    if is_moved and (edges > 1).mean() < _MIN_TEXTURED:
        return False
    if (_patch_means((a - b) ** 2) > _PATCH_RMS**2 + _SHIFT**2 * edges).any():
        return False
    if _are_two_exposures(a, b):
        return False
    # At a smaller size the noise of compression averages out, and fainter shading shows.
    a, b = overlap(first, second, margins, max(8, side // _PATCH))
    return bool((a[0] - b[0]).std() <= _SHADING and np.abs(a[1:] - b[1:]).max() <= _CHROMA)


def _are_two_exposures(one: Floats, other: Floats) -> bool:
    """Whether each has noise of its own where it is smooth. A copy keeps the noise, or loses it."""
    a, b = _high_pass(one), _high_pass(other)
    first, second, shared = (_patch_means(each, 2 * _PATCH) for each in (a * a, b * b, a * b))
    energy = np.maximum(first, second)
    smooth = energy <= np.quantile(energy, _SMOOTH)
    noise = min(first[smooth].mean(), second[smooth].mean())
    return bool(noise > _NOISE_RMS**2 and shared[smooth].mean() < _SHARED_NOISE * noise)


def _high_pass(values: Floats) -> Floats:
    """Each inner pixel less the mean of its 3 x 3 neighbourhood."""
    rows = values[:-2] + values[1:-1] + values[2:]
    return values[1:-1, 1:-1] - (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]) / 9


def _patch_means(values: Floats, side: int = _PATCH) -> Floats:
    count = len(values) // side
    return values[: count * side, : count * side].reshape(count, side, count, side).mean((1, 3))
