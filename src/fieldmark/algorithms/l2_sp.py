"""L2-SP: weight decay towards the starting point."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from fieldmark.algorithms.base import Batch, Method, Task
from fieldmark.models.net import Net
from fieldmark.options import option
from fieldmark.parts.copies import WeightSnapshot, half_squared_norm


@dataclass(frozen=True, kw_only=True)
class L2SPOptions:
    weight: float = option(0.01, "Pull of the backbone towards its start (alpha).", at_least=0)
    head_weight: float = option(0.01, "Pull of the head towards zero (beta).", at_least=0)


class L2SP(Method):
    """L2-SP: decay the weights towards their pretrained values, not towards zero.

    Li, Grandvalet and Davoine, "Explicit Inductive Bias for Transfer Learning with Convolutional
    Networks", ICML 2018.
    """

    Options = L2SPOptions
    space: ClassVar = {"weight": (1e-3, 1e-2, 1e-1)}
    weight_decay = False
    needs_pixels = False

    options: L2SPOptions

    def __init__(self, net: Net, options: L2SPOptions, task: Task) -> None:
        super().__init__(net, options, task)
        self.tuned = [weight for weight in net.backbone.parameters() if weight.requires_grad]
        self.start = WeightSnapshot(self.tuned)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        terms = {
            "ce": self.ce(self.net(batch.images), batch.labels),
            "head": self.options.head_weight * half_squared_norm(self.net.head.parameters()),
        }
        if self.tuned:
            terms["start"] = self.options.weight * half_squared_norm(self.start.offsets(self.tuned))
        return terms
