"""`fieldmark.methods`."""

from typing import Any

from fieldmark.algorithms.base import Method
from fieldmark.algorithms.registry import find_method, method_locations
from fieldmark.config.auto import AUTO, AutoOptions, is_auto
from fieldmark.options import describe


def methods(*only: str | type[Method]) -> list[dict[str, Any]]:
    """Describe the training methods.

    Args:
        *only: Names, FILE.py:Class or classes. By default, all that are built in or installed.

    Returns:
        For each, its `name`, `summary`, `options`, search `space`, and `needs` of the backbone.

    Example:
        >>> fieldmark.methods("bss")[0]["options"]["weight"]["default"]
        0.001
    """
    listed = []
    for each in only or dict.fromkeys([AUTO, *method_locations()]):
        name, method = (AUTO, None) if is_auto(each) else find_method(each)
        listed.append(
            {
                "name": name,
                "summary": ((method or AutoOptions).__doc__ or "").strip().partition("\n")[0],
                "options": describe(method.Options if method else AutoOptions),
                "space": {k: list(values) for k, values in method.space.items()} if method else {},
                "needs": list(method.needs) if method else [],
            }
        )
    return listed
