"""What several commands share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fieldmark.errors import FieldmarkError

Coverage = Annotated[float, Option(help="How often the candidates should hold the true class.")]
UnknownRate = Annotated[
    float, Option(help="How often a photo of a known class may be flagged as unknown; 0: never.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON only.")]
Device = Annotated[str, Option(help="auto, cpu, mps, cuda or cuda:N.")]
Quiet = Annotated[bool, Option("--quiet", help="Print no progress or notes.")]
SkipUnreadable = Annotated[
    bool, Option("--skip-unreadable", help="Go on without photos that cannot be read.")
]
ModelPath = Annotated[Path, Argument(help="A run folder or its model.safetensors.")]
ImageColumn = Annotated[str | None, Option(help="A table's column of photos.")]
LabelColumn = Annotated[str | None, Option(help="A table's column of labels.")]
Images = Annotated[
    Path | None, Option(metavar="DIR", help="The folder of a table's photos, if it is elsewhere.")
]
ClassLevel = Annotated[
    str | None,
    Option(help="Which of nested folders are the classes: top, or leaf for each photo's own."),
]
Boxes = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="Crop to the boxes of a MegaDetector or COCO file, YOLO's folder or a table. "
        "off: ignore the boxes that the data has.",
    ),
]
ClassList = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="Class names, one a line, or a table with label and description. They need no photos.",
    ),
]
Host = Annotated[str, Option(help="The address to listen on; 0.0.0.0 lets in other machines.")]
Port = Annotated[int, Option(help="0 takes any free port.")]

# The flags of the commands that train.
TrainingDevice = Annotated[str | None, Option(help="auto (the default), cpu, mps, cuda or cuda:N.")]
BackboneName = Annotated[
    str | None,
    Option(
        help="dinov2-small, dinov2-base, siglip2-base, dinov3-small, a timm name, "
        "hf-hub:OWNER/NAME, local-dir:FOLDER, an earlier run, or a weights file. Default: "
        "dinov2-small, but train's auto chooses one."
    ),
]
ArchitectureName = Annotated[
    str | None,
    Option(help="The model that a weights file is for: resnet50, simclr-resnet50, byol-..."),
]
Size = Annotated[int | None, Option(help="The input's side in pixels.")]
Epochs = Annotated[int | None, Option(help="Passes over the training photos.")]
BatchSize = Annotated[int | None, Option(help="Photos in a step, over all devices.")]
Seed = Annotated[int | None, Option(help="For the split, the order and the views.")]
Seeds = Annotated[int, Option(help="How many: each draws its own split and order.")]
Shots = Annotated[int | None, Option(help="Photos a class, validation included.")]
Rate = Annotated[float | None, Option(help="The share of training photos to keep.")]
RecipeName = Annotated[str | None, Option(help="protoreg-paper, concept-tuning-paper...")]
ConfigFile = Annotated[Path | None, Option(help="A TOML file, such as RUN/config.toml.")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any run setting or method option; repeatable."),
]
Ray = Annotated[
    str | None, Option(metavar="ADDRESS", help="Train on this Ray cluster: auto or HOST:PORT.")
]
DryRun = Annotated[
    bool, Option("--dry-run", help="Count the work that is left, and estimate its time.")
]


def call_arguments(parameters: Mapping[str, Any], **changed: Any) -> dict[str, Any]:
    """The public function's arguments, from a command's `locals()` and each KEY=VALUE of `--set`.

    A command's parameters have the function's names. One that is None is left to its default.
    """
    given = {name: value for name, value in {**parameters, **changed}.items() if value is not None}
    given.pop("as_json", None)
    assignments = given.pop("assignments", ())
    assigned = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        key = key.strip().lower().replace("-", "_")
        if not (key and equals):
            raise FieldmarkError(f"--set takes KEY=VALUE, such as lr=0.001, not '{assignment}'.")
        is_flag = key in parameters and key in ("baseline", "tests", "ray", "only")
        if is_flag or key in ("out", "config", "overwrite", "quiet"):
            raise FieldmarkError(f"Give {key} with its own flag, not through --set.")
        if key in ("on_epoch", "callback"):
            raise FieldmarkError(f"{key} takes a function, so it is for Python only.")
        if key in given:
            raise FieldmarkError(f"{key} is given both directly and through --set. Keep one.")
        assigned[key] = value.strip()
    return given | assigned
