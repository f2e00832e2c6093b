"""`fieldmark.train`."""

from collections.abc import Callable
from functools import partial
from os import PathLike
from typing import Any

from fieldmark.algorithms.base import Method
from fieldmark.engine.runtime import launch
from fieldmark.errors import FieldmarkError
from fieldmark.runs.files import user_path
from fieldmark.runs.run import Run
from fieldmark.training.job import run_job
from fieldmark.training.request import Request, merge


def train(
    data: str | PathLike[str] | None = None,
    out: str | PathLike[str] | None = None,
    *,
    method: str | type[Method] | None = None,
    backbone: str | PathLike[str] | None = None,
    config: str | PathLike[str] | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    on_epoch: Callable[[dict[str, Any]], None] | None = None,
    **settings: Any,
) -> Run:
    """Train a classifier on `data` into the folder `out`. Called again, it resumes.

    `settings` takes any run setting (size, epochs, shots, seed, recipe...) and any option of the
    method; one that is None keeps its default. They override `config`, which overrides the recipe.
    `on_epoch` gets each row of the history once its checkpoint is written; it may raise to stop.
    """
    if out is None:
        raise FieldmarkError("Give `out`: the folder that the run is written to.")
    flags = {"data": data, "method": method, "backbone": backbone, **settings}
    given = merge(
        None if config is None else user_path(config),
        {name: value for name, value in flags.items() if value is not None},
    )
    request = Request(
        given=given, out=user_path(out), overwrite=overwrite, quiet=quiet, on_epoch=on_epoch
    )
    launch(request.resolve().settings, partial(run_job, request))
    return Run(request.out)
