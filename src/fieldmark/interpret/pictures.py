"""Pictures for a page or an HTTP answer."""

from base64 import b64encode
from io import BytesIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def image_uri(image: Image.Image) -> str:
    content = BytesIO()
    image.convert("RGB").save(content, "JPEG")
    return f"data:image/jpeg;base64,{b64encode(content.getvalue()).decode()}"


def overlay(photo: Image.Image, heat: NDArray[np.float32]) -> Image.Image:
    """The photo, dimmed, with a map from 0 to 1 glowing over it."""
    from matplotlib import colormaps

    smooth = np.asarray(Image.fromarray(heat).resize(photo.size, Image.Resampling.BICUBIC))
    smooth = smooth.clip(0, 1)
    colours = colormaps["inferno"](0.45 + 0.5 * smooth, bytes=True)[..., :3]
    opacity = 0.7 * smooth[..., None] ** 0.75
    dimmed = Image.blend(photo, photo.convert("L").convert("RGB"), 0.5)
    mixed = 0.8 * np.asarray(dimmed) * (1 - opacity) + colours * opacity
    return Image.fromarray(mixed.astype(np.uint8))
