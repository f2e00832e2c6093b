"""How a run gets from its photos to a net: in one stage, or as `auto` plans it."""

from dataclasses import dataclass
from typing import Protocol

from fieldmark.config.run_config import RunConfig
from fieldmark.data.dataset import Splits
from fieldmark.training.context import RunContext
from fieldmark.training.stage import FitResult, Stage, fit_stage


class Strategy(Protocol):
    """Decides which stages to fit, and whose result to keep. It is given no test photos."""

    @property
    def splits(self) -> Splits:
        """After `run`, the photos that it used."""

    def run(self) -> FitResult: ...


@dataclass(frozen=True)
class SingleStage:
    """The named method, on the run's own split."""

    context: RunContext
    config: RunConfig
    splits: Splits

    def run(self) -> FitResult:
        stage = Stage(name="tuning", config=self.config, folds=[self.splits])
        return fit_stage(self.context, stage)
