"""The one reader of a finished run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fieldmark.runs.config_file import read_config
from fieldmark.runs.folder import CONFIG, HISTORY, METRICS, MODEL, PLAN, read_record
from fieldmark.runs.plan import Plan


@dataclass(frozen=True)
class Run:
    """A finished run. It serves as a path, so `fieldmark.load(run)` gives its model.

    Attributes:
        folder: The run folder. Its files are read when they are asked for.

    Example:
        >>> run = fieldmark.Run(Path("runs/moths"))
        >>> run.metrics["val"]["top1"], run.history[-1]["epoch"]
    """

    folder: Path

    @property
    def model_path(self) -> Path:
        """The model file."""
        return self.folder / MODEL

    @property
    def metrics(self) -> dict[str, Any]:
        """What `metrics.json` holds."""
        return read_record(self.folder / METRICS)

    @property
    def config(self) -> dict[str, Any]:
        """Every resolved setting, with the method's own under "options"."""
        return read_config(self.folder / CONFIG)

    @property
    def history(self) -> list[dict[str, Any]]:
        """A row for each epoch. `prelude` marks those of a method that was fitted first."""
        rows = read_record(self.folder / HISTORY)["epochs"]
        # The first release marked them by the stage's name alone.
        return [{"prelude": row["stage"].startswith("pre-")} | row for row in rows]

    @property
    def plan(self) -> Plan | None:
        """The `stages` of `auto` with their scores, and the name of the `selected` one."""
        if not (self.folder / PLAN).exists():
            return None
        return Plan.from_json(read_record(self.folder / PLAN))

    def __fspath__(self) -> str:
        return str(self.folder)
