"""A method of one's own: fieldmark train DATA --out RUN --method centre_loss.py:CentreLoss"""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from fieldmark import Batch, Method, Net, PrototypeBank, Task, option


@dataclass(frozen=True, kw_only=True)
class CentreOptions:
    weight: float = option(1.0, "the pull to the class's centre", at_least=0)


class CentreLoss(Method):
    """Pull each feature to its class's mean of the last epoch."""

    Options = CentreOptions
    space: ClassVar = {"weight": (0.1, 1, 10)}

    def __init__(self, net: Net, options: CentreOptions, task: Task) -> None:
        super().__init__(net, options, task)
        self.bank = PrototypeBank(task.classes, net.head.in_features)

    def setup(self) -> None:
        self.bank.add(self.task.train.encode(self.net.features), self.task.train.labels)
        self.bank.refresh()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        features = self.net.features(batch.images)  # (B, D)
        self.bank.add(features, batch.labels)
        distance = (features - self.bank.prototypes[batch.labels]).square().mean()
        ce = self.ce(self.net.head(features), batch.labels)
        return {"ce": ce, "centre": self.options.weight * distance}

    def after_epoch(self) -> None:
        self.bank.refresh()
