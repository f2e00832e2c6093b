"""The error for input that the user can fix."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class FieldmarkError(Exception):
    """Input the user can fix. The message names the file, the cause and the remedy."""


def suggest(typed: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, with a leading space; or nothing."""
    nearest = get_close_matches(typed.lower(), list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def some(items: Sequence[object], most: int = 5, separator: str = ", ") -> str:
    """The first few items, and how many more there are."""
    shown = separator.join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown}{separator}and {len(items) - most:,} more"
