"""Thumbnails for measuring the search for copies at sizes for which there are no photos."""

import numpy as np
from numpy.typing import NDArray


def made_up_thumbnails(
    count: int, copies: int, shared: int
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Noise in 6 x 6 colours and 16 x 16 greys, close enough that all have neighbours to align.

    The first `shared` show one background with two small spots. The last `copies` repeat others
    with a little noise, every second one mirrored, and half of them those of that background.
    """
    rng = np.random.default_rng(0)
    colour = rng.integers(90, 166, (count, 6, 6, 3), np.uint8)
    grey = rng.integers(20, 216, (count, 16, 16), np.uint8)
    start = copies // 2
    rig = np.arange(start, min(start + shared, count - copies))
    colour[rig], grey[rig] = colour[start], grey[start]
    for y, x in rng.integers(1, 15, (2, 2, len(rig))):
        grey[rig, y, x] += 15
        colour[rig, y * 6 // 16, x * 6 // 16] += 2
    for pictures in (colour, grey):
        noise = rng.choice([-1, 0, 0, 0, 0, 0, 1], pictures[:copies].shape)
        pictures[-copies:] = pictures[:copies] + noise
        pictures[-copies::2] = pictures[-copies::2, :, ::-1]
    return colour, grey
