"""Self-contained HTML pages: no script, no request, and users' text stays text."""

import re
from base64 import b64encode
from collections.abc import Iterable
from functools import cache, partial
from io import BytesIO
from pathlib import Path, PurePath
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from PIL import Image

from fieldmark.data.names import pluralise
from fieldmark.data.photos import UnreadablePhoto, decode
from fieldmark.data.threads import prefetch
from fieldmark.errors import FieldmarkError
from fieldmark.progress import duration
from fieldmark.runs.files import unwritable, write_bytes

THUMBNAIL_SIDE = 240  # the longer one


def render(template: str, /, **values: Any) -> str:
    """Fill a file of templates/."""
    return _environment().get_template(template).render(values)


def write_page(path: Path, template: str, /, **values: Any) -> Path:
    page = render(template, **values).encode(errors="backslashreplace")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(path, error) from error
    write_bytes(path, page)
    return path


def check_replaceable(path: Path, kind: str) -> Path:
    """An earlier page whose template has this `kind` block may be replaced, and no other file."""
    try:
        with path.open("rb") as file:
            start = file.read(1024)
    except FileNotFoundError:
        return path
    except OSError as error:
        raise unwritable(path, error) from error
    if f'<meta name="generator" content="fieldmark {kind}">'.encode() not in start:
        raise FieldmarkError(
            f"{path} exists, and is no {kind} of fieldmark's. Give --out a new name."
        )
    return path


def image_uri(image: Image.Image, quality: int = 75) -> str:
    content = BytesIO()
    image.convert("RGB").save(content, "JPEG", quality=quality)
    return f"data:image/jpeg;base64,{b64encode(content.getvalue()).decode()}"


def thumbnail(path: Path, side: int = THUMBNAIL_SIDE) -> str | None:
    """A data URI without the photo's metadata, or None if it has moved or cannot be read."""
    try:
        image = decode(path, side)
    except UnreadablePhoto:
        return None
    image.thumbnail((side, side))
    return image_uri(image)


def thumbnails(paths: Iterable[Path], side: int = THUMBNAIL_SIDE) -> dict[Path, str | None]:
    distinct = list(dict.fromkeys(paths))
    return dict(zip(distinct, prefetch(partial(thumbnail, side=side), distinct), strict=True))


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
        "duration": duration,
        "file_name": lambda path: PurePath(path).name,  # pages are shared; local paths are private
    }
    return environment
