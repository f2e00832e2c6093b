"""From what the user typed to a full set of settings: recipe, then config file, then flags."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fieldmark import options
from fieldmark.algorithms.base import Method
from fieldmark.algorithms.registry import find_method
from fieldmark.errors import FieldmarkError, suggest
from fieldmark.runs.config_file import read_config
from fieldmark.training.recipes import Recipe, named_recipe
from fieldmark.training.settings import Choices, Settings

_OPTIONS = "options."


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

    def resolve(self, weights_recipe: Recipe | None = None) -> Resolved:
        """The recipe of the weights is known only once they are loaded; a named one replaces it."""
        given = dict(self.given)
        recipe_name = _text(given.get("recipe"))
        recipe = named_recipe(recipe_name) if recipe_name else weights_recipe or Recipe({})
        chosen = given.pop("method", recipe.settings.get("method", Choices.method))
        name, method = find_method(chosen if isinstance(chosen, type) else str(chosen))

        preset, preset_options = _divide(recipe.values(name), name, method)
        typed, typed_options = _divide(given, name, method)
        method_options = options.fill(method.Options, preset_options | typed_options)
        values = {**preset, **method.overrides(method_options), **typed, "method": name}
        settings = options.fill(Settings, values)
        if settings.data:
            settings = replace(settings, data=str(Path(settings.data).expanduser().absolute()))
        return Resolved(settings=settings, method=method, options=method_options)


def merge(config: Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """One flat mapping of the config file's values and, over them, the flags."""
    typed = _flatten(flags)
    if config is None:
        return typed
    stored = _flatten(read_config(config))
    if isinstance(stored.get("data"), str):
        stored["data"] = config.parent / Path(stored["data"]).expanduser()
    is_switch = "method" in typed and "method" in stored and typed["method"] != stored["method"]
    if is_switch and find_method(typed["method"])[0] != find_method(str(stored["method"]))[0]:
        stored = {key: value for key, value in stored.items() if not key.startswith(_OPTIONS)}
    return {key: value for key, value in stored.items() if key not in typed} | typed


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
    setting_names = options.names(Settings)
    option_names = {each.lower(): each for each in options.names(method.Options)}
    settings, method_options = {}, {}
    for key, value in values.items():
        bare = key.removeprefix(_OPTIONS).removeprefix(f"{name.replace('-', '_')}.")
        if key in setting_names:
            settings[key] = value
        elif bare in option_names:
            method_options[option_names[bare]] = value
        elif bare in setting_names:
            raise FieldmarkError(f"{bare} is a run setting: put it above [options] in the config.")
        else:
            nearest = suggest(bare.rpartition(".")[2], [*setting_names, *option_names])
            raise FieldmarkError(
                f"Unknown option '{bare}' for {name}.{nearest} `fieldmark methods {name}` lists "
                "the method's options and the run settings."
            )
    return settings, method_options


def _text(value: Any) -> str | None:
    return None if str(value).strip().lower() == "none" else str(value)
