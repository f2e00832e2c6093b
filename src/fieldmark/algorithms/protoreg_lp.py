"""ProtoReg, with prototypes that start as a probe's weights and are learnt."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from fieldmark.algorithms.base import Batch, Task
from fieldmark.algorithms.lp_ft import LPFT, LPFTOptions
from fieldmark.algorithms.protoreg import PrototypeMethod, PrototypeOptions
from fieldmark.models.net import Net
from fieldmark.options import option


@dataclass(frozen=True, kw_only=True)
class ProtoRegLPOptions(LPFTOptions, PrototypeOptions):
    aggr_weight: float = option(40.0, "the pull to the class's own prototype", at_least=0)
    sep_weight: float = option(40.0, "the push from the other prototypes", at_least=0)
    refine: Literal["learn", "none"] = option("learn", "whether the prototypes get gradient")
    head: Literal["kept", "random", "tied"] = option(
        "kept", "after the probe: keep its head, start a new one, or use it as the prototypes"
    )

    def __post_init__(self) -> None:
        LPFTOptions.__post_init__(self)
        PrototypeOptions.__post_init__(self)
        if (self.head, self.refine) == ("tied", "none"):
            raise ValueError("With head=tied the prototypes move with the head: drop refine=none.")


class ProtoRegLP(PrototypeMethod, LPFT):
    """ProtoReg with learnt prototypes that start from a linear probe's weights."""

    Options = ProtoRegLPOptions
    warm_start = True
    space: ClassVar = {"aggr_weight": (20, 40, 60, 80, 100), "sep_weight": (20, 40, 60, 80, 100)}

    def __init__(self, net: Net, options: ProtoRegLPOptions, task: Task) -> None:
        super().__init__(net, options, task)
        if not options.uses_solved_head:  # those need their bias
            net.head.register_parameter("bias", None)  # so that a row alone stands for its class
        self.prototypes = (
            net.head.weight
            if options.head == "tied"
            else nn.Parameter(torch.zeros_like(net.head.weight), options.refine == "learn")
        )

    @torch.no_grad()
    def setup(self) -> None:
        self.prototypes.copy_(self.net.head.weight)
        if self.options.head == "random":
            self.net.head.reset_parameters()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.terms(self.net.features(batch.images), self.prototypes, batch.labels)
