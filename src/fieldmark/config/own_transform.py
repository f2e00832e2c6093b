"""The setting `transform`. It holds a location, so that config.toml can repeat the run."""

import sys
from functools import reduce
from pathlib import Path
from typing import Any

from fieldmark.algorithms.registry import absolute_location, load_object
from fieldmark.data.transforms import Transform
from fieldmark.errors import FieldmarkError


def transform_location(given: Any) -> Any:
    """FILE.py:NAME or module:NAME for text or a function. The settings judge any other value."""
    if not callable(given):
        return absolute_location(given) if isinstance(given, str) else given
    module, name = getattr(given, "__module__", ""), getattr(given, "__qualname__", "")
    owner = sys.modules.get(module)
    if reduce(lambda found, part: getattr(found, part, None), name.split("."), owner) is not given:
        raise FieldmarkError(
            "The transform needs a name by which config.toml can find it again. Give a function "
            "that is defined at the top of a module, or name the object, as in "
            'transform="augment.py:jitter" or transform="__main__:jitter".'
        )
    return f"{module}:{name}"


def load_transform(location: str) -> Transform:
    if ":" not in location:
        raise FieldmarkError(f"Give transform as FILE.py:NAME or module:NAME, not '{location}'.")
    transform = load_object(location, "transform")
    if isinstance(transform, type) or not callable(transform):
        raise FieldmarkError(
            f"The transform {location} must be a function or a callable object, such as "
            "v2.ColorJitter(0.4), that takes a PIL image and returns one."
        )
    return transform


def transform_file(location: str) -> Path | None:
    """The file that defines a loaded transform; None in a notebook."""
    source = location.rpartition(":")[0]
    file = source if source.endswith(".py") else getattr(sys.modules.get(source), "__file__", None)
    return Path(file) if file and Path(file).is_file() else None
