"""New classes from a few photos, without the old training data."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor, nn

from fieldmark import progress
from fieldmark.data.dataset import Dataset, Sample
from fieldmark.data.layouts import read_dataset
from fieldmark.data.names import natural_key, pluralise
from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.evaluation.ood import class_means
from fieldmark.heads.incremental import fit_new_rows
from fieldmark.inference.model import Model
from fieldmark.inference.model_file import ModelBundle, read_model, write_model
from fieldmark.inference.scoring import labelled_outputs
from fieldmark.models.devices import choose_device
from fieldmark.models.net import Net
from fieldmark.progress import logger
from fieldmark.runs.files import check_outside, user_path
from fieldmark.runs.folder import MODEL


def add(
    model: str | PathLike[str],
    data: str | PathLike[str],
    out: str | PathLike[str],
    *,
    image_column: str | None = None,
    label_column: str | None = None,
    skip_unreadable: bool = False,
    device: str = "auto",
    quiet: bool = False,
) -> Path:
    """Write a copy of a model that also knows new classes, without its training data.

    Args:
        model: A run folder or its model.safetensors.
        data: Photos of the new classes, as `train` reads them. Test photos are not used.
        out: A new .safetensors file, or a new folder for one.
        image_column: A table's column of photos.
        label_column: A table's column of labels.
        skip_unreadable: Go on without photos that cannot be read.
        device: auto, cpu, mps, cuda or cuda:N.
        quiet: Log nothing.

    Returns:
        The new model file.

    Example:
        >>> fieldmark.add("runs/moths", "new-species/", "moths-2.safetensors")
    """
    with progress.quiet_logging(quiet):
        target = _target(user_path(out), user_path(data))
        bundle = read_model(user_path(model))
        if bundle.prototypes is None:
            raise FieldmarkError(
                f"{user_path(model)} holds no prototypes, which adding needs. Train it again."
            )
        dataset = read_dataset(user_path(data), image_column, label_column)
        samples = _new_samples(dataset, bundle.classes)
        names = list(dict.fromkeys(sample.label for sample in samples))
        loaded = Model(bundle, choose_device(device))
        _, features, labels = labelled_outputs(loaded, dataset.root, samples, skip_unreadable)
        labels = labels - len(bundle.classes)
        if len(labels.unique()) < len(names):
            raise FieldmarkError(
                f"A new class in {dataset.root} has no readable photo. Replace those named above."
            )
        extended = with_classes(bundle, names, features, labels)
        write_model(target, extended)
        logger.info(
            f"Added {pluralise(len(names), 'class')} from {pluralise(len(labels), 'photo')}: "
            f"{truncate_list(names)}. The old temperature and thresholds are kept."
        )
        for note in extended.calibration.notes():
            logger.warning(f"Note: {note}")
        return target


def with_classes(
    bundle: ModelBundle, names: Sequence[str], features: Tensor, labels: Tensor
) -> ModelBundle:
    """`labels` index `names`. The result shares its backbone with `bundle`."""
    assert bundle.prototypes is not None
    net, calibration = bundle.net, bundle.calibration
    weight = net.head.weight.cpu()
    bias = torch.zeros(len(weight)) if net.head.bias is None else net.head.bias.cpu()
    temperature = calibration.temperature
    new_weight, new_bias = fit_new_rows(
        weight / temperature, bias / temperature, bundle.prototypes, features, labels
    )
    head = nn.Linear(weight.shape[1], len(weight) + len(names), device="meta")
    head.weight = nn.Parameter(torch.cat([weight, new_weight * temperature]), requires_grad=False)
    head.bias = nn.Parameter(torch.cat([bias, new_bias * temperature]), requires_grad=False)
    return replace(
        bundle,
        net=Net(net.backbone, head, net.neck).eval(),
        classes=(*bundle.classes, *names),
        calibration=replace(calibration, added_classes=calibration.added_classes + len(names)),
        prototypes=torch.cat([bundle.prototypes, class_means(features, labels, len(names))]),
    )


def _target(out: Path, data: Path) -> Path:
    check_outside(out, data)
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise FieldmarkError(f"{out} exists, and adding replaces nothing. Give --out a new name.")
    return out if out.suffix.lower() == ".safetensors" else out / MODEL


def _new_samples(dataset: Dataset, classes: Sequence[str]) -> list[Sample]:
    """The training and validation photos of the classes that the model lacks, class by class."""
    usable = [sample for sample in dataset.samples if sample.split != "test"]
    known = set(classes)
    samples = [sample for sample in usable if sample.label not in known]
    if not samples:
        raise FieldmarkError(
            f"{dataset.root} has no training photo of a class that the model lacks. "
            "To improve a class that it has, train again."
        )
    logger.info(
        f"Read {dataset.root} as {dataset.layout}; using {pluralise(len(samples), 'photo')}."
    )
    notes = list(dataset.notes)
    if tests := len(dataset.samples) - len(usable):
        notes.append(f"Left out {pluralise(tests, 'test photo')}; `evaluate` scores those.")
    if old := sorted({sample.label for sample in usable} & known, key=natural_key):
        left_out = pluralise(len(usable) - len(samples), "photo")
        notes.append(f"Left out {left_out} of classes that the model has: {truncate_list(old)}.")
    folded = {name.casefold() for name in classes}
    if alike := sorted({sample.label for sample in samples if sample.label.casefold() in folded}):
        notes.append(
            f"New classes that differ from old ones only in letter case: {truncate_list(alike)}."
        )
    for note in notes:
        logger.warning(f"Note: {note}")
    return sorted(samples, key=lambda sample: natural_key(sample.label))
