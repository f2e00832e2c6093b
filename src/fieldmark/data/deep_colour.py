"""Colour PNG and TIFF files with 16 bits a channel, of which Pillow keeps the upper 8."""

import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, TiffImageFile

from fieldmark.data.colour import to_uint8

_DEEP = re.compile(r"(RGB[AX]?|[RGBA]);16[BLN]")  # Pillow's raw modes; the letter is the byte order
_OPPOSITE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def load(image: Image.Image, reopen: Callable[[], Image.Image]) -> None:
    """Load the image. Colours that fill only the lower 12 of 16 bits are scaled as grey is."""
    is_deep = image.format in ("PNG", "TIFF") and _select_byte(image, lower=False)
    image.load()
    if not is_deep or np.max(image.getextrema()[:3]) > 15:  # a value of 4,096 or more
        return
    with reopen() as again:
        _select_byte(again, lower=True)
        values = np.asarray(image).astype(np.uint16) << 8 | np.asarray(again)
    scaled = to_uint8(values[..., :3])
    if image.mode == "RGBA":
        scaled = np.dstack([scaled, to_uint8(values[..., 3])])
    elif "transparency" in image.info:
        scaled[(values == image.info.pop("transparency")).all(2)] = 255
    image.paste(Image.fromarray(scaled))


def _select_byte(image: Any, *, lower: bool) -> bool:
    """Make an unloaded image decode each value's upper or lower byte. False if not 16-bit."""
    is_deep_tiff = isinstance(image, TiffImageFile) and 16 in image.tag_v2.get(BITSPERSAMPLE, ())
    tiles: list[ImageFile._Tile] = []
    for tile in image.tile:
        mode, *rest = (tile.args,) if isinstance(tile.args, str) else tile.args
        if is_deep_tiff and mode in ("R", "G", "B", "A"):  # Pillow would read such planes as 8-bit
            mode += ";16L" if image.tag_v2.prefix == b"II" else ";16B"
        if not _DEEP.fullmatch(mode):
            return False
        if lower:  # Pillow keeps the upper byte; with the byte order swapped, that is the lower
            mode = mode[:-1] + _OPPOSITE_ORDER[mode[-1]]
        tiles.append(tile._replace(args=(mode, *rest) if rest else mode))
    image.tile = tiles
    return bool(tiles)
