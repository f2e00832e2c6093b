"""Whether two files show one picture, and how to find such pairs without trying them all."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fieldmark import progress
from fieldmark.data.photos import UnreadablePhoto, decode
from fieldmark.data.threads import prefetch

_THUMBNAIL, _OUTLINE = 32, 6  # sides, in pixels
# How far a copy may be from its original, in levels of 255. Chosen on cars and aircraft.
_OUTLINE_RMS = 3
_THUMBNAIL_RMS = 8
_PATCH_RMS = 16  # in the worst 4 x 4 pixels: a small object on a plain ground differs only there
_ORDERS, _WINDOW, _NEAREST = 12, 4, 4
_BLOCK = 4096  # rows held as floats at once


class Fingerprint(NamedTuple):
    digest: bytes  # of the file
    outline: bytes  # the picture in 6 x 6 colours


@dataclass
class Survey:
    """One look at each photo of a data set, by path."""

    root: Path
    prints: dict[str, Fingerprint] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)  # the reasons


def survey(root: Path, paths: Sequence[str]) -> Survey:
    seen = Survey(root)
    results = prefetch(_fingerprint, (root / path for path in paths), depth=8)
    with progress.bar("Checking photos", len(paths)) as advance:
        for path, result in zip(paths, results, strict=True):
            if isinstance(result, str):
                seen.unreadable[path] = result
            else:
                seen.prints[path] = result
            advance(1)
    return seen


def _fingerprint(path: Path) -> Fingerprint | str:
    try:
        outline = _thumbnail(path).resize((_OUTLINE, _OUTLINE), Image.Resampling.BILINEAR)
        with path.open("rb") as file:
            return Fingerprint(hashlib.file_digest(file, "sha256").digest(), outline.tobytes())
    except UnreadablePhoto as error:
        return error.reason
    except OSError as error:
        return f"{error.strerror}; check the file and its permissions"


def _thumbnail(path: Path) -> Image.Image:
    return decode(path, _THUMBNAIL * 3 // 2).resize((_THUMBNAIL,) * 2, Image.Resampling.BILINEAR)


def near_pairs(seen: Survey, paths: Sequence[str]) -> list[tuple[str, str]]:
    """The pairs that differ by no more than resizing and recompression would explain."""
    if len(paths) < 2:
        return []
    outlines = np.frombuffer(b"".join(seen.prints[path].outline for path in paths), np.uint8)
    close = close_rows(outlines.reshape(len(paths), -1), _OUTLINE_RMS)
    pairs = [(paths[one], paths[other]) for one, other in close.tolist()]

    def pixels(path: str) -> NDArray[np.uint8] | None:
        try:
            return np.asarray(_thumbnail(seen.root / path))
        except UnreadablePhoto:  # gone since the survey; whoever reads it next says so
            return None

    involved = sorted({path for pair in pairs for path in pair})
    thumbnails = dict(zip(involved, prefetch(pixels, involved, depth=8), strict=True))
    return [(one, other) for one, other in pairs if _agree(thumbnails[one], thumbnails[other])]


def _agree(one: NDArray[np.uint8] | None, other: NDArray[np.uint8] | None) -> bool:
    if one is None or other is None:
        return False
    squares = np.square(one.astype(np.float32) - other)
    patches = squares.reshape(_THUMBNAIL // 4, 4, _THUMBNAIL // 4, -1).mean((1, 3))
    return bool(patches.mean() <= _THUMBNAIL_RMS**2 and patches.max() <= _PATCH_RMS**2)


def close_rows(rows: NDArray[np.uint8], rms: float) -> NDArray[np.intp]:
    """Pairs (i, j), i < j, of rows at most `rms` apart: a few for each row, in n log n time.

    Sorting by the signs of random projections puts close rows next to each other in most orders
    (Charikar, "Similarity estimation techniques from rounding algorithms", 2002).
    """
    count, width = rows.shape
    centre = rows.mean(0).astype(np.float32)
    starts = range(0, count, _BLOCK)
    nearest = np.full((count, _NEAREST), -1)
    gaps = np.full((count, _NEAREST), np.inf, np.float32)

    def offer(to: NDArray[np.intp], others: NDArray[np.intp], gap: NDArray[np.float32]) -> None:
        worst = gaps[to].argmax(1)
        better = (gap < gaps[to, worst]) & (nearest[to] != others[:, None]).all(1)
        place = to[better], worst[better]
        nearest[place], gaps[place] = others[better], gap[better]

    rng = np.random.default_rng(0)
    for _ in range(_ORDERS):
        planes = rng.standard_normal((width, 64), np.float32)
        signs = [np.packbits((rows[at : at + _BLOCK] - centre) @ planes > 0) for at in starts]
        order = np.concatenate(signs).view(">u8").argsort(kind="stable")
        for at in starts:
            block = order[at : at + _BLOCK + _WINDOW]
            points = rows[block].astype(np.float32)
            for step in range(1, _WINDOW + 1):
                difference = points[step:] - points[:-step]
                gap = np.einsum("ij,ij->i", difference, difference)
                hits = np.flatnonzero(gap <= width * rms**2)
                offer(block[hits], block[hits + step], gap[hits])
                offer(block[hits + step], block[hits], gap[hits])
    found, slots = np.nonzero(nearest >= 0)
    return np.unique(np.sort(np.stack([found, nearest[found, slots]], 1)), axis=0)
