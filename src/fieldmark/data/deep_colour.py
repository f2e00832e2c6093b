"""Colour PNG and TIFF files with 16 bits a channel, of which Pillow keeps the upper 8."""

import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, TiffImageFile

from fieldmark.data.colour import eight_bit

_DEEP = re.compile(r"(RGB[AX]?|[RGBA]);16[BLN]")  # Pillow's raw modes; the letter is the byte order
_OTHER_END = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def load(image: Image.Image, reopen: Callable[[], Image.Image]) -> None:
    """Load the image. Colours that fill only the lower 12 of 16 bits are scaled as grey is."""
    is_deep = image.format in ("PNG", "TIFF") and _prepare(image, lower=False)
    image.load()
    if not is_deep or np.max(image.getextrema()[:3]) > 15:
        return
    with reopen() as again:
        _prepare(again, lower=True)
        values = np.asarray(image).astype(np.uint16) << 8 | np.asarray(again)
    scaled = eight_bit(values[..., :3])
    if image.mode == "RGBA":
        scaled = np.dstack([scaled, eight_bit(values[..., 3])])
    elif "transparency" in image.info:
        scaled[(values == image.info.pop("transparency")).all(2)] = 255
    image.paste(Image.fromarray(scaled))


def _prepare(image: Any, *, lower: bool) -> bool:
    """Have a file that is not yet loaded give each value's upper or lower byte, if it has two."""
    is_deep_tiff = isinstance(image, TiffImageFile) and 16 in image.tag_v2.get(BITSPERSAMPLE, ())
    tiles: list[ImageFile._Tile] = []
    for tile in image.tile:
        mode, *rest = (tile.args,) if isinstance(tile.args, str) else tile.args
        if is_deep_tiff and mode in ("R", "G", "B", "A"):  # Pillow would read such planes as 8-bit
            mode += ";16L" if image.tag_v2.prefix == b"II" else ";16B"
        if not _DEEP.fullmatch(mode):
            return False
        if lower:  # read in the wrong byte order, the lower byte is the one that is kept
            mode = mode[:-1] + _OTHER_END[mode[-1]]
        tiles.append(tile._replace(args=(mode, *rest) if rest else mode))
    image.tile = tiles
    return bool(tiles)
