"""`report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fieldmark
from fieldmark.cli.common import Device, Quiet


def report(
    runs: Annotated[
        list[Path], Argument(help="Finished runs. The others are set against the first.")
    ],
    out: Annotated[
        Path | None,
        Option(
            help="An .html file, or a folder for report.html. By default the first run's "
            "report.html, or its comparison.html for several runs."
        ),
    ] = None,
    figures: Annotated[
        str | None, Option(help="Also save each figure beside the page, as pdf or svg.")
    ] = None,
    split: Annotated[str | None, Option(help="test or val; by default test, else val.")] = None,
    saved_only: Annotated[
        bool, Option("--saved-only", help="Leave out the analyses that run a model.")
    ] = False,
    device: Device = None,
    quiet: Quiet = False,
) -> None:
    """Analyse one run, or several side by side, on one page."""
    page = fieldmark.report(
        runs,
        out,
        figures=figures,
        split=split,
        saved_only=saved_only,
        device=device or "auto",
        quiet=quiet,
    )
    print(page)


COMMANDS = (report,)
