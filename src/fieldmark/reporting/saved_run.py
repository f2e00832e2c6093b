"""What a finished run has saved, read without building its model."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fieldmark.evaluation.calibration import Calibration
from fieldmark.evaluation.ranking import hits
from fieldmark.evaluation.reliability import Reliability, reliability
from fieldmark.reporting.outputs import Outputs, Scored, read_outputs, run_folder
from fieldmark.runs.folder import HISTORY, METRICS, MODEL, SPLIT, RunFolder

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
        folder = run_folder(run)
        read = RunFolder(folder, {}, overwrite=False).read
        self.folder = folder
        self.name = folder.resolve().name
        self.metrics: dict[str, Any] = read(METRICS)
        self.history: list[dict[str, Any]] = read(HISTORY)["epochs"]
        self.classes: list[str] = self.metrics["classes"]
        self.splits = [each for each in SPLIT_WORDS if self.metrics[each]]
        self.split = next(iter(self.splits), None)
        self._photos = read(SPLIT)

    @cached_property
    def outputs(self) -> Outputs:
        return read_outputs(self.folder, self.split)

    @cached_property
    def training_photos(self) -> dict[str, list[Path]]:
        root = Path(self._photos["root"])
        photos: dict[str, list[Path]] = {name: [] for name in self.classes}
        for photo in self._photos["train"]:
            photos[photo["label"]].append(root / photo["path"])
        return photos

    @property
    def skipped(self) -> int:
        return len(self._photos.get("skipped", ()))

    @cached_property
    def calibration(self) -> Calibration | None:
        """The model's temperature; None if its file was not kept."""
        try:
            with safe_open(self.folder / MODEL, "pt") as file:
                saved = json.loads(file.metadata()["fieldmark"])["calibration"]
            return Calibration(photos=saved["photos"], temperature=saved["temperature"])
        except (SafetensorError, OSError, ValueError, LookupError, TypeError):
            return None

    @cached_property
    def marks(self) -> Marks:
        logits, labels = self.outputs.logits, self.outputs.labels
        calibration = self.calibration or Calibration()
        tops = [calibration.probabilities(rows).amax(1) for rows in logits.split(_ROWS_AT_ONCE)]
        predicted = logits.argmax(1)
        return Marks(predicted, torch.cat(tops), predicted == labels, hits(logits, labels, 5))
