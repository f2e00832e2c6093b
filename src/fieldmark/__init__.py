"""Accurate classifiers for look-alike classes from a few labelled photos.

`__init__.pyi` lists the public API. Each name is imported on first use, since torch takes seconds.
"""

from importlib import import_module
from typing import Any

import lazy_loader

_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    return _import_name(name)
