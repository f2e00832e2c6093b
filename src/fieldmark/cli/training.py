"""`train` and `demo`."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import fieldmark
from fieldmark.cli import common
from fieldmark.cli.common import describe_scores, parse_settings
from fieldmark.errors import FieldmarkError

if TYPE_CHECKING:
    from fieldmark.runs.run import Run

Method = Annotated[
    str | None, Option(help="See `fieldmark methods`; or FILE.py:Class. Default: auto.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace another run in the folder.")]


def train(
    out: Annotated[Path, Option(help="The run folder.")],
    data: Annotated[
        Path | None, Argument(help="Class folders, a label table, or a benchmark's folder.")
    ] = None,
    method: Method = None,
    budget: Annotated[
        str | None, Option(help="How long auto may train, such as 90s or 1h. Default: 10m.")
    ] = None,
    backbone: common.Backbone = None,
    architecture: common.Architecture = None,
    size: common.Size = None,
    epochs: common.Epochs = None,
    batch_size: common.BatchSize = None,
    seed: common.Seed = None,
    shots: common.Shots = None,
    rate: common.Rate = None,
    recipe: common.RecipeName = None,
    config: common.ConfigFile = None,
    assignments: common.Assignments = None,
    device: common.Device = None,
    devices: Annotated[int | None, Option(help="Processes on this machine.")] = None,
    accumulate: Annotated[int | None, Option(help="Passes a batch, to save memory.")] = None,
    skip_unreadable: common.SkipUnreadable = False,
    overwrite: Overwrite = False,
    quiet: common.Quiet = False,
    as_json: common.AsJson = False,
) -> None:
    """Train a classifier. Run again, it resumes."""
    settings = parse_settings(
        assignments,
        data=data,
        budget=budget,
        method=method,
        backbone=backbone,
        architecture=architecture,
        size=size,
        epochs=epochs,
        batch_size=batch_size,
        seed=seed,
        shots=shots,
        rate=rate,
        recipe=recipe,
        device=device,
        devices=devices,
        accumulate=accumulate,
        skip_unreadable=skip_unreadable or None,
    )
    run = fieldmark.train(out=out, config=config, overwrite=overwrite, quiet=quiet, **settings)
    if _is_first_process():
        print(json.dumps(run.metrics) if as_json else _summary(run))


def demo(
    out: Annotated[Path, Option(help="The folder for the pictures and the run.")],
    method: Method = None,
    backbone: common.Backbone = None,
    assignments: common.Assignments = None,
    device: common.Device = None,
    overwrite: Overwrite = False,
    quiet: common.Quiet = False,
) -> None:
    """Draw a few look-alike classes, train on them and predict."""
    settings = parse_settings(assignments, method=method, backbone=backbone, device=device)
    if "data" in settings:
        raise FieldmarkError("The demo draws its own pictures. Use `fieldmark train` for yours.")
    run = fieldmark.demo(out, overwrite=overwrite, quiet=quiet, **settings)
    print(f"Pictures: {out / 'pictures'} (drawn, not photos)\n{_summary(run)}")


def _is_first_process() -> bool:
    import torch.distributed as dist

    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


def _summary(run: "Run") -> str:
    metrics = run.metrics
    lines = [
        f"{title}: {describe_scores(metrics[split], metrics['counts'][split])}"
        for split, title in (("val", "Validation"), ("test", "Test"))
        if metrics[split] is not None
    ]
    lines.append(f"Model: {run.model_path}")
    lines.append(f"Scores: {run.folder / 'metrics.json'}")
    if (report := run.folder / "report.html").exists():
        lines.append(f"Report: {report}")
    lines.append(f"Label photos with: fieldmark predict {shlex.quote(str(run.folder))} PHOTOS")
    return "\n".join(lines)
