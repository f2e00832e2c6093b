"""Accurate classifiers for look-alike classes from a few labelled photos.

The names in `__all__` are the public API. Each is imported on first use, since torch takes seconds.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fieldmark.algorithms.base import Batch, Method, Task
    from fieldmark.checking.api import check
    from fieldmark.config.listing import methods
    from fieldmark.errors import FieldmarkError
    from fieldmark.experiments.api import compare, tune
    from fieldmark.experiments.reproduction.api import reproduce
    from fieldmark.features.store import cache
    from fieldmark.inference.adding import add
    from fieldmark.inference.exporting import export
    from fieldmark.inference.model import Model, load, predict
    from fieldmark.inference.predictions import Failure, Prediction
    from fieldmark.inference.scoring import evaluate
    from fieldmark.models.net import Net
    from fieldmark.options import option
    from fieldmark.parts.class_queue import ClassQueue
    from fieldmark.parts.patch_matcher import PatchMatcher
    from fieldmark.parts.prototypes import PrototypeBank, protoreg_loss
    from fieldmark.progress import Callback
    from fieldmark.reporting.explanation import explain
    from fieldmark.reporting.full_report import report
    from fieldmark.runs.run import Run
    from fieldmark.training.api import train
    from fieldmark.training.demo import demo
    from fieldmark.web.server import serve

__all__ = [
    "Batch",
    "Callback",
    "ClassQueue",
    "Failure",
    "FieldmarkError",
    "Method",
    "Model",
    "Net",
    "PatchMatcher",
    "Prediction",
    "PrototypeBank",
    "Run",
    "Task",
    "add",
    "cache",
    "check",
    "compare",
    "demo",
    "evaluate",
    "explain",
    "export",
    "load",
    "methods",
    "option",
    "predict",
    "protoreg_loss",
    "report",
    "reproduce",
    "serve",
    "train",
    "tune",
]

_HOMES = {
    "algorithms.base": ("Batch", "Method", "Task"),
    "config.listing": ("methods",),
    "web.server": ("serve",),
    "checking.api": ("check",),
    "experiments.api": ("compare", "tune"),
    "experiments.reproduction.api": ("reproduce",),
    "inference.adding": ("add",),
    "inference.exporting": ("export",),
    "reporting.explanation": ("explain",),
    "reporting.full_report": ("report",),
    "errors": ("FieldmarkError",),
    "inference.model": ("Model", "load", "predict"),
    "inference.predictions": ("Failure", "Prediction"),
    "inference.scoring": ("evaluate",),
    "models.net": ("Net",),
    "options": ("option",),
    "parts.class_queue": ("ClassQueue",),
    "parts.patch_matcher": ("PatchMatcher",),
    "parts.prototypes": ("PrototypeBank", "protoreg_loss"),
    "runs.run": ("Run",),
    "features.store": ("cache",),
    "progress": ("Callback",),
    "training.api": ("train",),
    "training.demo": ("demo",),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
