"""What the user gave, from flags and a config file, as one flat mapping."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from fieldmark.algorithms.registry import BUILT_IN, find_method
from fieldmark.config.auto import AUTO, AUTO_DEFAULTS
from fieldmark.config.settings import LORA_SETTINGS, SECTIONS
from fieldmark.errors import FieldmarkError, suggest
from fieldmark.models.cards import default_recipe
from fieldmark.options import field_names, normalise_name
from fieldmark.runs.config_file import read_config
from fieldmark.runs.files import user_path
from fieldmark.runs.plan import Plan

SETTINGS = {field.name: field for section in SECTIONS.values() for field in fields(section)}
_OPTIONS = "options."
_DERIVED = {"size": ("decode_side",), "backbone": ("architecture", "interpolation")}


def merge_overrides(config: Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The config file's values and, over them, the flags. A flag that is None is not given."""
    given = _flatten({name: value for name, value in flags.items() if value is not None})
    if config is None:
        return given
    stored = _flatten(read_config(config))
    if stored.get("data") and isinstance(stored["data"], str):
        stored["data"] = config.parent / user_path(stored["data"])
    for key in ("classes", "images", "taxonomy", "boxes"):
        words = ("none", "auto", "off") if key == "boxes" else ("none",)
        if isinstance(path := stored.get(key), str) and path.lower() not in words:
            stored[key] = config.parent / user_path(path)
    outdated = _outdated(stored, given) | given.keys()
    return {key: value for key, value in stored.items() if key not in outdated} | given


def split_overrides(
    values: Mapping[str, Any], method: str, options: type[Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Run settings and the method's options, by their bare names. A later value wins.

    An option may be given as KEY, options.KEY or METHOD.KEY.
    """
    option_names = {name.lower(): name for name in field_names(options)}
    # A setting that was added later gives way, so that it breaks no method written before it.
    for name in sorted(option_names.keys() & SETTINGS.keys()):
        if "legacy" not in SETTINGS[name].metadata:
            raise FieldmarkError(f"{method}'s option '{name}' is also a run setting. Rename it.")
    settings, method_options = {}, {}
    for key, value in values.items():
        name = key.removeprefix(_OPTIONS).removeprefix(f"{method.replace('-', '_')}.")
        if name.lower() in option_names:
            method_options[option_names[name.lower()]] = value
        elif key in SETTINGS:
            settings[key] = value
        elif name == "budget":
            raise FieldmarkError(f"--budget is for --method auto. For {method}, give --epochs.")
        elif name in SETTINGS:
            raise FieldmarkError(f"{name} is a run setting: put it above [options] in the config.")
        else:
            hint = suggest(name.rpartition(".")[2], [*SETTINGS, *option_names])
            if method == AUTO:
                hint += " Another method's option needs its --method."
            raise FieldmarkError(
                f"Unknown option '{name}' for {method}.{hint} `fieldmark methods {method}` lists "
                "the method's options and the run settings."
            )
    return settings, method_options


def _outdated(stored: Mapping[str, Any], given: Mapping[str, Any]) -> set[str]:
    """The config's keys that follow from a choice which a flag now changes."""

    def changes(key: str) -> bool:
        return key in stored and key in given and _spelling(stored[key]) != _spelling(given[key])

    if changes("recipe"):
        raise FieldmarkError(
            f"The config has recipe = {stored['recipe']}, and its values would override those of "
            f"{given['recipe']}. Leave out --config or --recipe."
        )
    outdated = {key for choice, keys in _DERIVED.items() if changes(choice) for key in keys}
    # A stored plan's stages would override these flags, so it is planned anew.
    steps = stored.get(f"{_OPTIONS}steps", [])
    plan = Plan.from_steps(map(str, steps if isinstance(steps, list) else [steps]))
    planned = {key for stage in plan.stages for key in stage.settings} & given.keys()
    if given.keys() & {"budget", "backbones"} or any(
        k not in stored or changes(k) for k in planned
    ):
        outdated |= {f"{_OPTIONS}steps", f"{_OPTIONS}final_epochs"}
        if plan.stages:  # then the cut is the clock's
            outdated.add(f"{_OPTIONS}max_photos")
    if "lora" in (_spelling(stored.get("adapter")), _spelling(given.get("adapter"))) and (
        changes("adapter")
    ):
        outdated |= {"lr", *LORA_SETTINGS}
    if "backbones" in given or changes("backbone"):
        outdated.add(f"{_OPTIONS}members")
    if "backbones" in given and "backbone" in stored:  # which would settle the race
        outdated |= {"backbone", *_DERIVED["backbone"]}
        for is_transformer in (True, False):
            recipe = default_recipe(str(stored["backbone"]), is_transformer)
            outdated |= {key for key in recipe if stored.get(key) == recipe[key]}
    if changes("method"):
        outdated |= {key for key in stored if key.startswith(_OPTIONS)}
        names = {_spelling(stored["method"]), _spelling(given["method"])}
        if AUTO in names:
            outdated |= AUTO_DEFAULTS.keys()
        for _, method in map(find_method, BUILT_IN.keys() & names):
            outdated |= method.overrides(method.Options()).keys()
    return outdated


def _spelling(value: Any) -> str:
    """For comparing choices. A method of the user's own goes by its class's name."""
    name = value.__qualname__ if isinstance(value, type) else str(value).rpartition(":")[2]
    return normalise_name(name)


def _flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        name = prefix + key.strip().lower().replace("-", "_")
        entries = _flatten(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
        if twice := flat.keys() & entries.keys():
            raise FieldmarkError(f"Option {min(twice)} is given twice. Keep one.")
        flat |= entries
    return flat
