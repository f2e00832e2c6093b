"""Small JPEGs of photos for the page. They are kept in memory only."""

import io
import math
import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import replace

from PIL import Image, ImageDraw

from fieldmark.data.boxes import MARGIN, PhotoRef, padded
from fieldmark.data.digests import file_status
from fieldmark.data.photos import decode, header_or_none
from fieldmark.data.threads import thread_count

_MAX_DECODERS = 4  # each may hold a whole decoded photo
_QUALITY = 85


class Thumbnails:
    """Makes thumbnails for any number of threads, and keeps the most recently used."""

    def __init__(self, max_bytes: int = 128 * 2**20) -> None:
        self._bytes_left = max_bytes
        self._cache: OrderedDict[Hashable, bytes] = OrderedDict()
        self._lock = threading.Lock()
        self._decoders = threading.Semaphore(min(_MAX_DECODERS, thread_count()))

    def jpeg(self, photo: PhotoRef, side: int, whole: bool = False) -> bytes:
        """The upright photo or its box, with a longer side of at most `side`, and no metadata.

        With `whole`, a box is drawn on its photo instead of being cut out.

        Raises:
            FieldmarkError: If the photo cannot be read.
        """
        key = photo, side, whole, file_status(photo.path)
        if content := self._get(key):
            return content
        with self._decoders:
            if content := self._get(key):  # another thread made it while this one waited
                return content
            buffer = io.BytesIO()
            _render(photo, side, whole).save(buffer, "JPEG", quality=_QUALITY)
            self._put(key, content := buffer.getvalue())
        return content

    def _get(self, key: Hashable) -> bytes | None:
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
            return self._cache.get(key)

    def _put(self, key: Hashable, content: bytes) -> None:
        with self._lock:
            self._bytes_left += len(self._cache.pop(key, b"")) - len(content)
            self._cache[key] = content
            while self._bytes_left < 0:
                self._bytes_left += len(self._cache.popitem(last=False)[1])


def _render(photo: PhotoRef, side: int, whole: bool) -> Image.Image:
    header = header_or_none(photo.path)
    width, height = size = header.size if header else (side, side)
    if photo.box and not whole:
        crop = padded(photo.box, MARGIN, size)
        width, height = int(crop.xmax - crop.xmin), int(crop.ymax - crop.ymin)
    # Told the size that is needed, the decoder reads a large JPEG at a fraction of its size.
    short_side = max(1, math.ceil(side * min(width, height) / max(width, height, 1)))
    image = decode(replace(photo, box=None) if whole else photo, short_side)
    image.thumbnail((side, side))
    if photo.box and whole:
        corners = [value * max(image.size) / max(size) for value in photo.box]
        line = max(2, max(image.size) // 300)
        # A light line beside a dark one shows on any background.
        ImageDraw.Draw(image).rectangle(corners, outline="black", width=2 * line)
        ImageDraw.Draw(image).rectangle(corners, outline="yellow", width=line)
    return image
