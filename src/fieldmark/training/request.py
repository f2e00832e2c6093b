"""From what the user typed to a full set of settings: recipe, then config file, then flags."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fieldmark import options
from fieldmark.algorithms.base import Method
from fieldmark.algorithms.registry import BUILT_IN, find_method
from fieldmark.errors import FieldmarkError, suggest
from fieldmark.runs.config_file import read_config
from fieldmark.runs.files import user_path
from fieldmark.training.recipes import Recipe, named_recipe
from fieldmark.training.settings import Choices, Settings

_OPTIONS = "options."
_FOLLOWS = {"size": ("decode_side",), "backbone": ("architecture", "interpolation")}


@dataclass(frozen=True, kw_only=True)
class Resolved:
    settings: Settings
    method: type[Method]
    options: Any


@dataclass(frozen=True, kw_only=True)
class Request:
    """The user's own words. They can cross to other processes, and `resolve` checks them."""

    given: Mapping[str, Any]
    out: Path
    overwrite: bool
    quiet: bool
    on_epoch: Callable[[dict[str, Any]], None] | None = None

    def resolve(self, weights_recipe: Recipe | None = None) -> Resolved:
        """The recipe of the weights is known only once they are loaded; a named one replaces it."""
        given = dict(self.given)
        named = _plain(given.get("recipe"))
        recipe = weights_recipe or Recipe({}) if named == "none" else named_recipe(named)
        usual = "auto" if "budget" in given else recipe.settings.get("method", Choices.method)
        chosen = given.pop("method", usual)
        name, method = find_method(chosen if isinstance(chosen, type) else str(chosen))

        preset, preset_options = _divide(recipe.values(name), name, method)
        typed, typed_options = _divide(given, name, method)
        method_options = options.parse_options(method.Options, preset_options | typed_options)
        values = {**preset, **method.overrides(method_options), **typed, "method": name}
        settings = options.parse_options(Settings, values)
        if settings.data:
            settings = replace(settings, data=str(user_path(settings.data).absolute()))
        return Resolved(settings=settings, method=method, options=method_options)


def merge(config: Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """One flat mapping of the config file's values and, over them, the flags."""
    typed = _flatten(flags)
    if config is None:
        return typed
    stored = _flatten(read_config(config))
    if isinstance(stored.get("data"), str):
        stored["data"] = config.parent / user_path(stored["data"])
    outdated = _outdated(stored, typed) | typed.keys()
    return {key: value for key, value in stored.items() if key not in outdated} | typed


def _outdated(stored: Mapping[str, Any], typed: Mapping[str, Any]) -> set[str]:
    """The config's keys that follow from a choice which a flag now changes."""

    def changes(key: str) -> bool:
        return key in stored and key in typed and _plain(stored[key]) != _plain(typed[key])

    if changes("recipe"):
        raise FieldmarkError(
            f"The config has recipe = {stored['recipe']}, and its values would override those of "
            f"{typed['recipe']}. Leave out --config or --recipe."
        )
    outdated = {key for choice, keys in _FOLLOWS.items() if changes(choice) for key in keys}
    planned = re.findall(r"(\w+)=", str(stored.get(f"{_OPTIONS}steps")))  # they would override
    if "budget" in typed or any(changes(key) or key in typed.keys() - stored for key in planned):
        outdated |= {f"{_OPTIONS}steps", f"{_OPTIONS}final_epochs"}
    if changes("method"):
        outdated |= {key for key in stored if key.startswith(_OPTIONS)}
        for name in BUILT_IN.keys() & {_plain(stored["method"]), _plain(typed["method"])}:
            method = find_method(name)[1]
            outdated |= method.overrides(method.Options()).keys()
    return outdated


def _plain(value: Any) -> str:
    """For comparing choices. A method of the user's own goes by its class's name."""
    name = value.__qualname__ if isinstance(value, type) else str(value).rpartition(":")[2]
    return options.normalise_name(name)


def _flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        name = prefix + key.strip().lower().replace("-", "_")
        entries = _flatten(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
        if twice := flat.keys() & entries.keys():
            raise FieldmarkError(f"Option {min(twice)} is given twice. Keep one.")
        flat |= entries
    return flat


def _divide(
    values: Mapping[str, Any], name: str, method: type[Method]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Run settings and method options. A later value replaces an earlier one."""
    setting_names = options.field_names(Settings)
    option_names = {each.lower(): each for each in options.field_names(method.Options)}
    if clashes := option_names.keys() & setting_names:
        raise FieldmarkError(f"{name}'s option '{min(clashes)}' is also a run setting. Rename it.")
    settings, method_options = {}, {}
    for key, value in values.items():
        bare = key.removeprefix(_OPTIONS).removeprefix(f"{name.replace('-', '_')}.")
        if key in setting_names:
            settings[key] = value
        elif bare in option_names:
            method_options[option_names[bare]] = value
        elif bare == "budget":
            raise FieldmarkError(f"--budget is for --method auto. For {name}, give --epochs.")
        elif bare in setting_names:
            raise FieldmarkError(f"{bare} is a run setting: put it above [options] in the config.")
        else:
            nearest = suggest(bare.rpartition(".")[2], [*setting_names, *option_names])
            nearest += " Another method's option needs its --method." * (name == "auto")
            raise FieldmarkError(
                f"Unknown option '{bare}' for {name}.{nearest} `fieldmark methods {name}` lists "
                "the method's options and the run settings."
            )
    return settings, method_options
