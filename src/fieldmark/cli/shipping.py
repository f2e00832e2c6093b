"""`add` and `export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fieldmark
from fieldmark.cli.common import Device, Quiet, SkipUnreadable
from fieldmark.cli.predicting import Coverage, ImageColumn, LabelColumn, ModelPath, UnknownRate


def add(
    model: ModelPath,
    data: Annotated[Path, Argument(help="Photos of the new classes, as train reads them.")],
    out: Annotated[Path, Option(help="A new .safetensors file, or a new folder for one.")],
    image_column: ImageColumn = None,
    label_column: LabelColumn = None,
    skip_unreadable: SkipUnreadable = False,
    device: Device = None,
    quiet: Quiet = False,
) -> None:
    """Teach a copy of a model new classes from a few photos, without its training data."""
    written = fieldmark.add(
        model,
        data,
        out,
        image_column=image_column,
        label_column=label_column,
        skip_unreadable=skip_unreadable,
        device=device or "auto",
        quiet=quiet,
    )
    print(written)


def export(
    model: ModelPath,
    onnx: Annotated[Path | None, Option(help="Write the classifier as this ONNX file.")] = None,
    timm: Annotated[Path | None, Option(help="Write the backbone as this timm folder.")] = None,
    coverage: Coverage = 0.9,
    unknown_rate: UnknownRate = 0.05,
    quiet: Quiet = False,
) -> None:
    """Write a model for other runtimes, checked against PyTorch."""
    written = fieldmark.export(
        model, onnx=onnx, timm=timm, coverage=coverage, unknown_rate=unknown_rate, quiet=quiet
    )
    print(*written, sep="\n")


COMMANDS = (add, export)
