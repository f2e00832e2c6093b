"""A saved model against labelled photos."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fieldmark import progress
from fieldmark.data.dataset import CHOSEN, Dataset, Sample
from fieldmark.data.layouts import Data, read_dataset
from fieldmark.data.names import describe_classes, pluralise
from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.evaluation.by_class import TOP_K, class_scores
from fieldmark.evaluation.leaks import leak_scores
from fieldmark.evaluation.metrics import class_coverage, score
from fieldmark.evaluation.ranking import hits
from fieldmark.features.survey import report_unreadable
from fieldmark.inference.model import Model, load
from fieldmark.inference.score_tables import check_table, write_classes, write_photos
from fieldmark.inference.seen import seen_in_training
from fieldmark.progress import logger
from fieldmark.runs.files import check_outside, user_path
from fieldmark.runs.versions import package_versions


class ModelOutputs(NamedTuple):
    """A model's outputs for labelled photos."""

    logits: Tensor  # (N, C)
    features: Tensor  # (N, D), the head's input
    labels: Tensor  # (N,); classes that the model lacks are numbered from C, as they first appear


def evaluate(
    model: Model | str | PathLike[str],
    data: Data,
    *,
    image_column: str | None = None,
    label_column: str | None = None,
    images: str | PathLike[str] | None = None,
    class_level: str | None = None,
    boxes: str | PathLike[str] | None = None,
    skip_unreadable: bool = False,
    csv: str | PathLike[str] | None = None,
    class_csv: str | PathLike[str] | None = None,
    device: str = "auto",
    quiet: bool = False,
) -> dict[str, Any]:
    """Score a model on the test split of `data`, or on all of it if it has no splits.

    Classes match by name. A photo of a class that the model lacks counts as wrong.

    Args:
        model: A loaded model, a run folder or its model.safetensors.
        data: Labelled photos, in any form that `train` reads, a DataFrame or pairs too.
        image_column: A table's column of photos.
        label_column: A table's column of labels.
        images: The folder of a table's photos, if it is elsewhere.
        class_level: Which of nested folders are the classes: top, or leaf for each photo's own.
        boxes: A file of boxes for the photos, or "off" to ignore those in `data`.
        skip_unreadable: Go on without photos that cannot be read.
        csv: A file for a spreadsheet, with a row for each photo.
        class_csv: Another, with a row for each class and what it was taken for.
        device: Where a model that is not loaded yet runs.
        quiet: Log nothing.

    Returns:
        `count`, and `top1`, `top5`, `balanced` and `ece` as fractions; the lists `classes`,
        `confusions` and `photos`; and `versions` and `device`. If some of the model's classes have
        no photo there, `unscored_classes` counts them. If its run has seen some of the photos,
        `leaked` counts those, and `top1_without_leaks` scores any others. `chosen` counts any that
        were chosen for labelling, and so are no random sample.

    Example:
        >>> fieldmark.evaluate("runs/moths", "other-site/")["top1"]
    """
    given = {"--csv": csv, "--class-csv": class_csv}
    tables = {flag: user_path(path) for flag, path in given.items() if path is not None}
    if len({path.resolve() for path in tables.values()}) < len(tables):
        raise FieldmarkError("--csv and --class-csv name the same file. Give each its own.")
    with progress.quiet_logging(quiet):
        for flag, path in tables.items():
            check_table(path, flag)
            for folder in (*(data if isinstance(data, list | tuple) else [data]), images):
                if isinstance(folder, str | PathLike):
                    check_outside(path, user_path(folder), flag)
        dataset = read_dataset(
            data, image_column, label_column, images=images, class_level=class_level, boxes=boxes
        )
        model = model if isinstance(model, Model) else load(model, device=device)
        samples = _held_out(dataset)
        names = {sample.label for sample in samples}
        unseen_classes = sorted(names - set(model.classes))
        if len(unseen_classes) == len(names):
            raise FieldmarkError(
                f"No class of the data in {dataset.root} ({truncate_list(unseen_classes)}) is one "
                f"of the model's ({truncate_list(model.classes)}). Classes match by name: rename "
                "the labels."
            )
        if unseen_classes:
            logger.warning(
                f"Note: the model lacks {truncate_list(unseen_classes)}; those photos count as "
                "wrong."
            )
        result = _result(
            model, dataset.root, *_readable(model, dataset.root, samples, skip_unreadable)
        )
        if "--csv" in tables:
            write_photos(tables["--csv"], result["photos"])
        if "--class-csv" in tables:
            write_classes(tables["--class-csv"], result, len(model.classes))
        for path in tables.values():
            logger.info(f"Wrote {path}")
        return result


