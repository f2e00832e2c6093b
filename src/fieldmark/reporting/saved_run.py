"""What a finished run has saved, read without building its model."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fieldmark.evaluation.calibration import Calibration
from fieldmark.evaluation.ranking import hits
from fieldmark.evaluation.reliability import Reliability, reliability
from fieldmark.reporting.outputs import (
    Outputs,
    Scored,
    photos_by_class,
    read_outputs,
    read_record,
    run_folder,
)
from fieldmark.runs.config_file import read_config
from fieldmark.runs.folder import CONFIG, HISTORY, METRICS, MODEL, SPLIT

SPLIT_WORDS: dict[Scored, str] = {"test": "test", "val": "validation"}
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Marks:
    """How each scored photo fared; all are (N,)."""

    predicted: Tensor
    confidence: Tensor
    right: Tensor
    in_top5: Tensor

    @property
    def reliability(self) -> Reliability:
        # As one column of top probabilities, where class 0 means right: (N, C) can be huge.
        return reliability(self.confidence[:, None], (~self.right).long())


class SavedRun:
    """`split` starts as test, else val, else None; set it before `outputs` is first read."""

    def __init__(self, run: Path) -> None:
        self.folder = folder = run_folder(run)
        self.name = folder.resolve().name
        self.metrics: dict[str, Any] = read_record(folder, METRICS)
        self.history: list[dict[str, Any]] = read_record(folder, HISTORY)["epochs"]
        self.classes: list[str] = self.metrics["classes"]
        self.splits = [each for each in SPLIT_WORDS if self.metrics[each]]
        self.split = next(iter(self.splits), None)
        self.is_auto: bool = self.metrics["method"] == "auto"

    @cached_property
    def outputs(self) -> Outputs:
        """Without the logits, which several large runs cannot all hold; see `marks`."""
        outputs = read_outputs(self.folder, self.split)
        nothing = torch.empty(len(outputs.paths), 0)
        return replace(outputs, logits=nothing, labels=outputs.labels.clone())

    @cached_property
    def marks(self) -> Marks:
        outputs = read_outputs(self.folder, self.split)
        logits, labels = outputs.logits, outputs.labels
        calibration = self.calibration or Calibration()
        tops = [calibration.probabilities(rows).amax(1) for rows in logits.split(_ROWS_AT_ONCE)]
        predicted = logits.argmax(1)
        return Marks(predicted, torch.cat(tops), predicted == labels, hits(logits, labels, 5))

    @cached_property
    def training_photos(self) -> dict[str, list[Path]]:
        return {name: [] for name in self.classes} | photos_by_class(self.folder, "train")

    @cached_property
    def skipped(self) -> int:
        return len(read_record(self.folder, SPLIT).get("skipped", ()))

    @property
    def calibration(self) -> Calibration | None:
        """The model's temperature; None if its file was not kept."""
        saved = self._header.get("calibration")
        if saved is None:
            return None
        return Calibration(photos=saved["photos"], temperature=saved["temperature"])

    @property
    def learnt_validation(self) -> bool:
        """Whether the model learnt from the validation photos once they had been scored."""
        return "val" in self.splits and bool(self._auto_options.get("use_validation"))

    @cached_property
    def tuning_steps(self) -> dict[str, bool]:
        """The stages in which `auto` tuned, each with whether the model can stem from it."""
        stages = [row["stage"] for row in self.history if self.is_auto and "loss" in row]
        planned = self._auto_options.get("steps", ())
        methods = {
            stage: step.split()[0].rpartition(":")[2]
            for number, step in enumerate(planned, 1)
            if (stage := f"step-{number}") in stages
        }
        if not self.metrics.get("kept_epoch"):
            return dict.fromkeys(methods, False)
        kept = self._header.get("method")
        return {
            stage: method == kept or kept not in methods.values()
            for stage, method in methods.items()
        }

    def is_dropped(self, stage: str) -> bool:
        return not self.tuning_steps.get(stage.removeprefix("pre-"), True)

    @property
    def kept_history(self) -> list[dict[str, Any]]:
        return [row for row in self.history if not self.is_dropped(row["stage"])]

    @cached_property
    def _auto_options(self) -> dict[str, Any]:
        return read_config(self.folder / CONFIG).get("options", {}) if self.is_auto else {}

    @cached_property
    def _header(self) -> dict[str, Any]:
        try:
            with safe_open(self.folder / MODEL, "pt") as file:
                return dict(json.loads(file.metadata()["fieldmark"]))
        except (SafetensorError, OSError, ValueError, LookupError, TypeError):
            return {}
