"""A run as the pages show it: under one name, and scored on one split."""

from functools import cached_property
from pathlib import Path
from typing import Any

from fieldmark.analysis.errors import RunPredictions
from fieldmark.evaluation.calibration import Calibration
from fieldmark.models.weights import read_header
from fieldmark.runs.outputs import ScoredSplit
from fieldmark.runs.run import Run

SPLIT_WORDS: dict[ScoredSplit, str] = {"test": "test", "val": "validation"}


class ScoredRun:
    """What a page derives from a `Run`. The default split is test, else val, else None."""

    def __init__(self, run: Run, name: str = "", split: ScoredSplit | None = None) -> None:
        self.run, self.metrics, self.history, self.data = run, run.metrics, run.history, run.split
        self.name = name or run.folder.resolve().name
        self.split = split or next((each for each in SPLIT_WORDS if self.metrics[each]), None)
        self.split_name = self.split and SPLIT_WORDS[self.split]
        self.classes: list[str] = self.metrics["classes"]
        self.is_auto: bool = self.metrics["method"] == "auto"
        self.epoch_stages = list(dict.fromkeys(r["stage"] for r in self.history if "loss" in r))
        # The stages in which `auto` fine-tuned, split by whether the model can stem from them.
        stages = plan.stages if self.is_auto and (plan := run.plan) else []
        tuned = [stage.name for stage in stages if stage.name in self.epoch_stages]
        self.kept_stages = [name for name in tuned if name in run.possible_winners]
        self.dropped_stages = [name for name in tuned if name not in self.kept_stages]

    @cached_property
    def predictions(self) -> RunPredictions:
        return RunPredictions(self.run.outputs(self.split), self.calibration or Calibration())

    @cached_property
    def training_photos(self) -> dict[str, list[Path]]:
        return {name: [] for name in self.classes} | self.data.by_class("train")

    @cached_property
    def calibration(self) -> Calibration | None:
        """The model's temperature; None if its file was not kept."""
        saved = read_header(self.run.model_path).get("calibration")
        return saved and Calibration(photos=saved["photos"], temperature=saved["temperature"])

    @property
    def learnt_validation(self) -> bool:
        """Whether the model learnt from the validation photos once they had been scored."""
        return self.is_auto and self.run.config.get("options", {}).get("use_validation", False)

    @property
    def has_kept_epochs(self) -> bool:
        return any("loss" in row for row in self.kept_history)

    @cached_property
    def kept_history(self) -> list[dict[str, Any]]:
        """The history without the stages that `auto` tried and dropped."""
        kept, is_kept = [], True
        for row in reversed(self.history):  # a warm-up is kept if the stage after it is
            if not row["prelude"]:
                is_kept = row["stage"] not in self.dropped_stages
            if is_kept:
                kept.append(row)
        return kept[::-1]
