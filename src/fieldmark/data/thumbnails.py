"""A photo's perceptual hash, which is two thumbnails, and the pairs that may be copies by them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fieldmark.data.alignment import Floats, overlap, refine
from fieldmark.data.neighbours import nearest_pairs
from fieldmark.data.photos import decode

HASH_FORMAT = 2  # of `perceptual_hash`, in the keys of the feature store

_SIDE, _COLOUR_SIDE, _GREY_SIDE = 32, 6, 16  # in pixels
# How far a copy may be from its original, in levels of 255. Chosen on training photos of five sets.
_CROPPED_RMS, _UNCROPPED_RMS = 30, 2
_ALIGNED_RMS = (35, 12, 8, 6, 5)  # after 0, 1, 2... steps of alignment
_RMS_PER_MARGIN = 40  # a crop's thumbnail has other pixel borders, and so never fits as well
_MIRROR_PENALTY = 0.1  # so that noise does not make a symmetric picture count as mirrored
_BLOCK = 256  # pairs aligned at once


class Candidate(NamedTuple):
    """Two photos, by index, whose thumbnails agree once they are aligned."""

    rms: float
    one: int
    other: int
    mirrored: bool
    margins: tuple[float, ...]


def thumbnail(path: Path) -> Image.Image:
    return decode(path, _SIDE * 3 // 2).resize((_SIDE,) * 2, Image.Resampling.BILINEAR)


def perceptual_hash(path: Path) -> NDArray[np.uint8]:
    """The picture in 6 x 6 colours and then in 16 x 16 greys, as one row."""
    image = thumbnail(path)
    colour = image.resize((_COLOUR_SIDE,) * 2, Image.Resampling.BILINEAR)
    grey = image.convert("L").resize((_GREY_SIDE,) * 2, Image.Resampling.BILINEAR)
    return np.frombuffer(colour.tobytes() + grey.tobytes(), np.uint8)


def stack_thumbnails(hashes: Sequence[bytes]) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The thumbnails in these hashes: (n, 6, 6, 3) and (n, 16, 16)."""
    rows = np.frombuffer(b"".join(hashes), np.uint8).reshape(len(hashes), -1)
    colour, grey = np.hsplit(rows, [3 * _COLOUR_SIDE**2])
    return colour.reshape(-1, _COLOUR_SIDE, _COLOUR_SIDE, 3), grey.reshape(-1, *(_GREY_SIDE,) * 2)


def candidate_pairs(colour: NDArray[np.uint8], grey: NDArray[np.uint8]) -> list[Candidate]:
    """A few pairs for each photo at most, the closest first."""
    rows = _mirror_invariant(colour)
    pairs = nearest_pairs(rows, _CROPPED_RMS)
    # Photos of one background are all alike at 6 x 6, so they are searched again at 16 x 16.
    alike = np.zeros(len(rows), bool)
    for block in _blocks(pairs):
        differences = rows[block[:, 0]].astype(np.float32) - rows[block[:, 1]]
        alike[block[_rms(differences) <= _UNCROPPED_RMS]] = True
    if alike.any():
        again = nearest_pairs(_mirror_invariant(grey[alike]), _UNCROPPED_RMS)
        pairs = np.unique(np.concatenate([pairs, np.flatnonzero(alike)[again]]), axis=0)

    found = []
    for block in _blocks(pairs):
        found += _align(grey, block, mirrored=False) + _align(grey, block, mirrored=True)
    best: dict[tuple[int, int], Candidate] = {}
    for candidate in sorted(found, key=lambda each: each.rms + _MIRROR_PENALTY * each.mirrored):
        best.setdefault((candidate.one, candidate.other), candidate)
    return list(best.values())


def _mirror_invariant(pictures: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Rows that mirroring leaves alone: the lesser and greater of each pixel and its opposite."""
    half = pictures.shape[2] // 2
    left, right = pictures[:, :, :half], pictures[:, :, : half - 1 : -1]
    return np.hstack([np.minimum(left, right), np.maximum(left, right)]).reshape(len(pictures), -1)


def _align(grey: NDArray[np.uint8], pairs: NDArray[np.int64], mirrored: bool) -> list[Candidate]:
    """Align the pairs step by step, and drop each as soon as it falls behind."""
    margins: Floats = np.zeros((1, 4), np.float32)  # shared, which makes the first step cheap
    for step, limit in enumerate(_ALIGNED_RMS, 1):
        one, other = grey[pairs[:, 0]], grey[pairs[:, 1], :, :: -1 if mirrored else 1]
        first, second = overlap(one.astype("f4"), other.astype("f4"), margins, _GREY_SIDE)
        rms = _rms(first - second)
        if not (close := rms <= limit).any():
            return []
        margins = np.broadcast_to(margins, (len(pairs), 4))[close]
        pairs, rms = pairs[close], rms[close]
        if step < len(_ALIGNED_RMS):
            margins = refine(first[close], second[close], margins)
    close = rms <= _UNCROPPED_RMS + _RMS_PER_MARGIN * np.abs(margins).max(1)
    kept = zip(rms[close].tolist(), pairs[close].tolist(), margins[close].tolist(), strict=True)
    return [Candidate(error, i, j, mirrored, tuple(cut)) for error, (i, j), cut in kept]


def _blocks(pairs: NDArray[np.int64]) -> Iterator[NDArray[np.int64]]:
    return (pairs[at : at + _BLOCK] for at in range(0, len(pairs), _BLOCK))


def _rms(differences: Floats) -> Floats:
    return np.sqrt(np.square(differences).reshape(len(differences), -1).mean(1))
