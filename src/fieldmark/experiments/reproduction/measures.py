"""Every quantity that the papers tabulate, as a function of finished cells."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from fieldmark.data.layouts import read_dataset
from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.evaluation.ranking import hits, negative_transfer, per_class_accuracy, win_ratio
from fieldmark.evaluation.retrieval import retrieval
from fieldmark.experiments.reproduction.paper_table import PaperTable
from fieldmark.experiments.results import CellResult
from fieldmark.inference.model import load
from fieldmark.inference.scoring import labelled_outputs

SHIFTED = "waterbirds"  # CUB's test birds on other backgrounds


def _drop(run: CellResult, split: str) -> float:
    if not (own := run.score(split)):
        raise FieldmarkError(f"No {split} photo is right, so there is no relative drop.")
    return (own - run.score(SHIFTED)) / own


def _train_top1(run: CellResult) -> float:
    rows = {row["epoch"]: row for row in run.open_run().history if not row["prelude"]}
    return rows[run.kept_epoch]["train_top1"]


def _probe_top1(run: CellResult) -> float:
    run.score("val")  # refuses a run without validation photos
    return max(row["val_top1"] for row in run.open_run().history if row["prelude"])


def _class_accuracy(run: CellResult, classes: Sequence[str], k: int) -> float:
    val = run.open_run().outputs("val")
    pairs = zip(val.classes, per_class_accuracy(val.logits, val.labels, k), strict=True)
    by_name = {name: share.item() for name, share in pairs if not share.isnan()}
    if absent := [name for name in classes if name not in by_name]:
        raise FieldmarkError(f"There are no validation photos of {truncate_list(absent)}.")
    return sum(by_name[name] for name in classes) / len(classes)


def _class_gain(run: CellResult, other: CellResult, classes: Sequence[str], k: int) -> float:
    return _class_accuracy(run, classes, k) - _class_accuracy(other, classes, k)


def _retrieval(run: CellResult, k: int, name: str) -> float:
    val = run.open_run().outputs("val")
    if (features := val.features) is None:
        raise FieldmarkError(f"{val.folder} holds no validation features.")
    return retrieval(features, val.labels, [k])[f"{name}@{k}"]


def _shifted_hits(run: CellResult, k: int) -> Tensor:
    assert run.cell is not None
    dataset = read_dataset(run.cell.tests[SHIFTED])
    samples = [sample for sample in dataset.samples if sample.split == "test"]
    model = load(run.open_run(), device=run.cell.config.runtime.device)
    logits, _, labels = labelled_outputs(model, dataset.root, samples)  # from stored features
    return hits(logits, labels, k)


def _shifted_wins(run: CellResult, other: CellResult, k: int, case: str) -> float:
    return win_ratio(_shifted_hits(run, k), _shifted_hits(other, k))[case]


def _negative_transfer(run: CellResult, scratch: CellResult) -> float:
    tests = (each.open_run().outputs("test") for each in (scratch, run))
    return negative_transfer(*(hits(test.logits, test.labels) for test in tests))


class Measure(NamedTuple):
    """How an entry is computed and shown."""

    of: Callable[..., float]  # of a result, any that it is set against, and the entry's arguments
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
    "map": Measure(partial(_retrieval, name="map"), is_percent=False),
    "precision": Measure(partial(_retrieval, name="precision"), is_percent=False),
    "time": Measure(lambda run, other: run.seconds / other.seconds, is_percent=False),
}


def is_shifted(table: PaperTable) -> bool:
    return any(MEASURES[entry.measure].is_shifted for entry in table.entries)
