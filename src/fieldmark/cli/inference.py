"""The commands that use a model: `predict`, `evaluate`, `add`, `export` and `serve`."""

import json
import sys
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fieldmark
from fieldmark.cli import common
from fieldmark.cli.common import call_arguments, describe_scores
from fieldmark.errors import FieldmarkError, truncate_list

Coverage = Annotated[float, Option(help="How often the candidates should hold the true class.")]
UnknownRate = Annotated[
    float, Option(help="How often a photo of a known class may be flagged as unknown; 0: never.")
]


def predict(
    model: common.ModelPath,
    paths: Annotated[list[Path], Argument(help="Photos, and folders of them.")],
    top: Annotated[int, Option(min=1, help="Classes listed for each photo in JSON.")] = 5,
    csv: Annotated[Path | None, Option(help="Also write this spreadsheet file.")] = None,
    coverage: Coverage = 0.9,
    unknown_rate: UnknownRate = 0.05,
    device: common.Device = "auto",
    as_json: common.AsJson = False,
) -> None:
    """Label photos. One that cannot be read is reported, and the rest are still labelled."""
    from fieldmark import progress
    from fieldmark.inference.spreadsheet import spreadsheet
    from fieldmark.models.devices import keep_freed_memory
    from fieldmark.progress import logger

    keep_freed_memory()  # it is process-wide, so `load` leaves it alone
    loaded = fieldmark.load(model, device=device, coverage=coverage, unknown_rate=unknown_rate)
    for note in loaded.notes:
        logger.warning(f"Note: {note}")
    if csv and csv.name.lower() == "labels.csv":
        logger.warning(
            f"Warning: given {csv.absolute().parent} as DATA, train and evaluate will take the "
            "guesses in labels.csv for true labels. Rename it unless you mean that."
        )
    failures = 0
    with ExitStack() as stack:
        write_row = stack.enter_context(spreadsheet(csv)) if csv else None
        # On a terminal the lines themselves show the progress.
        stack.enter_context(progress.quiet_logging(sys.stdout.isatty()))
        advance = stack.enter_context(progress.bar("Labelling", lambda: _count(paths)))
        for result in loaded.stream(paths, top=top):
            failures += isinstance(result, fieldmark.Failure)
            if write_row:
                write_row(result)
            # A reader such as `head` may leave early; a spreadsheet is then still finished.
            with suppress(BrokenPipeError) if csv else nullcontext():
                _show(result, as_json)
            advance(1)
    if failures:
        raise FieldmarkError(
            f"{failures:,} of the paths could not be read; any others are labelled."
        )


def evaluate(
    model: common.ModelPath,
    data: Annotated[Path, Argument(help="Labelled photos, in any layout that train reads.")],
    image_column: common.ImageColumn = None,
    label_column: common.LabelColumn = None,
    images: common.Images = None,
    class_level: common.ClassLevel = None,
    skip_unreadable: common.SkipUnreadable = False,
    device: common.Device = "auto",
    quiet: common.Quiet = False,
    as_json: common.AsJson = False,
) -> None:
    """Score a model on DATA's test split, or on all of it where it has no splits."""
    arguments = call_arguments(locals(), device=None, model=fieldmark.load(model, device=device))
    scores = fieldmark.evaluate(**arguments)
    print(json.dumps(scores) if as_json else describe_scores(scores, scores["count"]))


def _count(paths: list[Path]) -> int | None:
    from fieldmark.data.files import find_photos

    try:
        return sum(1 for _ in find_photos(paths))
    except FieldmarkError:
        return None  # labelling reports it


def _show(result: "fieldmark.Prediction | fieldmark.Failure", as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.to_dict()))
    elif isinstance(result, fieldmark.Failure):
        print(result.error, file=sys.stderr)
    else:
        print(_line(result))


def _line(prediction: "fieldmark.Prediction") -> str:
    columns = [str(prediction.path), prediction.label, f"{prediction.confidence:.1%}"]
    if prediction.unknown:
        columns.append("unsure: may be none of the classes")
    elif not prediction.candidates:
        columns.append("unsure: no class is likely enough")
    elif len(prediction.candidates) > 1:
        columns.append(f"or {truncate_list(prediction.candidates[1:], 3)}")
    elif prediction.confidence < 0.5:
        columns.append("unsure: more likely wrong than right")
    return "\t".join(columns)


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
    coverage: Coverage = 0.9,
    unknown_rate: UnknownRate = 0.05,
    quiet: common.Quiet = False,
) -> None:
    """Write a model for other runtimes, checked against PyTorch."""
    print(*fieldmark.export(**call_arguments(locals())), sep="\n")


def serve(
    model: common.ModelPath,
    host: Annotated[
        str, Option(help="The address to listen on; 0.0.0.0 lets in other machines.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any free port.")] = 7860,
    max_upload_mb: Annotated[float, Option(help="The largest photo accepted.")] = 25,
    device: common.Device = "auto",
) -> None:
    """Run a page to drop photos on, and POST /predict for programs, until Ctrl-C."""
    fieldmark.serve(**call_arguments(locals()))
