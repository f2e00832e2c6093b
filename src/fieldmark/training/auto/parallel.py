"""With several processes, each trains whole folds and candidates by itself."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from fieldmark import progress
from fieldmark.errors import FieldmarkError
from fieldmark.models.devices import is_out_of_memory
from fieldmark.progress import logger
from fieldmark.training.context import RunContext, load_run_backbone
from fieldmark.training.stage import Stage
from fieldmark.training.trainer import Trainer


def train_in_parallel(context: RunContext, stages: Sequence[Stage]) -> bool:
    """Leave a finished checkpoint of every fold, so that `fit_stage` only has to score them.

    A fold that fails here is left to `fit_stage`, where all processes meet the failure together.
    Callbacks exist in the first process alone, so they hear nothing until `report_epochs`.

    Returns:
        Whether there was work to share.
    """
    runtime = context.runtime
    jobs = [(stage, index) for stage in stages for index in range(len(stage.folds))]
    if min(runtime.ranks, len(jobs)) == 1:
        return False
    context.claim()
    logger.info(f"{len(jobs)} fine-tunings are shared among {runtime.ranks} processes.")
    with runtime.alone() as own, progress.using(progress.callbacks, ()):
        for stage, index in jobs[runtime.rank :: runtime.ranks]:
            # Folds must be equally long, so only a stage with one may end early.
            has_time = stage.has_time if len(stage.folds) == 1 else None
            try:
                backbone, splits = load_run_backbone(stage.config), stage.folds[index]
                trainer = Trainer(replace(context, runtime=own), stage.config, splits, backbone)
                trainer.fit(stage.fold_name(index), has_time)
            except FieldmarkError:
                continue
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
    return True


def report_epochs(history: Sequence[dict[str, Any]]) -> None:
    for row in history:
        for callback in progress.callbacks.get():
            callback.on_epoch_end(deepcopy(row))
