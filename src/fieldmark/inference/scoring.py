"""A saved model against labelled photos."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fieldmark import progress
from fieldmark.data.dataset import Dataset, Sample
from fieldmark.data.layouts import read_dataset
from fieldmark.data.names import describe_classes
from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.evaluation.metrics import class_coverage, score
from fieldmark.features.survey import report_unreadable
from fieldmark.inference.model import Model, load
from fieldmark.progress import logger


class ModelOutputs(NamedTuple):
    """A model's outputs for labelled photos."""

    logits: Tensor  # (N, C)
    features: Tensor  # (N, D), the head's input
    labels: Tensor  # (N,); classes that the model lacks are numbered from C, as they first appear


def evaluate(
    model: Model | str | PathLike[str],
    data: str | PathLike[str],
    *,
    image_column: str | None = None,
    label_column: str | None = None,
    images: str | PathLike[str] | None = None,
    class_level: str | None = None,
    skip_unreadable: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Score a model on the test split of `data`, or on all of it if it has no splits.

    Classes match by name. A photo of a class that the model lacks counts as wrong.

    Args:
        model: A loaded model, a run folder or its model.safetensors.
        data: Labelled photos, in any layout that `train` reads.
        image_column: A table's column of photos.
        label_column: A table's column of labels.
        images: The folder of a table's photos, if it is elsewhere.
        class_level: Which of nested folders are the classes: top, or leaf for each photo's own.
        skip_unreadable: Go on without photos that cannot be read.
        quiet: Log nothing.

    Returns:
        `count`, and `top1`, `top5`, `balanced` and `ece` as fractions. If some of the model's
        classes have no photo there, `unscored_classes` counts them.

    Example:
        >>> fieldmark.evaluate("runs/moths", "other-site/")["top1"]
    """
    with progress.quiet_logging(quiet):
        dataset = read_dataset(
            Path(data), image_column, label_column, images=images, class_level=class_level
        )
        model = model if isinstance(model, Model) else load(model)
        samples = _held_out(dataset)
        names = {sample.label for sample in samples}
        unseen_classes = sorted(names - set(model.classes))
        if len(unseen_classes) == len(names):
            raise FieldmarkError(
                f"No class of {data} ({truncate_list(unseen_classes)}) is one of the model's "
                f"({truncate_list(model.classes)}). Classes match by name: rename the labels."
            )
        if unseen_classes:
            logger.warning(
                f"Note: the model lacks {truncate_list(unseen_classes)}; those photos count as "
                "wrong."
            )
        logits, _, labels = labelled_outputs(model, dataset.root, samples, skip_unreadable)
        probabilities = model.bundle.calibration.probabilities(logits)
        scores = score(probabilities, labels) | class_coverage(labels, len(model.classes))
        return {"count": len(labels), **scores}


def labelled_outputs(
    model: Model, root: Path, samples: Sequence[Sample], skip: bool = False
) -> ModelOutputs:
    """A row for each sample, in order; with `skip`, for each that can be read."""
    index = {name: number for number, name in enumerate(model.classes)}
    logits = torch.empty(len(samples), len(index))
    features = torch.empty(len(samples), model.bundle.net.head.in_features)
    labels: list[int] = []
    problems = []
    with progress.bar("Scoring", len(samples)) as advance:
        results = model.outputs(root / sample.path for sample in samples)
        for sample, (_, result) in zip(samples, results, strict=True):
            if isinstance(result, FieldmarkError):
                problems.append(str(result))
            else:
                logits[len(labels)], features[len(labels)] = result
                labels.append(index.setdefault(sample.label, len(index)))
            advance(1)
    report_unreadable(problems, skip and bool(labels))
    return ModelOutputs(logits[: len(labels)], features[: len(labels)], torch.tensor(labels))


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
