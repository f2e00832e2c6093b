"""`methods`."""

import json
from typing import Annotated, Any

from typer import Argument

import fieldmark
from fieldmark.cli.common import AsJson


def methods(
    name: Annotated[
        str | None, Argument(help="Show this method, or FILE.py:Class, in full.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List every method, its options and what it needs."""
    listed = fieldmark.methods() if name is None else fieldmark.methods(name)
    if as_json:
        print(json.dumps(listed))
        return
    for method in listed:
        print(f"{method['name']}: {method['summary']}")
        if method["needs"]:
            print(f"    needs a backbone with: {', '.join(method['needs'])}")
        if name is None and method["options"]:
            print(f"    options: {', '.join(method['options'])}")
    if name is None:
        print("\n`fieldmark methods NAME` explains the options.")
        return
    from fieldmark.config.settings import SECTIONS
    from fieldmark.options import describe

    _print_options("Options, given as --set KEY=VALUE", listed[0]["options"])
    settings = {name: about for kind in SECTIONS.values() for name, about in describe(kind).items()}
    _print_options("Run settings, likewise; a recipe changes some defaults", settings)


def _print_options(title: str, options: dict[str, dict[str, Any]]) -> None:
    if options:
        print(f"\n{title}:")
    for name, about in options.items():
        print(f"  {name} = {about['default']}  ({about['type']})\n      {about['help']}")
