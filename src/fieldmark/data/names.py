"""How the names of classes and splits are spelled and ordered."""

import re
import unicodedata

from fieldmark.data.dataset import Split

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
