"""The two kinds of work, as the process that trains goes through them."""

import shutil
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from fieldmark.errors import DivergenceError, FieldmarkError
from fieldmark.experiments.search import Trial, pruner
from fieldmark.inference.model import load
from fieldmark.inference.scoring import evaluate
from fieldmark.runs.folder import HISTORY, OUTPUTS, SPLIT, RunFolder
from fieldmark.runs.run import Run
from fieldmark.training.api import train


@dataclass(frozen=True)
class Failed:
    """Work that may succeed another time."""

    message: str
    details: str = ""


class _Pruned(Exception):
    pass


def guarded(task: Callable[[], Any]) -> Any:
    try:
        return task()
    except Exception as error:  # a researcher's own method may raise anything
        kind = "" if isinstance(error, FieldmarkError) else f"{type(error).__name__}: "
        return Failed(f"{kind}{error}", traceback.format_exc())


def run_trial(
    trial: Trial, given: Mapping[str, Any], known: Sequence[Trial], epochs: int, folder: Path
) -> Trial:
    """From its first epoch even after a kill, so that the pruner is asked at every one."""
    should_stop = pruner(known, epochs)
    curve: list[float] = []

    def on_epoch(row: dict[str, Any]) -> None:
        nonlocal trial
        trial = replace(trial, metric="balanced" if "val_balanced" in row else "top1")
        if row["epoch"] and not row["prelude"]:
            curve.append(row[f"val_{trial.metric}"])
            if should_stop(row["epoch"], curve[-1]):
                raise _Pruned

    settings = {**given, **trial.values, "score_test": False, "report": False}
    shutil.rmtree(folder, ignore_errors=True)
    started = time.perf_counter()
    try:
        run = train(out=folder, quiet=True, on_epoch=on_epoch, **settings)
        metrics = run.metrics
        kept = [row for row in _history(run) if row["epoch"] == metrics["kept_epoch"]][-1]
        score, loss = kept[f"val_{trial.metric}"], kept["val_loss"]
        trial = replace(trial, state="complete", score=score, loss=loss)
    except _Pruned:
        trial = replace(trial, state="pruned", score=max(curve))
    except DivergenceError:
        trial = replace(trial, state="diverged")
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return replace(trial, curve=curve, seconds=time.perf_counter() - started)


def run_cell(given: Mapping[str, Any], tests: Mapping[str, Path], folder: Path) -> dict[str, Any]:
    """The measured fields of a Result. After a kill it goes on from its last epoch."""
    try:
        run = train(out=folder, quiet=True, **{"report": False, **given, "score_test": True})
    except DivergenceError as error:
        shutil.rmtree(folder, ignore_errors=True)
        return {"error": str(error).partition(". ")[0] + ".", "diverged": True}
    metrics, outputs = run.metrics, load_file(folder / OUTPUTS)
    labels = outputs["test.labels"]
    hits = outputs["test.logits"].argmax(1) == labels
    model = load(run, device=given.get("device", "auto")) if tests else run
    # The run's own clock covers only its last sitting.
    epoch_seconds = sum(row.get("seconds", 0) for row in _history(run))
    return {
        **{key: metrics[key] for key in ("val", "test", "kept_epoch")},
        "counts": metrics["counts"] | {"skipped": len(_read(run, SPLIT)["skipped"])},
        "extra": {name: evaluate(model, path, quiet=True) for name, path in tests.items()},
        "seconds": max(metrics["training_seconds"], epoch_seconds),
        "hits": "".join(map(str, hits.int().tolist())),
        "labels": labels.tolist(),
    }


def _history(run: Run) -> list[dict[str, Any]]:
    return _read(run, HISTORY)["epochs"]


def _read(run: Run, name: str) -> dict[str, Any]:
    return RunFolder(run.folder, {}, overwrite=False).read(name)
