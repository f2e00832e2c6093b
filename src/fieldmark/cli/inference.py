"""The commands that ship a model: `add`, `export` and `serve`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fieldmark
from fieldmark.cli import common
from fieldmark.cli.common import call_arguments


def add(
    model: common.ModelPath,
    out: Annotated[Path, Option(help="A new .safetensors file, or a new folder for one.")],
    data: Annotated[
        Path | None, Argument(help="Photos of the new classes, as train reads them.")
    ] = None,
    classes: common.ClassList = None,
    margin: Annotated[
        float | None,
        Option(help="By how many logits a new class must win. Default: 1; 2 if fine-tuned."),
    ] = None,
    image_column: common.ImageColumn = None,
    label_column: common.LabelColumn = None,
    images: common.Images = None,
    class_level: common.ClassLevel = None,
    boxes: common.Boxes = None,
    skip_unreadable: common.SkipUnreadable = False,
    device: common.Device = "auto",
    quiet: common.Quiet = False,
) -> None:
    """Teach a copy of a model new classes from photos or names, without its training data."""
    print(fieldmark.add(**call_arguments(locals())))


def export(
    model: common.ModelPath,
    onnx: Annotated[Path | None, Option(help="Write the classifier as this ONNX file.")] = None,
    timm: Annotated[Path | None, Option(help="Write the backbone as this timm folder.")] = None,
    int8: Annotated[
        Path | None,
        Option(metavar="PHOTOS", help="Give the ONNX file 8-bit weights, checked on these photos."),
    ] = None,
    coverage: common.Coverage = 0.9,
    unknown_rate: common.UnknownRate = 0.05,
    quiet: common.Quiet = False,
) -> None:
    """Write a model for other runtimes, checked against PyTorch."""
    print(*fieldmark.export(**call_arguments(locals())), sep="\n")


def serve(
    model: common.ModelPath,
    host: common.Host = "127.0.0.1",
    port: common.Port = 7860,
    max_upload_mb: Annotated[float, Option(help="The largest photo accepted.")] = 25,
    device: common.Device = "auto",
) -> None:
    """Run a page to drop photos on, and POST /predict for programs, until Ctrl-C."""
    fieldmark.serve(**call_arguments(locals()))
