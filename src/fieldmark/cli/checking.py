"""`check`."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import fieldmark
from fieldmark.cli.common import AsJson, Device, Quiet

_SHOWN = 10  # findings of a kind


def check(
    data: Annotated[Path, Argument(help="Labelled photos, in any layout that train reads.")],
    doubts: Annotated[bool, Option(help="Look for label issues: the slow part.")] = True,
    page: Annotated[Path | None, Option(help="Also write this HTML file, with pictures.")] = None,
    backbone: Annotated[
        str | None, Option(help="The model that doubts labels; dinov2-small by default.")
    ] = None,
    architecture: Annotated[
        str | None, Option(help="The model that a weights file is for.")
    ] = None,
    size: Annotated[int | None, Option(help="That model's input side, in pixels.")] = None,
    image_column: Annotated[str | None, Option(help="A table's column of photos.")] = None,
    label_column: Annotated[str | None, Option(help="A table's column of labels.")] = None,
    device: Device = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Show what was read and what is wrong with it, without training."""
    result = fieldmark.check(
        data,
        doubts=doubts,
        page=page,
        backbone=backbone,
        architecture=architecture,
        size=size,
        device=device or "auto",
        image_column=image_column,
        label_column=label_column,
        quiet=quiet,
    )
    print(json.dumps(result) if as_json else "\n".join(_lines(result)))


def _lines(result: Mapping[str, Any]) -> Iterator[str]:
    from fieldmark.checking.findings import KINDS
    from fieldmark.data.names import pluralise

    counts = result["counts"]
    yield (
        f"{result['root']}: {result['layout']}, {pluralise(len(result['classes']), 'class')}; "
        f"{counts['train']:,} training, {counts['val']:,} validation and {counts['test']:,} "
        "test photos."
    )
    yield from (f"Note: {note}" for note in result["notes"])
    for kind, title in KINDS.items():
        if messages := [each["message"] for each in result["findings"] if each["kind"] == kind]:
            yield f"\n{title} ({len(messages):,})"
            yield from (f"  {message}" for message in messages[:_SHOWN])
            if len(messages) > _SHOWN:
                yield f"  And {len(messages) - _SHOWN:,} more, which --json lists."
    if not result["findings"]:
        yield "No findings."


COMMANDS = (check,)
