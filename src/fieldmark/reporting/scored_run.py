"""A run as the pages show it: under one name, and scored on one split."""

from functools import cached_property
from pathlib import Path
from typing import Any

from fieldmark.analysis.errors import Predictions
from fieldmark.evaluation.calibration import Calibration
from fieldmark.inference.model_file import read_header
from fieldmark.runs.outputs import ScoredSplit
from fieldmark.runs.run import Run

SPLIT_WORDS: dict[ScoredSplit, str] = {"test": "test", "val": "validation"}


class ScoredRun:
    """What a page derives from a `Run`. The default split is test, else val, else None."""

    def __init__(self, run: Run, name: str = "", split: ScoredSplit | None = None) -> None:
        self.run, self.metrics, self.history, self.data = run, run.metrics, run.history, run.split
        self.name = name or run.folder.resolve().name
        self.split = split or next((each for each in SPLIT_WORDS if self.metrics[each]), None)
        self.classes: list[str] = self.metrics["classes"]
        self.is_auto: bool = self.metrics["method"] == "auto"

    @cached_property
    def predictions(self) -> Predictions:
        return Predictions(self.run.outputs(self.split), self.calibration or Calibration())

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

    @cached_property
    def tuned_stages(self) -> dict[str, bool]:
        """The stages in which `auto` fine-tuned, each with whether the model can stem from it."""
        if not self.is_auto or (plan := self.run.plan) is None:
            return {}
        with_epochs = {row["stage"] for row in self.history if "loss" in row}
        names = [stage.name for stage in plan.stages if stage.name in with_epochs]
        if plan.selected is None:  # not recorded: any of them, unless no epoch was kept
            return dict.fromkeys(names, bool(self.metrics.get("kept_epoch")))
        return {name: name == plan.selected for name in names}

    @cached_property
    def kept_history(self) -> list[dict[str, Any]]:
        """The history without the stages that `auto` tried and dropped."""
        kept, is_kept = [], True
        for row in reversed(self.history):  # a prelude shares the fate of the stage after it
            if not row["prelude"]:
                is_kept = self.tuned_stages.get(row["stage"], True)
            if is_kept:
                kept.append(row)
        return kept[::-1]
