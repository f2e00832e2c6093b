"""The search for copies of release 0.1.0, which `duplicate_search = "thumbnail"` selects.

It takes look-alikes for copies. Its pairs decided the splits of stored runs and studies, which
could not go on with any others, so nothing here may change.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fieldmark.data.photos import UnreadablePhoto
from fieldmark.data.threads import prefetch
from fieldmark.data.thumbnails import thumbnail

_THUMBNAIL = 32  # its side, in pixels
# How far a copy may be from its original, in levels of 255. Chosen on cars and aircraft.
_HASH_RMS = 3
_THUMBNAIL_RMS = 8
_PATCH_RMS = 16  # in the worst 4 x 4 pixels: a small object on a plain ground differs only there
_ORDERS, _WINDOW, _NEAREST = 12, 4, 4  # sortings, neighbours compared in each, pairs kept a row
_BLOCK = 4096  # rows held as floats at once


def near_pairs(
    root: Path, paths: Sequence[str], colour: NDArray[np.uint8]
) -> list[tuple[str, str]]:
    """The pairs that agree in `colour`, their 6 x 6 thumbnails, and then at 32 x 32 pixels."""
    close = close_rows(colour.reshape(len(paths), -1), _HASH_RMS)
    pairs = [(paths[one], paths[other]) for one, other in close.tolist()]

    def pixels(path: str) -> NDArray[np.uint8] | None:
        try:
            return np.asarray(thumbnail(root / path))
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
