"""The `label` command."""

import shlex
import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fieldmark
from fieldmark.cli import common
from fieldmark.data.names import pluralise


def label(
    photos: Annotated[Path, Argument(help="A folder or table of photos. They are only read.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder that keeps the labels.")],
    classes: common.ClassList = None,
    labels: Annotated[
        Path | None, Option(metavar="TABLE", help="Labels that you have already.")
    ] = None,
    model: Annotated[
        Path | None, Option(help="A run or model file that gives the classes and first guesses.")
    ] = None,
    backbone: Annotated[
        str | None,
        Option(help="As for train. Default: dinov2-small, or with --classes siglip2-base."),
    ] = None,
    architecture: common.ArchitectureName = None,
    size: common.Size = None,
    boxes: common.Boxes = None,
    by: Annotated[
        str | None,
        Option(help="photo, or group: one label a specimen or burst. Default: a table's groups."),
    ] = None,
    host: common.Host = "127.0.0.1",
    port: common.Port = 7861,
    token: Annotated[
        str | None,
        Option(
            help="The secret in the page's link. Default: FIELDMARK_TOKEN, or else a random one "
            "if other machines can connect."
        ),
    ] = None,
    open_browser: Annotated[
        bool, Option("--browser/--no-browser", help="Open the page, on a desktop.")
    ] = True,
    device: common.Device = "auto",
) -> None:
    """Label photos in the browser, with a model that learns as you go."""
    arguments = common.call_arguments(locals())
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as for Ctrl-C
    try:
        status = fieldmark.label(**arguments)
    finally:
        signal.signal(signal.SIGTERM, handler)
    print(_summary(status, out))


def _summary(status: "fieldmark.LabellingStatus", out: Path) -> str:
    classes = sum(map(bool, status.counts.values()))
    lines = [f"Labelled: {status.labelled:,} of {status.total:,}, in {pluralise(classes, 'class')}"]
    if status.audit:
        lines.append(f"Audit: {status.audit}")
    lines.append("To go on labelling, run the same command again.")
    run = out / "run"  # where the page trains
    if classes > 1:
        command = ["fieldmark", "train", str(out / "labels.csv"), "--out", str(run)]
        lines.append(f"Train with: {shlex.join(command)}{' --overwrite' if run.exists() else ''}")
    if (run / "model.safetensors").exists():
        lines.append(f"Label photos with: fieldmark predict {shlex.quote(str(run))} PHOTOS")
    return "\n".join(lines)
