"""The one way from a file, a PIL image or an array to upright sRGB pixels."""

import stat
import threading
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fieldmark.data.colour import flatten, load_pixels, to_srgb, to_uint8
from fieldmark.data.heif import missing_bytes
from fieldmark.errors import FieldmarkError

MAX_PIXELS = 120_000_000

# Left to itself Pillow tries every format it knows, and hands EPS to Ghostscript.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TOO_LARGE = f"it has more than {MAX_PIXELS // 10**6} million pixels; scale it down"
_copy_lock = threading.Lock()  # copying a lazily opened image reads its file: not thread-safe


class UnreadablePhoto(FieldmarkError):
    """A photo cannot be decoded. `path` may be "<image>" or "<array>"; `reason` says why."""

    def __init__(self, path: str | Path, reason: str) -> None:
        super().__init__(path, reason)  # pickle rebuilds an exception from these
        self.path = str(path)
        self.reason = reason

    def __str__(self) -> str:
        return f"Cannot read {self.path}: {self.reason}."


def decode(
    source: str | Path | Image.Image | NDArray[Any], short_side: int | None = None
) -> Image.Image:
    """A new upright RGB image without metadata, scaled down to `short_side` if it is larger."""
    if short_side is not None and short_side < 1:
        raise ValueError(f"short_side must be at least 1, not {short_side}")
    name = str(source) if isinstance(source, str | Path) else "<image>"
    try:
        if isinstance(source, str | Path):
            with _open(Path(source)) as image:
                return _from_file(image, Path(source), short_side)
        if isinstance(source, Image.Image):
            _check_size(*source.size)
            with _copy_lock:
                image = source.copy()
            return _convert(image, _target_size(image.size, short_side))
        if isinstance(source, np.ndarray):
            name = "<array>"
            image = _from_array(source)
            return _convert(image, _target_size(image.size, short_side))
        name = f"<{type(source).__name__}>"
        raise FieldmarkError("it is not a path, a PIL image or a NumPy array; convert it to one")
    except MemoryError:
        raise
    except Exception as error:  # on damaged files, decoders raise errors of every type
        raise UnreadablePhoto(name, _reason(error)) from error


def _reason(error: Exception) -> str:
    if isinstance(error, FieldmarkError):
        return str(error)
    if isinstance(error, Image.DecompressionBombError):
        return _TOO_LARGE
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return "there is no such file; check the path"
    if isinstance(error, UnidentifiedImageError):
        return "it is damaged or not a photo in a known format; save it as JPEG or PNG"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror.lower()}; check the file and its permissions"
    return f"it is damaged or cut short ({str(error).strip()}); replace it with a whole copy"


def _open(path: Path) -> Image.Image:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise FieldmarkError("it is not a regular file; name a photo")
    if status.st_size == 0:
        raise FieldmarkError("the file is empty; replace it with a whole copy")
    try:
        return Image.open(path, formats=_FORMATS)
    except UnidentifiedImageError:
        with path.open("rb") as file:
            header = file.read(12)
        if header[4:8] != b"ftyp" or header[8:] not in _HEIF_BRANDS:
            raise
    try:
        from pillow_heif import HeifImageFile
    except ImportError as error:
        raise FieldmarkError("HEIC needs a decoder; run 'pip install pillow-heif'") from error
    return HeifImageFile(path)


def _from_file(image: Image.Image, path: Path, short_side: int | None) -> Image.Image:
    _check_size(*image.size)
    if image.format == "HEIF" and (missing := missing_bytes(path)):
        raise EOFError(f"{missing:,} bytes are missing")
    if image.format not in ("JPEG", "MPO"):
        load_pixels(image, lambda: _open(path))  # loading can change image.size
        return _convert(image, _target_size(image.size, short_side))
    size = _target_size(image.size, short_side)
    # JPEG can decode at a reduced size. Twice the target stays close to a full decode.
    draft = image.draft(None, (2 * size[0], 2 * size[1]))
    image.load()
    return _convert(image, size, draft[1] if draft else None)


def _from_array(array: NDArray[Any]) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.ndim != 2 and not (array.ndim == 3 and array.shape[2] in (3, 4)):
        raise FieldmarkError(
            f"its shape is {array.shape}; give one photo as height x width, "
            "or height x width x 1, 3 or 4 with the channels last"
        )
    _check_size(*array.shape[:2])
    if array.dtype.kind == "f":
        if not (array.min() >= 0 and array.max() <= 1):
            raise FieldmarkError(
                "its floats are not all between 0 and 1; scale them, or give uint8"
            )
    elif array.dtype.kind != "u" or array.dtype.itemsize > 2:
        raise FieldmarkError(
            f"its type is {array.dtype}; give uint8, uint16, or floats from 0 to 1"
        )
    return Image.fromarray(array if array.dtype == np.uint8 else to_uint8(array))


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise FieldmarkError(_TOO_LARGE)
    if width * height == 0:
        raise FieldmarkError("it has no pixels; give a photo")


def _target_size(size: tuple[int, int], short_side: int | None) -> tuple[int, int]:
    if short_side is None or min(size) <= short_side:
        return size
    return round(size[0] * short_side / min(size)), round(size[1] * short_side / min(size))


def _convert(
    image: Image.Image, size: tuple[int, int], box: tuple[float, float, float, float] | None = None
) -> Image.Image:
    """Resize `box` of the image to `size`, convert it to sRGB and turn it upright."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # broken metadata does not spoil the pixels
        orientation = 1
    profile = image.info.get("icc_profile")
    # Resizing first makes the later steps cheaper, and gives a new image that is ours to change.
    image = flatten(image).resize(size, Image.Resampling.BICUBIC, box, reducing_gap=3)
    image = to_srgb(image, profile)
    image.info = {}  # or a second decode would turn and convert it again
    if orientation == 1:
        return image
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(image)
