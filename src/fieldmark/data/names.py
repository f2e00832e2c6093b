"""How the names of classes and splits are spelled, ordered and counted in messages."""

import re
import unicodedata
from collections.abc import Sequence

from fieldmark.data.dataset import Split
from fieldmark.errors import truncate_list

SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def normalise_label(name: str) -> str:
    """One spelling for names that look the same: composed accents, no stray spaces."""
    visible = name.replace("\u200b", "").replace("\ufeff", "").replace("\0", "")
    return " ".join(unicodedata.normalize("NFC", visible).split())


def split_named(name: str) -> Split | None:
    return SPLIT_NAMES.get(name.strip().lower())


def natural_key(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts 2 before 10."""
    pieces = re.split(r"(\d{1,100})", name.casefold())  # int() refuses very long numbers
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], name


def pluralise(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def left_out_note(items: Sequence[str], noun: str, why: str = "", limit: int = 3) -> list[str]:
    """A note that counts the items and names the first few; no note if there are none."""
    what = f"{pluralise(len(items), noun)} {why}".strip()
    return [f"Left out {what}: {truncate_list(items, limit)}."] if items else []
