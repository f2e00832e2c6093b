"""Drawn photos with detail at several scales, for the tests of copies."""

import numpy as np
from PIL import Image, ImageDraw

SIZE = 240, 180


def textured(seed):
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(40, 216, (4, 4, 3), np.uint8)).resize(SIZE)
    fine = Image.fromarray(rng.integers(0, 256, (30, 40), np.uint8)).resize(SIZE)
    return Image.blend(coarse, fine.convert("RGB"), 0.2)


def rig_photo(number, background=0):
    """One background, with a thin scratch in a place of its own."""
    picture, (row, column) = textured(background), divmod(number, 5)
    x, y = 25 + 40 * column, 20 + 35 * row
    ImageDraw.Draw(picture).line((x, y, x + 8, y + 6), "black", 2)
    return picture
