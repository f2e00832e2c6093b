"""`train` and `demo`."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import fieldmark
from fieldmark.cli.common import AsJson, Device, Quiet, SkipUnreadable, describe_scores
from fieldmark.errors import FieldmarkError

if TYPE_CHECKING:
    from fieldmark.runs.run import Run

Backbone = Annotated[
    str | None, Option(help="A timm name, dinov2-small (the default), -base, -large, or a file.")
]
Method = Annotated[
    str | None, Option(help="See `fieldmark methods`; or FILE.py:Class. Default: auto.")
]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any run setting or method option; repeatable."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace another run in the folder.")]

_NOT_SETTINGS = ("out", "config", "overwrite", "quiet")


def train(
    out: Annotated[Path, Option(help="The run folder.")],
    data: Annotated[
        Path | None, Argument(help="Class folders, a label table, or a benchmark's folder.")
    ] = None,
    method: Method = None,
    budget: Annotated[
        str | None, Option(help="How long auto may train, such as 90s or 1h. Default: 10m.")
    ] = None,
    backbone: Backbone = None,
    architecture: Annotated[
        str | None,
        Option(help="The model that a weights file is for: resnet50, simclr-resnet50, byol-..."),
    ] = None,
    size: Annotated[int | None, Option(help="The input's side in pixels.")] = None,
    epochs: Annotated[int | None, Option(help="Passes over the training photos.")] = None,
    batch_size: Annotated[int | None, Option(help="Photos in a step, over all devices.")] = None,
    seed: Annotated[int | None, Option(help="For the split, the order and the views.")] = None,
    shots: Annotated[int | None, Option(help="Photos a class, validation included.")] = None,
    rate: Annotated[float | None, Option(help="The share of training photos to keep.")] = None,
    recipe: Annotated[str | None, Option(help="protoreg-paper, concept-tuning-paper...")] = None,
    config: Annotated[Path | None, Option(help="A TOML file, such as RUN/config.toml.")] = None,
    assignments: Assignments = None,
    device: Device = None,
    devices: Annotated[int | None, Option(help="Processes on this machine.")] = None,
    accumulate: Annotated[int | None, Option(help="Passes a batch, to save memory.")] = None,
    skip_unreadable: SkipUnreadable = False,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Train a classifier. Run again, it resumes."""
    settings = _settings(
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
    backbone: Backbone = None,
    assignments: Assignments = None,
    device: Device = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Draw a few look-alike classes, train on them and predict."""
    settings = _settings(assignments, method=method, backbone=backbone, device=device)
    if "data" in settings:
        raise FieldmarkError("The demo draws its own pictures. Use `fieldmark train` for yours.")
    run = fieldmark.demo(out, overwrite=overwrite, quiet=quiet, **settings)
    print(f"Pictures: {out / 'pictures'} (drawn, not photos)\n{_summary(run)}")


def _settings(assignments: list[str] | None, **flags: Any) -> dict[str, Any]:
    given = {name: value for name, value in flags.items() if value is not None}
    assigned = {}
    for assignment in assignments or ():
        key, equals, value = assignment.partition("=")
        key = key.strip().lower().replace("-", "_")
        if not (key and equals):
            raise FieldmarkError(f"--set takes KEY=VALUE, such as lr=0.001, not '{assignment}'.")
        if key in _NOT_SETTINGS:
            raise FieldmarkError(f"Give {key} as --{key}, not through --set.")
        if key == "on_epoch":
            raise FieldmarkError("on_epoch takes a function, so it is for Python only.")
        if key in given:
            raise FieldmarkError(f"{key} is given both directly and through --set. Keep one.")
        assigned[key] = value.strip()
    return given | assigned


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
