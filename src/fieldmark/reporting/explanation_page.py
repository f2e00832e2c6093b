"""The page that `explain` writes."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from fieldmark.errors import FieldmarkError
from fieldmark.reporting import pages
from fieldmark.reporting.concepts import Patches
from fieldmark.reporting.evidence import overlay
from fieldmark.reporting.explanation import Explanation

_TITLE = "Why these labels"
_CROP_SIDE = 96


def check_page_path(path: Path) -> Path:
    """An earlier explanation may be replaced, and no other file."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise FieldmarkError(f"The explanation is a web page: give --out FILE.html, not {path}.")
    return pages.check_replaceable(path, "explanation")


def write_explanations(path: Path, explanations: Sequence[Explanation], notes: list[str]) -> None:
    nearest = (each for found in explanations for each in found.nearest.values())
    pages.write_page(
        path,
        "explanation.html",
        heading=_TITLE,
        explanations=explanations,
        notes=notes,
        thumbnails=pages.thumbnails(neighbour.path for each in nearest for neighbour in each),
        uri=pages.image_uri,
        overlay=overlay,
        outlined=_outlined,
        crop=_crop,
    )


def _outlined(patches: Patches) -> Image.Image:
    picture = patches.photo.copy()
    pen = ImageDraw.Draw(picture)
    for patch in range(len(patches.boxes)):
        box = patches.pixel_box(patch)
        pen.rectangle(box, outline="gold", width=2)
        pen.text(
            (box[0] + 5, box[1] + 2), str(patch + 1), font_size=18, stroke_width=2, stroke_fill=0
        )
    return picture


def _crop(patches: Patches, patch: int) -> Image.Image:
    size = (_CROP_SIDE, _CROP_SIDE)
    return patches.photo.resize(size, Image.Resampling.BICUBIC, patches.pixel_box(patch))