def labelled_outputs(
    model: Model, root: Path, samples: Sequence[Sample], skip: bool = False
) -> ModelOutputs:
    """A row for each sample, in order; with `skip`, for each that can be read."""
    return _readable(model, root, samples, skip)[1]


def _readable(
    model: Model, root: Path, samples: Sequence[Sample], skip: bool
) -> tuple[list[Sample], ModelOutputs]:
    """The samples that can be read, and their outputs. Others are refused unless `skip`."""
    index = {name: number for number, name in enumerate(model.classes)}
    logits = torch.empty(len(samples), len(index))
    features = torch.empty(len(samples), model.bundle.net.head.in_features)
    kept: list[Sample] = []
    problems = []
    with progress.bar("Scoring", len(samples)) as advance:
        results = model.outputs(sample.source(root) for sample in samples)
        for sample, (_, result) in zip(samples, results, strict=True):
            if isinstance(result, FieldmarkError):
                problems.append(str(result))
            else:
                logits[len(kept)], features[len(kept)] = result
                kept.append(sample)
            advance(1)
    report_unreadable(problems, skip and bool(kept))
    labels = torch.tensor([index.setdefault(sample.label, len(index)) for sample in kept])
    return kept, ModelOutputs(logits[: len(kept)], features[: len(kept)], labels)


def _result(
    model: Model, root: Path, samples: Sequence[Sample], outputs: ModelOutputs
) -> dict[str, Any]:
    (logits, _, labels), classes = outputs, model.classes
    probabilities = model.bundle.calibration.probabilities(logits)
    confidence, chosen = probabilities.max(1)
    guesses, paths = [classes[n] for n in chosen.tolist()], [root / s.path for s in samples]
    result: dict[str, Any] = {"count": len(samples), **score(probabilities, labels)}
    result |= class_coverage(labels, len(classes))
    photos: list[dict[str, Any]] = [
        {"path": str(path.absolute()), "label": sample.label, "predicted": guess}
        | {"confidence": sure, "right": guess == sample.label}
        | ({"box": list(sample.box)} if sample.box else {})
        for path, sample, guess, sure in zip(
            paths, samples, guesses, confidence.tolist(), strict=True
        )
    ]
    if (leaked := seen_in_training(model.path, paths)) is not None:
        result |= leak_scores(chosen == labels, leaked)
        for photo, is_leaked in zip(photos, leaked.tolist(), strict=True):
            photo["leaked"] = is_leaked
    if count := result.get("leaked"):
        logger.warning(
            f"Note: the model's run has seen {count:,} of the {pluralise(len(samples), 'photo')}, "
            "so the scores may be too high."
        )
    if count := sum(sample.sampling == CHOSEN for sample in samples):
        result[CHOSEN] = count
        logger.warning(
            f"Note: {count:,} of the {pluralise(len(samples), 'photo')} were chosen for labelling "
            "and not drawn at random, so the scores are not the archive's."
        )
    names = [sample.label for sample in samples]
    by_class = class_scores(names, guesses, hits(logits, labels, TOP_K).tolist())
    confusions: list[dict[str, Any]] = [
        {"label": each.name, "predicted": guess, "count": count}
        for each in by_class
        for guess, count in each.confused.items()
    ]
    return result | {
        "classes": [
            {"label": each.name, "count": each.scored, "right": each.right}
            | {"top1": each.top1, "top5": each.top5, "precision": each.precision}
            for each in by_class
        ],
        "confusions": sorted(confusions, key=lambda each: -each["count"]),
        "photos": photos,
        "versions": package_versions(),
        "device": f"{model.device.type} in fp32",
    }


def _held_out(dataset: Dataset) -> list[Sample]:
    present = {sample.split for sample in dataset.samples}
    split = next(split for split in ("test", "val", "train") if split in present)
    samples = [sample for sample in dataset.samples if sample.split == split]
    which = "all" if split == "train" else f"the {split} split's"
    logger.info(
        f"Read {dataset.root} as {dataset.layout}; scoring {which} {len(samples):,} photos."
    )
    logger.info(describe_classes(sample.label for sample in samples))
    for note in dataset.notes:
        logger.warning(f"Note: {note}")
    return samples
