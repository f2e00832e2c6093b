"""`explain`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fieldmark
from fieldmark.cli.common import AsJson, Device, Quiet
from fieldmark.cli.predicting import ModelPath


def explain(
    model: ModelPath,
    paths: Annotated[list[Path], Argument(help="Photos, and folders of them.")],
    out: Annotated[Path, Option(help="The page to write.")] = Path("explanation.html"),
    device: Device = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Show where the evidence for a photo's label lies, and what sets it apart from the next."""
    for found in fieldmark.explain(model, paths, out=out, device=device or "auto", quiet=quiet):
        if as_json:
            print(json.dumps(found.to_dict()))
        else:
            first, second = (
                f"{guess['label']}\t{guess['confidence']:.1%}" for guess in found.prediction.top[:2]
            )
            print(f"{found.prediction.path}\t{first}\tthen {second}")
    if not as_json:
        print(f"Page: {out}")


COMMANDS = (explain,)
