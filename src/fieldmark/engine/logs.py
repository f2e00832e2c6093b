"""Experiment trackers: TensorBoard, MLflow and Weights & Biases. Each is imported when used."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

from filelock import FileLock

from fieldmark.errors import FieldmarkError, require
from fieldmark.progress import Callback, logger


@dataclass(frozen=True, kw_only=True)
class TrackedRun:
    """What the trackers call a run, and where they keep it."""

    name: str
    events: Path  # TensorBoard's folder for this run
    store: Path  # the folder of MLflow's and W&B's files, which the runs of a study share
    study: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)


class Tracker(Protocol):
    """One library's record of a run. `key` is the same when the run is resumed."""

    extra: ClassVar[str]
    modules: ClassVar[tuple[str, ...]]

    def __init__(self, run: TrackedRun, key: str, settings: Mapping[str, Any]) -> None: ...

    def log(self, numbers: dict[str, float], epoch: int) -> None: ...

    def close(self, scores: dict[str, float] | None, facts: dict[str, str]) -> None:
        """`scores` is None for a run that stopped before its end."""


class TensorBoard:
    """Through Fabric's logger."""

    extra: ClassVar[str] = "research"
    modules: ClassVar[tuple[str, ...]] = ("tensorboard",)

    def __init__(self, run: TrackedRun, key: str, settings: Mapping[str, Any]) -> None:
        from lightning_fabric.loggers import TensorBoardLogger

        self.logger = TensorBoardLogger(run.events.parent, name=run.events.name, version="")

    def log(self, numbers: dict[str, float], epoch: int) -> None:
        self.logger.log_metrics(numbers, step=epoch)

    def close(self, scores: dict[str, float] | None, facts: dict[str, str]) -> None:
        if scores:
            self.log(scores, 0)
        self.logger.finalize("success")


class MLflow:
    """Through a client of its own, which leaves a script's active MLflow run alone."""

    extra: ClassVar[str] = "tracking"
    modules: ClassVar[tuple[str, ...]] = ("mlflow",)

    def __init__(self, run: TrackedRun, key: str, settings: Mapping[str, Any]) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # the import reads it
        import mlflow
        from mlflow.entities import Param

        store, is_local = run.store.absolute(), not mlflow.is_tracking_uri_set()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or run.study or "fieldmark"
        # A study's workers would otherwise race to create the tables and the experiment.
        with FileLock(store / ".mlflow.lock"):
            # SQLAlchemy decodes a URI's path, and ends it at a question mark.
            file = (store / "mlflow.db").as_posix().replace("%", "%25").replace("?", "%3F")
            self.client = mlflow.MlflowClient(f"sqlite:///{file}" if is_local else None)
            if found := self.client.get_experiment_by_name(name):
                experiment = found.experiment_id
            else:
                artifacts = (store / "mlflow-artifacts").as_uri() if is_local else None
                experiment = self.client.create_experiment(name, artifacts)
        unfinished = f"tags.fieldmark_key = '{key}' AND attributes.status != 'FINISHED'"
        if earlier := self.client.search_runs([experiment], unfinished):
            self.id = earlier[0].info.run_id
            self.client.update_run(self.id, status="RUNNING")
        else:
            tags = {**run.tags, "fieldmark_key": key}
            self.id = self.client.create_run(experiment, tags=tags, run_name=run.name).info.run_id
            params = [Param(name, str(value)) for name, value in settings.items()]
            self.client.log_batch(self.id, params=params)

    def log(self, numbers: dict[str, float], epoch: int) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        # MLflow refuses other characters in a name.
        named = {re.sub(r"[^\w./ -]", "_", name): value for name, value in numbers.items()}
        self.client.log_batch(self.id, [Metric(*item, now, epoch) for item in named.items()])

    def close(self, scores: dict[str, float] | None, facts: dict[str, str]) -> None:
        self.log(scores or {}, 0)
        for name, fact in facts.items():
            self.client.set_tag(self.id, name, fact)
        self.client.set_terminated(self.id, "KILLED" if scores is None else "FINISHED")


class WandB:
    """Offline unless WANDB_MODE says otherwise. An offline run cannot be reopened."""

    extra: ClassVar[str] = "tracking"
    modules: ClassVar[tuple[str, ...]] = ("wandb",)

    def __init__(self, run: TrackedRun, key: str, settings: Mapping[str, Any]) -> None:
        mode: Any = os.environ.get("WANDB_MODE") or "offline"
        if is_offline := mode == "offline":
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self.run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or "fieldmark",
            dir=os.environ.get("WANDB_DIR") or run.store,
            name=run.name,
            group=run.study,
            config={**settings, **run.tags},
            mode=mode,
            reinit="create_new",  # a script's own run stays open
            settings=wandb.Settings(
                console="off",
                silent=True,
                x_disable_stats=is_offline,  # its monitors may ask services about the machine
                x_disable_machine_info=is_offline,
            ),
        )
        self.run.define_metric("*", step_metric="epoch")  # each stage counts its epochs anew

    def log(self, numbers: dict[str, float], epoch: int) -> None:
        self.run.log({**numbers, "epoch": epoch})

    def close(self, scores: dict[str, float] | None, facts: dict[str, str]) -> None:
        self.run.summary.update({**(scores or {}), **facts})
        self.run.finish(exit_code=int(scores is None))


TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "mlflow": MLflow, "wandb": WandB}


def require_trackers(names: Sequence[str]) -> None:
    for name in names:
        require(TRACKERS[name].extra, f"The setting {name}", *TRACKERS[name].modules)


class Tracking(Callback):
    """Sends a run to its trackers. Nothing is written before `open`.

    A tracker that fails to open stops the run. One that fails later is dropped with a warning,
    since the training is worth more than its copy of the history.
    """

    def __init__(self) -> None:
        self._trackers: dict[str, Tracker] = {}

    def open(
        self, names: Sequence[str], run: TrackedRun, key: str, settings: Mapping[str, Any]
    ) -> None:
        for name in names:
            try:
                self._trackers[name] = TRACKERS[name](run, key, dict(_flattened(settings, ".")))
            except Exception as error:  # the libraries share no base class, and wrap few causes
                raise FieldmarkError(
                    f"Cannot start logging to {name}: {str(error).rstrip('.')}. Mend that, or "
                    f"run again with --set {name}=false."
                ) from error

    def on_epoch_end(self, row: dict[str, Any]) -> None:
        numbers = _numbers({row["stage"]: row})
        self._send(lambda tracker: tracker.log(numbers, row["epoch"]))

    def close(self, metrics: Mapping[str, Any] | None = None) -> None:
        """With the content of metrics.json, if the run has finished. Further calls do nothing."""
        scores = None if metrics is None else _numbers(metrics)
        facts = {k: v for k, v in _flattened(metrics or {}, ".") if isinstance(v, str)}
        self._send(lambda tracker: tracker.close(scores, facts))
        self._trackers.clear()

    def _send(self, action: Callable[[Tracker], None]) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                action(tracker)
            except Exception as error:
                del self._trackers[name]
                logger.warning(f"Note: logging to {name} failed, and has stopped: {error}")


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in _flattened(values, "/") if isinstance(value, float)}


def _flattened(values: Mapping[str, Any], separator: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}{separator}{k}", v) for k, v in _flattened(value, separator))
        else:
            yield name, value
