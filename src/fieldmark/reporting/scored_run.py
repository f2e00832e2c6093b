"""A run as the pages show it: under one name, and scored on one split."""

from functools import cached_property
from pathlib import PurePath
from typing import Any

from fieldmark.analysis.errors import RunPredictions
from fieldmark.data.boxes import PhotoRef
from fieldmark.evaluation.by_class import TOP_K
from fieldmark.evaluation.calibration import Calibration
from fieldmark.models.weights import read_header
from fieldmark.runs.folder import CONFIG
from fieldmark.runs.outputs import ScoredSplit, learnt_splits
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
        self.shows_top5 = len(self.classes) > TOP_K
        self.config = run.config if (run.folder / CONFIG).exists() else {}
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
    def training_photos(self) -> dict[str, list[PhotoRef]]:
        """All that the model learnt from, by class."""
        learnt = self.data.by_class(*learnt_splits(self.config))
        return {name: [] for name in self.classes} | learnt

    @cached_property
    def calibration(self) -> Calibration | None:
        """The model's temperature and held-out photos; None if its file was not kept."""
        header = read_header(self.run.model_path)
        if not (saved := header.get("calibration")):
            return None
        return Calibration(
            photos=saved["photos"],
            temperature=saved["temperature"],
            unknown_below=saved.get("unknown_below"),
            ood_scores=tuple(saved.get("familiarities", ())),
            unscored_classes=saved.get("unscored_classes", 0),
            tuned_further=saved.get("tuned_further", False),
            on_chosen=header.get("on_chosen", False),
            after_chosen=header.get("after_chosen", False),
            **header.get("held_out", {}),
        )

    @property
    def learnt_validation(self) -> bool:
        """Whether the model learnt from the validation photos once they had been scored."""
        return "val" in learnt_splits(self.config)

    @property
    def is_frozen(self) -> bool:
        """Whether the model's backbone is still the pretrained one."""
        if self.is_auto:
            return not self.kept_stages
        return self.metrics["method"] == "probe" or self.config.get("blocks") == 0

    @property
    def has_model(self) -> bool:
        """A study deletes its runs' model files, unless it is told to keep them."""
        return self.run.model_path.is_file()

    @property
    def backbones(self) -> list[str]:
        """An ensemble has several. The first is the one that may have been fine-tuned."""
        members = (member["architecture"] for member in self.metrics.get("members", ()))
        return [PurePath(self.metrics["backbone"]).name, *members]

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
