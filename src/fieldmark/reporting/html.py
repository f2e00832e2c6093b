"""Self-contained HTML pages: no script, no request, and users' text stays text."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path, PurePath
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from PIL import Image

from fieldmark.data.names import pluralise
from fieldmark.data.photos import UnreadablePhoto, decode
from fieldmark.data.threads import prefetch
from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.interpret.pictures import image_uri
from fieldmark.progress import duration
from fieldmark.runs.files import unwritable, write_bytes

THUMBNAIL_SIDE = 240  # the longer one
SUFFIXES = (".html", ".htm")


def write_page(path: Path, template: str, /, **values: Any) -> Path:
    """Fill a file of templates/."""
    page = _environment().get_template(template).render(values)
    write_bytes(path, page.encode(errors="backslashreplace"))
    return path


def check_replaceable(path: Path, kind: str) -> None:
    """An earlier page whose template has this `kind` block may be replaced, and no other file."""
    try:
        with path.open("rb") as file:
            start = file.read(1024)
    except FileNotFoundError:
        return
    except OSError as error:
        raise unwritable(path, error) from error
    if f'<meta name="generator" content="fieldmark {kind}">'.encode() not in start:
        raise FieldmarkError(
            f"{path} exists, and is no {kind} of fieldmark's. Give --out a new name."
        )


def thumbnail(path: Path) -> Image.Image | None:
    """None if the photo has moved or cannot be read."""
    try:
        image = decode(path, THUMBNAIL_SIDE)
    except UnreadablePhoto:
        return None
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return image


def thumbnails(paths: Iterable[Path]) -> dict[Path, str | None]:
    """Each photo's thumbnail as a data URI, which holds none of its metadata."""
    distinct = list(dict.fromkeys(paths))
    uris = (image_uri(image) if image else None for image in prefetch(thumbnail, distinct))
    return dict(zip(distinct, uris, strict=True))


def percent(share: float | None, digits: int = 1) -> str:
    return "n/a" if share is None or share != share else f"{share:.{digits}%}"


def breakable(text: str) -> Markup:
    """In a narrow caption, a long name such as Yellow_bellied_Flycatcher may wrap at its joints."""
    return Markup("<wbr>").join(re.split(r"(?<=\w\w_)(?=\w\w)", text))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("fieldmark.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": percent,
        "number": lambda value, spec=",": "n/a" if value is None else format(value, spec),
        "breakable": breakable,
        "counted": pluralise,
        "listed": truncate_list,
        "duration": duration,
        "file_name": lambda path: PurePath(path).name,  # pages are shared; local paths are private
    }
    environment.globals["image_uri"] = image_uri
    return environment
