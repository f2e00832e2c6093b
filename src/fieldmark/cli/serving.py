"""`serve`."""

from typing import Annotated

from typer import Option

import fieldmark
from fieldmark.cli.common import Device
from fieldmark.cli.predicting import ModelPath


def serve(
    model: ModelPath,
    host: Annotated[
        str, Option(help="The address to listen on; 0.0.0.0 lets in other machines.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any free port.")] = 7860,
    max_upload_mb: Annotated[float, Option(help="The largest photo accepted.")] = 25,
    device: Device = None,
) -> None:
    """Run a page to drop photos on, and POST /predict for programs, until Ctrl-C."""
    fieldmark.serve(
        model, host=host, port=port, max_upload_mb=max_upload_mb, device=device or "auto"
    )


COMMANDS = (serve,)
