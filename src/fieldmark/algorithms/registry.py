"""From a method's name to its class: ours, an installed package's, or one in the user's file."""

import hashlib
import importlib.util
import pkgutil
import sys
from dataclasses import is_dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from fieldmark import options
from fieldmark.algorithms.base import Method
from fieldmark.errors import FieldmarkError, suggest

ENTRY_POINT_GROUP = "fieldmark.methods"

BUILT_IN = {
    "ce": "CE",
    "scratch": "Scratch",
    "probe": "Probe",
    "lp-ft": "LPFT",
    "protoreg": "ProtoReg",
    "protoreg-lp": "ProtoRegLP",
    "concept-tuning": "ConceptTuning",
    "concept-tuning-rare": "ConceptTuningRare",
    "l2-sp": "L2SP",
    "delta": "Delta",
    "bss": "BSS",
    "stochnorm": "StochNorm",
    "co-tuning": "CoTuning",
    "regsl": "RegSL",
    "bi-tuning": "BiTuning",
    "core-tuning": "CoreTuning",
    "robust-ft": "RobustFT",
    "dr-tune": "DRTune",
}
_BUILT_IN_LOCATIONS = {
    name: f"fieldmark.algorithms.{name.replace('-', '_')}:{class_name}"
    for name, class_name in BUILT_IN.items()
}
_WITHOUT_LORA = {
    "scratch": "starts from random weights, which LoRA would keep",
    "probe": "trains no weight of the backbone",
    "l2-sp": "penalises the distance of whole weights, and would see only LoRA's factors",
    "regsl": "projects whole weights, which LoRA keeps frozen",
}


def lora_conflict(method: type[Method]) -> str | None:
    """Why the method, or the built-in one that it extends, cannot work with LoRA, if it cannot."""
    for name, reason in _WITHOUT_LORA.items():
        if issubclass(method, find_method(name)[1]):
            return reason
    return None


def find_method(method: str | type[Method]) -> tuple[str, type[Method]]:
    """The name to record, and the class, for NAME, FILE.py:Class, module:Class or a class."""
    if isinstance(method, type):
        name, kind = f"{method.__module__}:{method.__qualname__}", method
    elif ":" in (method := str(method)):
        name = absolute_location(method)
        kind = load_object(name, "method")
    else:
        name = options.normalise_name(method)
        # Entry points are slow to list.
        locations = _BUILT_IN_LOCATIONS if name in BUILT_IN else method_locations()
        if name not in locations:
            raise FieldmarkError(
                f"Unknown method '{method}'.{suggest(name, ['auto', *locations])} `fieldmark "
                "methods` lists them; give your own as FILE.py:ClassName."
            )
        kind = load_object(locations[name], "method")
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise FieldmarkError(f"{name} is not a method: it must be a subclass of fieldmark.Method.")
    if not is_dataclass(kind.Options):
        raise FieldmarkError(f"The Options of {name} must be a dataclass: add @dataclass to it.")
    return name, kind


def method_locations() -> dict[str, str]:
    """Where each built-in or installed method is, by its name."""
    locations = dict(_BUILT_IN_LOCATIONS)
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        locations.setdefault(options.normalise_name(entry.name), entry.value)
    return locations


def absolute_location(location: str) -> str:
    """FILE.py:NAME or module:NAME, independent of the working folder."""
    source, _, attribute = location.rpartition(":")
    return f"{Path(source).resolve()}:{attribute}" if source.endswith(".py") else location


def load_object(location: str, what: str) -> Any:
    """Import FILE.py:NAME or module:NAME. `what` is its noun in an error's message."""
    source, _, attribute = location.rpartition(":")
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else source
        return pkgutil.resolve_name(f"{module}:{attribute}")
    except (ImportError, AttributeError, OSError, SyntaxError, ValueError) as error:
        raise FieldmarkError(f"Cannot load the {what} {location}: {error}.") from error


def _import_file(path: Path) -> str:
    """Import a file under a name of its own, anew if it has changed; return that name."""
    name = f"fieldmark_method_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses look it up there
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return name
