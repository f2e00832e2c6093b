"""Ship a trained net: the model file, then the scores that this very file gets."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from fieldmark import progress
from fieldmark.data.dataset import Splits
from fieldmark.data.views import Preprocessing
from fieldmark.engine.loop import Outcome
from fieldmark.evaluation.calibration import Calibration, calibrate
from fieldmark.evaluation.metrics import calibration_error, score
from fieldmark.inference.model import Model
from fieldmark.inference.model_file import Contents, read_model, write_model
from fieldmark.inference.scoring import labelled_logits
from fieldmark.models.net import Net
from fieldmark.runs.files import write_bytes
from fieldmark.runs.folder import FORMAT, HISTORY, MODEL, OUTPUTS, RunFolder


def publish(
    folder: RunFolder,
    net: Net,
    outcome: Outcome,
    *,
    method: str,
    root: Path,
    splits: Splits,
    preprocessing: Preprocessing,
    device: torch.device,
) -> dict[str, Any]:
    """Write the model, its outputs and the history; return the "val" and "test" scores."""
    outputs: dict[str, tuple[Tensor, Tensor]] = {}
    calibration = Calibration()
    if outcome.val_logits is not None:
        index = {name: number for number, name in enumerate(splits.classes)}
        outputs["val"] = outcome.val_logits, torch.tensor([index[s.label] for s in splits.val])
        calibration = calibrate(*outputs["val"])
    contents = Contents(
        net=net,
        classes=splits.classes,
        preprocessing=preprocessing,
        calibration=calibration,
        method=method.rpartition(":")[2],  # a model that is shared should not carry a local path
    )
    write_model(folder.path / MODEL, contents)
    folder.write(HISTORY, {"epochs": outcome.history})

    model = Model(read_model(folder.path / MODEL), device)  # no run ends on a file that fails
    if splits.test:  # only now, when nothing is left to choose
        progress.say(f"Scoring {len(splits.test):,} test photos.")
        outputs["test"] = labelled_logits(model, root, splits.test)

    scores: dict[str, Any] = {"val": None, "test": None}
    tensors = {}
    for split, (logits, labels) in outputs.items():
        tensors |= {f"{split}.logits": logits, f"{split}.labels": labels}
        scores[split] = score(calibration.probabilities(logits), labels)
        scores[split]["ece_uncalibrated"] = calibration_error(logits.softmax(1), labels)
    write_bytes(folder.path / OUTPUTS, save(tensors, {"format": str(FORMAT)}))
    return scores
