"""Every quantity that the papers tabulate, of finished trainings."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file
from torch import Tensor

from fieldmark.data.layouts import read_dataset
from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.evaluation.ranking import hits, negative_transfer, per_class_accuracy, win_ratio
from fieldmark.evaluation.retrieval import retrieval
from fieldmark.experiments.cells import Cell, Result
from fieldmark.experiments.reproduction.plan import Plan
from fieldmark.inference.model import load
from fieldmark.inference.scoring import labelled_outputs
from fieldmark.runs.folder import HISTORY, METRICS, OUTPUTS, RunFolder

SHIFTED = "waterbirds"


class Finished:
    """A cell's result, and what its run folder holds."""

    def __init__(self, cell: Cell, result: Result, study: Path) -> None:
        assert result.run is not None
        self.cell = cell
        self.result = result
        self.folder = study / result.run

    def score(self, split: str, name: str = "top1") -> float:
        scores = (self.result.extra | {"val": self.result.val, "test": self.result.test})[split]
        if scores is None:
            raise FieldmarkError(f"There are no {split} photos.")
        return scores[name]

    def read(self, name: str) -> dict[str, Any]:
        return RunFolder(self.folder, {}, overwrite=False).read(name)

    def outputs(self, split: str, kind: str = "logits") -> tuple[Tensor, Tensor]:
        """The logits or features, and the labels."""
        try:
            tensors = load_file(self.folder / OUTPUTS)
            return tensors[f"{split}.{kind}"].float(), tensors[f"{split}.labels"]
        except (OSError, KeyError) as error:
            raise FieldmarkError(f"{self.folder / OUTPUTS} holds no {split} {kind}.") from error

    def history(self, is_probe: bool) -> list[dict[str, Any]]:
        rows = self.read(HISTORY)["epochs"]
        return [row for row in rows if row["stage"].startswith("pre-") == is_probe]

    @cached_property
    def shifted(self) -> tuple[Tensor, Tensor]:
        """Logits and labels of the shifted test photos."""
        dataset = read_dataset(self.cell.tests[SHIFTED])
        samples = [sample for sample in dataset.samples if sample.split == "test"]
        model = load(self.folder, device=self.cell.settings.get("device", "auto"))
        logits, _, labels = labelled_outputs(model, dataset.root, samples)
        return logits, labels


def _drop(run: Finished, split: str) -> float:
    if not (own := run.score(split)):
        raise FieldmarkError(f"No {split} photo is right, so there is no relative drop.")
    return (own - run.score(SHIFTED)) / own


def _train_top1(run: Finished) -> float:
    rows = {row["epoch"]: row for row in run.history(is_probe=False)}
    return rows[run.result.kept_epoch]["train_top1"]


def _probe_top1(run: Finished) -> float:
    run.score("val")
    return max(row["val_top1"] for row in run.history(is_probe=True))


def _class_accuracy(run: Finished, classes: Sequence[str], k: int) -> float:
    shares = per_class_accuracy(*run.outputs("val"), k)
    pairs = zip(run.read(METRICS)["classes"], shares, strict=True)
    by_name = {name: share.item() for name, share in pairs if not share.isnan()}
    if absent := [name for name in classes if name not in by_name]:
        raise FieldmarkError(f"There are no validation photos of {truncate_list(absent)}.")
    return sum(by_name[name] for name in classes) / len(classes)


def _class_gain(run: Finished, other: Finished, classes: Sequence[str], k: int) -> float:
    return _class_accuracy(run, classes, k) - _class_accuracy(other, classes, k)


def _retrieval(name: str) -> Callable[[Finished, int], float]:
    return lambda run, k: retrieval(*run.outputs("val", "features"), [k])[f"{name}@{k}"]


def _shifted_wins(run: Finished, other: Finished, k: int, case: str) -> float:
    return win_ratio(hits(*run.shifted, k), hits(*other.shifted, k))[case]


def _negative_transfer(run: Finished, scratch: Finished) -> float:
    return negative_transfer(hits(*scratch.outputs("test")), hits(*run.outputs("test")))


class Measure(NamedTuple):
    of: Callable[..., float]  # a training, the one that it is set against, the entry's arguments
    is_percent: bool = True
    is_shifted: bool = False


MEASURES = {
    "top1": Measure(lambda run: run.score("test")),
    "val_top1": Measure(lambda run: run.score("val")),
    "train_top1": Measure(_train_top1),
    "probe_top1": Measure(_probe_top1),
    "gap": Measure(lambda run: _train_top1(run) - run.score("val")),
    "class_accuracy": Measure(_class_accuracy),
    "class_gain": Measure(_class_gain),
    "negative_transfer": Measure(_negative_transfer),
    "shifted_top1": Measure(lambda run: run.score(SHIFTED), is_shifted=True),
    "drop": Measure(lambda run: _drop(run, "test"), is_shifted=True),
    "drop_from_val": Measure(lambda run: _drop(run, "val"), is_shifted=True),
    "shifted_wins": Measure(_shifted_wins, is_shifted=True),
    "val_ece": Measure(lambda run: run.score("val", "ece_uncalibrated"), is_percent=False),
    "map": Measure(_retrieval("map"), is_percent=False),
    "precision": Measure(_retrieval("precision"), is_percent=False),
    "time": Measure(lambda run, other: run.result.seconds / other.result.seconds, is_percent=False),
}


def is_shifted(plan: Plan) -> bool:
    return any(MEASURES[entry.measure].is_shifted for entry in plan.entries)
