"""A labelled random sample of an archive, which sets the threshold for `max_error`."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch

from fieldmark import progress
from fieldmark.data.boxes import PhotoRef
from fieldmark.data.dataset import CHOSEN, RANDOM
from fieldmark.data.layouts import Data, read_dataset
from fieldmark.data.layouts.photo_lists import BoxFile
from fieldmark.data.names import pluralise
from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.inference.decision import Audit, Scored, Scores
from fieldmark.inference.seen import seen_in_training
from fieldmark.progress import logger
from fieldmark.runs.files import user_path

Labelled = Sequence[tuple[PhotoRef, int]]  # a class that the model lacks is numbered after its own


def read_audit(data: Data, classes: Sequence[str], model: Path) -> Labelled:
    """The labelled photos of `data`, but for chosen ones and those that the model has seen."""
    dataset = read_dataset(data)
    samples = [sample for sample in dataset.samples if sample.sampling == RANDOM]
    samples = samples or [sample for sample in dataset.samples if sample.sampling != CHOSEN]
    if not samples:
        raise FieldmarkError(
            f"Every photo of the audit in {dataset.root} was chosen for labelling, so they cannot "
            "show an error rate. Label photos that are drawn at random."
        )
    index = {name: number for number, name in enumerate(classes)}
    labels = sorted({sample.label for sample in samples})
    lacking = [label for label in labels if label not in index]
    if lacking == labels:
        raise FieldmarkError(
            f"No class of the audit ({truncate_list(lacking)}) is one of the model's "
            f"({truncate_list(classes)}). Classes match by name: rename the labels."
        )
    logger.info(f"Read the audit as {dataset.layout}: {pluralise(len(samples), 'photo')}.")
    for note in dataset.notes:
        logger.warning(f"Note: {note}")
    if others := len(dataset.samples) - len(samples):
        count = pluralise(others, "photo")
        logger.warning(
            f"Note: left {count} out of the audit: chosen, or not marked as random. So it stands "
            "for the photos that were left unlabelled, which may be easier than new ones."
        )
    if lacking:
        logger.warning(f"Note: the model lacks {truncate_list(lacking)}; those count as wrong.")
    found = [(each.source(dataset.root), index.get(each.label, len(index))) for each in samples]
    seen = seen_in_training(model, [photo.path for photo, _ in found])
    if seen is None or not seen.any():
        return found
    if seen.all():
        raise FieldmarkError(
            f"The model learnt from every photo of the audit in {dataset.root}, so they cannot "
            "show its error. Label other photos, drawn at random, or leave --audit out: the "
            "model's own threshold comes from its held-out photos."
        )
    count = pluralise(int(seen.sum()), "photo")
    logger.warning(f"Note: left {count} out of the audit, since the model learnt from them.")
    return [each for each, is_seen in zip(found, seen.tolist(), strict=True) if not is_seen]


def crop_audit(
    labelled: Labelled, boxes: str | PathLike[str] | None, min_confidence: float | None
) -> Labelled:
    """The audit as these options of `expand_photos` make the model see the archive."""
    if boxes == "off":
        return list(dict.fromkeys((replace(photo, box=None), label) for photo, label in labelled))
    if not boxes or boxes == "auto" or any(photo.box for photo, _ in labelled):
        return labelled
    box_file = BoxFile(user_path(boxes), min_confidence)
    box_file.find_photos(Path(os.path.commonpath([photo.path.parent for photo, _ in labelled])))
    found = [(box, label) for photo, label in labelled for box in box_file.boxes(photo)]
    if not any(photo.box for photo, _ in found):
        raise FieldmarkError(
            f"{boxes} has no box for any photo of the audit, such as {labelled[0][0]}. Give "
            "--audit a table that lists the archive's own files, and not copies of them."
        )
    return [(photo, label) for photo, label in found if not photo.undetected]  # never accepted


def score_audit(
    labelled: Labelled, score: Callable[[Iterable[PhotoRef]], Iterable[Scored]]
) -> Audit:
    found: list[Scores] = []
    with progress.bar("Scoring the audit", len(labelled)) as advance:
        for _, scores in score(photo for photo, _ in labelled):
            if isinstance(scores, FieldmarkError):
                raise FieldmarkError(f"{scores} Replace it, or remove it from the audit.")
            found.append(scores)
            advance(1)
    return Audit(
        torch.stack([each.logits for each in found]),
        torch.tensor([each.ood_score for each in found], dtype=torch.float64),
        torch.tensor([label for _, label in labelled]),
    )
