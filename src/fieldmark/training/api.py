"""`fieldmark.train`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

from fieldmark.algorithms.base import Method
from fieldmark.config.overrides import merge_overrides
from fieldmark.config.run_config import resolve
from fieldmark.config.settings import LAYOUT_SETTINGS
from fieldmark.data.layouts.in_memory import Data, as_path, is_several
from fieldmark.errors import FieldmarkError
from fieldmark.progress import Callback
from fieldmark.runs.config_file import inherited_settings
from fieldmark.runs.files import user_path
from fieldmark.runs.folder import CONFIG
from fieldmark.runs.run import Run
from fieldmark.training.job import TrainingJob


def train(
    data: Data | None = None,
    out: str | PathLike[str] | None = None,
    *,
    classes: str | PathLike[str] | Sequence[str] | None = None,
    taxonomy: str | PathLike[str] | None = None,
    method: str | type[Method] | None = None,
    backbone: str | PathLike[str] | None = None,
    config: str | PathLike[str] | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    on_epoch: Callable[[dict[str, Any]], None] | None = None,
    callback: Callback | None = None,
    **settings: Any,
) -> Run:
    """Train a classifier. Called again with the same arguments, it resumes.

    Args:
        data: Class folders, a label file or a benchmark's folder, unless `config` names them; a
            DataFrame with a table's columns; (photo, label) pairs; or a list of such sources.
            What is not a path is first written to the folder `data` in `out`.
        out: The run folder.
        classes: Class names, or a file with one on each line, or a table with `label` and an
            optional `description`. These classes need no photos, so `data` may be left out.
        taxonomy: A table with `label` and then coarser levels, finest first. The model keeps it,
            so that an unsure photo can fall back to a coarser level.
        method: A method's name, FILE.py:Class or a class. By default `auto`.
        backbone: A short name such as siglip2-base, a timm name, hf-hub:OWNER/NAME,
            local-dir:FOLDER, an earlier run or a weights file. By default `auto` chooses one,
            and the other methods use dinov2-small.
        config: A TOML file of settings, such as an earlier run's config.toml.
        overwrite: Replace a different run in `out`.
        quiet: Log nothing.
        on_epoch: A function that serves as a callback's `on_epoch_end`.
        callback: Receives the stages, the progress, the epochs and each saved model.
        **settings: Any run setting (size, epochs, shots, seed...) or option of the method. They
            override `config`, which overrides the recipe. One that is None keeps its default.

    Returns:
        The finished run.

    Raises:
        FieldmarkError: For input that the caller can fix, and if training diverges.

    Example:
        >>> run = fieldmark.train("photos/", "runs/moths", method="protoreg", epochs=20)
        >>> run.metrics["val"]["top1"]
    """
    if out is None:
        raise FieldmarkError("Give `out`: the folder that the run is written to.")
    folder = user_path(out)
    if data is not None and not isinstance(data, str | PathLike):
        # With several sources, these say how to read each, and not their joint table.
        names = settings.keys() & LAYOUT_SETTINGS if is_several(data) else ()
        data = as_path(data, folder / "data", **{name: settings.pop(name) for name in names})
    flags = {"data": data, "classes": classes, "method": method, "backbone": backbone, **settings}
    flags["taxonomy"] = taxonomy
    overrides = merge_overrides(None if config is None else user_path(config), flags)
    callbacks = [each for each in (on_epoch and _OnEpoch(on_epoch), callback) if each]
    inherited = {} if overwrite else inherited_settings(folder / CONFIG)
    return TrainingJob(resolve(inherited | overrides), folder, overwrite, quiet, callbacks).run()


@dataclass
class _OnEpoch(Callback):
    """The argument `on_epoch` as a callback."""

    function: Callable[[dict[str, Any]], None]

    def on_epoch_end(self, row: dict[str, Any]) -> None:
        self.function(row)
