"""Brings any depth, transparency and colour space to 8-bit sRGB."""

import io
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from fieldmark.errors import FieldmarkError

# Cameras store 12 bits in 16 without saying so. White is the first level that no value exceeds.
_WHITE_LEVELS = (255, 4095, 65535)


def to_uint8(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Scale the values so that their white level becomes 255."""
    low, high = float(values.min()), float(values.max())
    if not (low >= 0 and high <= _WHITE_LEVELS[-1]):
        raise FieldmarkError(
            "its values are not all between 0 and 65535; save it with 8 or 16 bits"
        )
    whites = (1, *_WHITE_LEVELS) if values.dtype.kind == "f" else _WHITE_LEVELS
    scaled = values.astype(np.float32)
    scaled *= 255 / next(white for white in whites if high <= white)
    return np.rint(scaled, out=scaled).astype(np.uint8)


def flatten(image: Image.Image) -> Image.Image:
    """The image as 8-bit L, RGB or CMYK, on white where it is transparent."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        grey = to_uint8(values)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return Image.fromarray(grey)
    if image.has_transparency_data:
        is_grey = image.mode in ("1", "L", "LA", "La")
        layer = image.convert("LA" if is_grey else "RGBA")
        canvas = Image.new("L" if is_grey else "RGB", image.size, "white")
        canvas.paste(layer, mask=layer)
        return canvas
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    transform = _transform(profile, image.mode) if isinstance(profile, bytes) else None
    if transform is not None:
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is broken or meant for another mode; viewers ignore those, too."""
    try:
        return ImageCms.buildTransform(
            io.BytesIO(profile),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # threads share the transform
        )
    except ImageCms.PyCMSError:
        return None
