"""Options are frozen dataclasses beside their owner; this fills them from text or TOML."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from os import PathLike, fspath
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from fieldmark.errors import FieldmarkError, suggest

T = TypeVar("T")

_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}
_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def option(
    default: T,
    help: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    choices: Collection[str] | None = None,
    legacy: Any = dataclasses.MISSING,
) -> T:
    """Declare a field of a method's options dataclass.

    Args:
        default: Its value if the user gives none.
        help: The text that `fieldmark methods` shows.
        at_least: The lowest number allowed. `above`, `at_most` and `below` are the other bounds.
        choices: The names allowed for text, where a `Literal` type cannot list them.
        legacy: For an option that is added later, the value that behaves as before. Runs and
            studies from before it existed then still count as the same.

    Returns:
        A dataclass field.

    Example:
        >>> weight: float = option(1.0, "the strength of the term", at_least=0)
    """
    bounds = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    given = {words: bound for words, bound in bounds.items() if bound is not None}
    metadata: dict[str, Any] = {"help": help, "bounds": given, "choices": choices}
    if legacy is not dataclasses.MISSING:
        metadata["legacy"] = legacy
    return dataclasses.field(default=default, metadata=metadata)


def field_names(kind: type[Any]) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def normalise_name(typed: str) -> str:
    """A method's or recipe's name, however it was typed."""
    return typed.strip().lower().replace("_", "-")


def parse_options(kind: type[T], values: Mapping[str, object]) -> T:
    """Build `kind` from loosely typed values, or say which one is wrong."""
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    hints = _type_hints(kind)
    typed = {}
    for name, value in values.items():
        if name not in fields:
            raise FieldmarkError(f"Unknown option '{name}'.{suggest(name, fields)}")
        try:
            typed[name] = _convert(value, hints[name])
        except (ValueError, OverflowError):
            expected = _describe_type(hints[name])
            raise FieldmarkError(f"Option {name} must be {expected}, not {value!r}.") from None
        _check_bounds(name, typed[name], fields[name].metadata.get("bounds", {}))
    try:
        return kind(**typed)
    except (ValueError, TypeError) as error:  # the dataclass's own checks; a missing field
        raise FieldmarkError(str(error)) from None


def describe(kind: type[Any]) -> dict[str, dict[str, Any]]:
    """Each option's default, type and help."""
    hints = _type_hints(kind)
    return {
        field.name: {
            "default": None if field.default is dataclasses.MISSING else field.default,
            "type": _describe_type(hints[field.name]),
            "help": field.metadata.get("help", ""),
        }
        for field in dataclasses.fields(kind)
    }


def _type_hints(kind: type[Any]) -> dict[str, Any]:
    """Each field's type. That of a field with `choices` is a Literal of them."""
    hints = get_type_hints(kind)
    for field in dataclasses.fields(kind):
        if choices := field.metadata.get("choices"):
            literal: Any = Literal.__getitem__(tuple(choices))
            hints[field.name] = literal | None if field.default is None else literal
    return hints


def _convert(value: Any, hint: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    word = str(value).strip().lower()
    if origin in (Union, UnionType):
        if NoneType in arguments and word == "none":
            return None
        for member in arguments:
            try:
                return _convert(value, member)
            except ValueError:
                continue
    elif origin is Literal:
        for choice in arguments:
            if word.replace("_", "-") == str(choice).lower().replace("_", "-"):
                return choice
    elif origin is tuple:
        items = value.strip("[]() ").split(",") if isinstance(value, str) else value
        if isinstance(items, list | tuple):
            items = [item for item in items if item != ""]
            kinds = arguments[:1] * len(items) if arguments[-1] is ... else arguments
            return tuple(_convert(item, kind) for item, kind in zip(items, kinds, strict=True))
    elif hint is bool and word in _TRUTH:
        return _TRUTH[word]
    elif hint is str and isinstance(value, str | PathLike):
        return fspath(value)
    elif hint in (int, float) and isinstance(value, str | Real) and not isinstance(value, bool):
        number = float(value)
        if hint is float and not math.isnan(number):
            return number
        if hint is int and number.is_integer():
            return int(value) if isinstance(value, Integral) else int(number)
    raise ValueError(value)


def _describe_type(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return " or ".join(_describe_type(member) for member in arguments)
    if origin is Literal:
        return " or ".join(repr(choice) for choice in arguments)
    if origin is tuple:
        count = "" if arguments[-1] is ... else f"{len(arguments)} "
        return f"a list of {count}values, each {_describe_type(arguments[0])}"
    return "none" if hint is NoneType else _WORDS.get(hint, str(hint))


def _check_bounds(name: str, value: Any, bounds: Mapping[str, float]) -> None:
    for number in value if isinstance(value, tuple) else (value,):
        if not isinstance(number, int | float):
            continue
        inside = (
            bounds.get("at least", number) <= number <= bounds.get("at most", number)
            and ("above" not in bounds or number > bounds["above"])
            and ("below" not in bounds or number < bounds["below"])
        )
        if not inside:
            allowed = " and ".join(f"{words} {bound:,}" for words, bound in bounds.items())
            raise FieldmarkError(f"Option {name} must be {allowed}, not {number}.")
