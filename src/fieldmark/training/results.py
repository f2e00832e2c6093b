"""Ship a trained net: the model file, then the scores that this very file gets."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor

from fieldmark.data.dataset import Splits
from fieldmark.data.views import Preprocessing
from fieldmark.evaluation.calibration import Calibration, calibrate
from fieldmark.evaluation.metrics import calibration_error, score
from fieldmark.evaluation.ood import class_means, ood_score
from fieldmark.inference.model import Model
from fieldmark.inference.model_file import ModelBundle, read_model, write_model
from fieldmark.inference.scoring import ModelOutputs, labelled_outputs
from fieldmark.models.net import Net
from fieldmark.progress import logger
from fieldmark.runs.files import write_bytes
from fieldmark.runs.folder import FORMAT, HISTORY, MODEL, OUTPUTS, RunFolder
from fieldmark.training.assembly import Trained
from fieldmark.training.request import Resolved


class HeldOut(NamedTuple):
    """Photos, each scored by a net that had not learnt from it."""

    logits: Tensor
    labels: Tensor
    ood_score: Tensor

    def top1(self) -> float:
        return (self.logits.argmax(1) == self.labels).double().mean().item()


@dataclass(frozen=True, kw_only=True)
class Finished:
    net: Net
    resolved: Resolved
    preprocessing: Preprocessing
    prototypes: Tensor
    val: ModelOutputs | None
    held_out: HeldOut | None  # for calibration: the validation photos, and any further folds
    history: list[dict[str, Any]] = field(default_factory=list)
    kept_epoch: int = 0


def finish(trained: Trained) -> Finished:
    """One more pass over the photos, on every rank, for the prototypes."""
    task, encode = trained.method.task, trained.method.net.eval().features
    prototypes = class_means(task.train.encode(encode).cpu(), task.train.labels.cpu(), task.classes)
    val = held_out = None
    if (logits := trained.outcome.val_logits) is not None:
        val = ModelOutputs(logits, task.val.encode(encode).cpu(), task.val.labels.cpu())
        held_out = HeldOut(logits, val.labels, ood_score(val.features, logits, prototypes))
    return Finished(
        net=trained.net,
        resolved=trained.resolved,
        preprocessing=trained.preprocessing,
        prototypes=prototypes,
        val=val,
        held_out=held_out,
        history=trained.outcome.history,
        kept_epoch=trained.outcome.kept_epoch,
    )


def ship(folder: RunFolder, finished: Finished, splits: Splits) -> None:
    """Calibrate, and write the model file."""
    bundle = ModelBundle(
        net=finished.net,
        classes=splits.classes,
        preprocessing=finished.preprocessing,
        calibration=calibrate(*finished.held_out) if finished.held_out else Calibration(),
        # A model that is shared should not carry a local path.
        method=finished.resolved.settings.method.rpartition(":")[2],
        prototypes=finished.prototypes,
    )
    write_model(folder.path / MODEL, bundle)


def publish(
    folder: RunFolder, finished: Finished, root: Path, splits: Splits, device: torch.device
) -> dict[str, Any]:
    """Write the model, its outputs and the history; return the "val" and "test" scores."""
    ship(folder, finished, splits)
    folder.write(HISTORY, {"epochs": finished.history})
    saved = read_model(folder.path / MODEL)  # no run ends on a file that cannot be read
    for note in saved.calibration.notes():
        logger.warning(f"Note: {note}")
    outputs = {"val": finished.val} if finished.val else {}
    if splits.test:  # only now, when nothing is left to choose
        logger.info(f"Scoring {len(splits.test):,} test photos.")
        outputs["test"] = labelled_outputs(Model(saved, device), root, splits.test)

    scores: dict[str, Any] = {"val": None, "test": None}
    tensors: dict[str, Tensor] = {}
    for split, (logits, features, labels) in outputs.items():
        kept = {"logits": logits, "features": features.half(), "labels": labels}
        tensors |= {f"{split}.{name}": tensor.contiguous() for name, tensor in kept.items()}
        scores[split] = score(saved.calibration.probabilities(logits), labels)
        scores[split]["ece_uncalibrated"] = calibration_error(logits.softmax(1), labels)
    write_bytes(folder.path / OUTPUTS, save(tensors, {"format": str(FORMAT)}))
    return scores
