"""Ship a trained net: the model file, then the scores that this very file gets."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from fieldmark import progress
from fieldmark.data.dataset import Splits
from fieldmark.evaluation.calibration import Calibration, calibrate
from fieldmark.evaluation.metrics import calibration_error, score
from fieldmark.inference.model import Model
from fieldmark.inference.model_file import Contents, read_model, write_model
from fieldmark.inference.scoring import labelled_logits
from fieldmark.runs.files import write_bytes
from fieldmark.runs.folder import FORMAT, HISTORY, MODEL, OUTPUTS, RunFolder
from fieldmark.training.assembly import Trained


def ship(folder: RunFolder, trained: Trained, splits: Splits) -> None:
    """Calibrate, and write the model file."""
    val = _validation(trained)
    contents = Contents(
        net=trained.net,
        classes=splits.classes,
        preprocessing=trained.preprocessing,
        calibration=calibrate(*val["val"]) if val else Calibration(),
        # A model that is shared should not carry a local path.
        method=trained.resolved.settings.method.rpartition(":")[2],
    )
    write_model(folder.path / MODEL, contents)


def publish(
    folder: RunFolder, trained: Trained, root: Path, splits: Splits, device: torch.device
) -> dict[str, Any]:
    """Write the model, its outputs and the history; return the "val" and "test" scores."""
    ship(folder, trained, splits)
    folder.write(HISTORY, {"epochs": trained.outcome.history})
    saved = read_model(folder.path / MODEL)  # no run ends on a file that cannot be read
    outputs = _validation(trained)
    if splits.test:  # only now, when nothing is left to choose
        progress.say(f"Scoring {len(splits.test):,} test photos.")
        outputs["test"] = labelled_logits(Model(saved, device), root, splits.test)

    scores: dict[str, Any] = {"val": None, "test": None}
    tensors: dict[str, Tensor] = {}
    for split, (logits, labels) in outputs.items():
        tensors |= {f"{split}.logits": logits, f"{split}.labels": labels}
        scores[split] = score(saved.calibration.probabilities(logits), labels)
        scores[split]["ece_uncalibrated"] = calibration_error(logits.softmax(1), labels)
    write_bytes(folder.path / OUTPUTS, save(tensors, {"format": str(FORMAT)}))
    return scores


def _validation(trained: Trained) -> dict[str, tuple[Tensor, Tensor]]:
    logits = trained.outcome.val_logits
    return {} if logits is None else {"val": (logits, trained.method.task.val.labels.cpu())}
