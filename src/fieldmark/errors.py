"""Errors that the user can fix, and parts of their messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from importlib.util import find_spec


class FieldmarkError(Exception):
    """Input the user can fix. The message names the file, the cause and the remedy.

    Example:
        >>> fieldmark.load("absent")
        FieldmarkError: There is no model at absent. Give a run folder or its model.safetensors.
    """


class DivergenceError(FieldmarkError):
    """A loss, a weight or an output became NaN or infinite in training."""


def suggest(typed: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, with a leading space; or nothing."""
    nearest = get_close_matches(typed.lower(), list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def truncate_list(items: Sequence[object], limit: int = 5, separator: str = ", ") -> str:
    """The first few items, and how many more there are."""
    shown = separator.join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown}{separator}and {len(items) - limit:,} more"


def require(extra: str, purpose: str, *modules: str) -> None:
    """Refuse with the install command unless every module is there. `extra` may be empty."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise FieldmarkError(
            f"{purpose} needs {' and '.join(missing)}. In fieldmark's folder, run: "
            + (f'pip install ".[{extra}]"' if extra else "pip install .")
        )
