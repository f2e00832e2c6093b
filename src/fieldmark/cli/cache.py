"""`cache`."""

import json
from typing import Annotated

from typer import Option

import fieldmark
from fieldmark.cli.common import AsJson


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete the stored features.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show where stored features lie and how much room they take."""
    store = fieldmark.cache(clear=clear)
    if as_json:
        print(json.dumps(store))
        return
    used, limit = (f"{store[key] / 2**20:,.0f} MB" for key in ("bytes", "max_bytes"))
    print(f"Folder: {store['folder']} (FIELDMARK_CACHE moves it)")
    print(f"Size: {used} in {store['entries']:,} entries; FIELDMARK_CACHE_MB limits it to {limit}")
