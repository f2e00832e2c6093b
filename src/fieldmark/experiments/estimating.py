"""`--dry-run`: what is left of a study, and how long it would take in this process."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from fieldmark import progress
from fieldmark.config.run_config import RunConfig
from fieldmark.data.names import pluralise
from fieldmark.engine.runtime import launch
from fieldmark.experiments.jobs import Job
from fieldmark.experiments.sources import write_table
from fieldmark.experiments.store import Store
from fieldmark.experiments.tasks import Failed, guarded
from fieldmark.progress import logger
from fieldmark.training.api import train
from fieldmark.training.auto.cost_model import Speed, measure_speed
from fieldmark.training.context import load_run_backbone

_TIMED_STEPS = 2  # after as many to warm up
_NOT_TIMED = ("data", "seed", "shots", "rate", "image_column", "label_column")


class _Pace(NamedTuple):
    config: RunConfig
    speed: Speed
    step: float  # seconds a photo, in the method's own step
    prelude: float  # the same for an epoch before it, such as a probe's


def estimate(jobs: Sequence[Job], store: Store, only_tune: bool = False) -> dict[str, Any]:
    """Finished work of the same row and column gives the time; failing that, a few timed steps."""
    stored = [None if only_tune else job.stored(store) for job in jobs]
    known = {_place(job): r.seconds for job, r in zip(jobs, stored, strict=True) if r and r.test}
    paces: dict[str, _Pace | Failed] = {}
    seconds, trials, searches = 0.0, 0, set()
    problems: dict[str, str] = {}
    for job in (job for job, result in zip(jobs, stored, strict=True) if result is None):
        trainings = 0 if only_tune else 1
        if job.search and job.search.name not in searches:
            searches.add(job.search.name)
            left = job.search.budget - len(job.search.finished)
            trials, trainings = trials + left, trainings + left
        if not trainings:
            continue
        if job.resolved.method is None or _place(job) in known:
            seconds += trainings * (known.get(_place(job)) or job.resolved.options.seconds)
            continue
        given = {key: value for key, value in job.given.items() if key not in _NOT_TIMED}
        key = json.dumps([given, str(job.source.root)], sort_keys=True, default=repr)
        if key not in paces:
            logger.info(f"Timing {job.cell.arm} on {job.cell.dataset}.")
            paces[key] = guarded(partial(_pace, job, given))
        pace = paces[key]
        if isinstance(pace, Failed):
            problems[job.cell.arm] = pace.message
        else:
            training, test = _seconds(job, pace)
            seconds += trainings * training + (0 if only_tune else test)
    return {
        "cells": 0 if only_tune else len(jobs),
        "finished": sum(result is not None for result in stored),
        "trials": trials,
        "seconds": seconds,
        "problems": problems,
    }


def describe_estimate(figures: Mapping[str, Any]) -> str:
    work = [f"{pluralise(figures['trials'], 'trial')} to run"] * (figures["trials"] > 0)
    if figures["cells"]:
        work.insert(0, f"{pluralise(figures['cells'], 'cell')}, {figures['finished']:,} finished")
    time = f"About {progress.duration(figures['seconds'])} in one process on this machine"
    lines = [
        f"{'; '.join(work) or 'Nothing to run'}.",
        f"{time}{', less what pruning saves' * (figures['trials'] > 0)}.",
    ]
    lines += [f"{arm} would fail: {why}" for arm, why in figures.get("problems", {}).items()]
    return "\n".join(lines)


def _place(job: Job) -> tuple[str, str, str]:
    return job.cell.arm, job.cell.dataset, job.cell.amount


def _pace(job: Job, given: Mapping[str, Any]) -> _Pace:
    """Train the method itself on a few of the training photos, in a temporary folder."""
    config, settings = job.resolved, job.resolved.optim
    backbone = load_run_backbone(config)
    samples = job.source.splits(job.resolved.data).train
    one_each = list({sample.label: sample for sample in samples}.values())
    few = list(dict.fromkeys([*one_each, *samples]))[: max(settings.batch_size, 2)]
    rows: list[dict[str, Any]] = []
    brief = {"epochs": 2, "steps_per_epoch": _TIMED_STEPS, "val_fraction": 0, "report": False}
    with TemporaryDirectory(prefix="fieldmark-") as folder:
        table = Path(folder, "few.csv")
        write_table(table, job.source.root, few)
        train(table, Path(folder, "run"), quiet=True, on_epoch=rows.append, **{**given, **brief})
    per_photo = [row.get("seconds", 0) / (_TIMED_STEPS * settings.batch_size) for row in rows]
    # Without cached views, the frozen blocks run in every pass.
    is_cached = config.caches_features
    blocks = int(config.model.blocks) if is_cached else 0
    speed = launch(config.runtime, partial(measure_speed, backbone, blocks, 2))
    if not is_cached:
        speed = Speed(0.0, speed.frozen + speed.forward, 0.0)
    prelude = sum(s for s, row in zip(per_photo, rows, strict=True) if row["prelude"])
    return _Pace(config, speed, per_photo[-1], prelude)


def _seconds(job: Job, pace: _Pace) -> tuple[float, float]:
    """For training, and for scoring the test photos."""
    settings, speed = pace.config.optim, pace.speed
    splits = job.source.splits(job.resolved.data)
    train_photos, val_photos = len(splits.train), len(splits.val)
    steps = settings.steps_per_epoch or math.ceil(train_photos / settings.batch_size)
    photos = steps * settings.batch_size
    epochs = settings.epochs if pace.step else 0
    encoding = (train_photos * pace.config.fixed_views + val_photos) * speed.frozen
    start = (train_photos + val_photos) * speed.forward + photos * pace.prelude
    training = encoding + start + epochs * (photos * pace.step + val_photos * speed.forward)
    return training, len(splits.test) * (speed.frozen + speed.forward)
