"""ProtoReg, with prototypes that are class means."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import Tensor

from fieldmark.algorithms.base import Batch, Method, Task
from fieldmark.models.net import Net
from fieldmark.options import option
from fieldmark.parts.copies import eval_mode
from fieldmark.parts.prototypes import PrototypeBank, protoreg_loss

Window = Literal["all", "early", "middle", "late"] | tuple[float, float]

WINDOWS = {"all": (0.0, 1.0), "early": (0.0, 0.3), "middle": (0.3, 0.6), "late": (0.6, 1.0)}
WINDOW_HELP = "when the term is on: a name, or start,end as shares of the run"


@dataclass(frozen=True, kw_only=True)
class PrototypeOptions:
    """The options that `protoreg` and `protoreg-lp` share."""

    aggr_weight: float = option(10.0, "the pull to the class's own prototype", at_least=0)
    sep_weight: float = option(1.0, "the push from the other prototypes", at_least=0)
    aggr_window: Window = option("all", WINDOW_HELP, at_least=0, at_most=1)
    sep_window: Window = option("all", WINDOW_HELP, at_least=0, at_most=1)

    def __post_init__(self) -> None:
        for window in (self.aggr_window, self.sep_window):
            if isinstance(window, tuple) and window[0] >= window[1]:
                raise ValueError(f"A window must start before it ends, but it is {window}.")


@dataclass(frozen=True, kw_only=True)
class ProtoRegOptions(PrototypeOptions):
    refine: Literal["bank", "epoch", "step", "none"] = option(
        "bank",
        "bank: means of the last epoch's training features; epoch, step: encode the training "
        "photos again that often; none: keep the pretrained means",
    )


class PrototypeMethod(Method):
    """What both kinds of ProtoReg share: the weighted terms, each inside its window."""

    needs_pixels = False
    epoch = 0

    def before_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def terms(self, features: Tensor, prototypes: Tensor, labels: Tensor) -> dict[str, Tensor]:
        aggregation, separation = protoreg_loss(features, prototypes, labels)
        options = self.options
        aggr_weight = options.aggr_weight if self._is_open(options.aggr_window) else 0.0
        sep_weight = options.sep_weight if self._is_open(options.sep_window) else 0.0
        return {
            "ce": self.ce(self.net.head(features), labels),
            "aggr": aggregation * aggr_weight,
            "sep": separation * sep_weight,
        }

    def _is_open(self, window: Window) -> bool:
        start, end = WINDOWS[window] if isinstance(window, str) else window
        return start <= (self.epoch + 0.5) / self.epochs < end


class ProtoReg(PrototypeMethod):
    """Pull features to their class's mean and away from the other classes' means."""

    Options = ProtoRegOptions
    space: ClassVar = {
        "aggr_weight": (0, 1, 5, 10, 15, 20, 25),
        "sep_weight": (0, 0.01, 0.1, 1, 3, 5),
    }

    def __init__(self, net: Net, options: ProtoRegOptions, task: Task) -> None:
        super().__init__(net, options, task)
        self.bank = PrototypeBank(task.classes, net.head.in_features)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        features = self.net.features(batch.images)  # (B, D)
        if self.options.refine == "bank":
            self.bank.add(features, batch.labels)
        return self.terms(features, self.bank.prototypes, batch.labels)

    def setup(self) -> None:
        self._encode_prototypes()

    def after_step(self) -> None:
        if self.options.refine == "step":
            self._encode_prototypes()

    def after_epoch(self) -> None:
        if self.options.refine == "bank":
            self.bank.refresh()
        elif self.options.refine == "epoch":
            self._encode_prototypes()

    def _encode_prototypes(self) -> None:
        with eval_mode(self.net):
            self.bank.add(self.task.train.encode(self.net.features), self.task.train.labels)
        self.bank.refresh()
