"""Which of a backbone's weights are trained. An adapter combines with any method's loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fieldmark.errors import FieldmarkError
from fieldmark.models.backbone import Backbone


@dataclass(frozen=True)
class Adapter:
    """Makes a backbone trainable, and afterwards plain again.

    If `blocks` is a number, all that lies below that many top blocks must stay frozen and
    unchanged, since its output may be cached.
    """

    blocks: int | Literal["all"]
    defaults: ClassVar[Mapping[str, Any]] = {}  # run settings in place of the recipe's

    def __post_init__(self) -> None:
        """Refuse a `blocks` that the adapter cannot work with."""

    def apply(self, backbone: Backbone) -> None:
        """Freeze or add weights, in place, before the method is built."""

    def merge(self, backbone: Backbone) -> None:
        """Fold any added weights into the backbone's own, so that the model file stays plain."""


class AllLayers(Adapter):
    """Train every weight."""

    defaults: ClassVar = {"blocks": "all"}

    def __post_init__(self) -> None:
        if self.blocks != "all":
            raise FieldmarkError(f"adapter=all trains every layer, but blocks is {self.blocks}.")


class TopBlocks(Adapter):
    """Train the top blocks and the layers after them."""

    def __post_init__(self) -> None:
        if self.blocks == "all":
            raise FieldmarkError("adapter=top-blocks needs their number, such as --set blocks=2.")

    def apply(self, backbone: Backbone) -> None:
        backbone.freeze(int(self.blocks))


class LowRankUpdate(nn.Module):
    """The parametrisation W + (alpha / rank) B A. A convolution's filters count as rows of W."""

    def __init__(self, weight: Tensor, rank: int, alpha: float) -> None:
        super().__init__()
        rows, columns = weight.flatten(1).shape
        bound = columns**-0.5  # as in nn.Linear
        # Drawn on the CPU, so that a seed gives the same start on every device.
        self.a = nn.Parameter(torch.empty(rank, columns).uniform_(-bound, bound).to(weight))
        self.b = nn.Parameter(weight.new_zeros(rows, rank))  # so that it starts as W
        self.scale = alpha / rank

    def forward(self, weight: Tensor) -> Tensor:
        return weight.add((self.b @ self.a).view(weight.shape), alpha=self.scale)


@dataclass(frozen=True)
class LoRA(Adapter):
    """Train a low-rank update to each linear layer and convolution from the top blocks on.

    Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models", ICLR 2022. The weight is
    parametrised and the layer is not wrapped, since some of timm's blocks read `weight` directly.
    """

    rank: int = 8
    alpha: float = 8.0
    defaults: ClassVar = {"lr": 1e-3}  # the update starts at zero and has few parameters

    def __post_init__(self) -> None:
        if self.blocks == 0:
            raise FieldmarkError("adapter=lora needs blocks to adapt. Set blocks to 1 or more.")

    def apply(self, backbone: Backbone) -> None:
        backbone.freeze(backbone.depth if self.blocks == "all" else self.blocks)
        layers = [
            layer
            for layer in backbone.modules()
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.weight.requires_grad
        ]
        if not layers:
            raise FieldmarkError(
                "adapter=lora found no linear layer or convolution in the blocks of "
                f"{backbone.spec.architecture}. Choose another --backbone."
            )
        backbone.requires_grad_(False)
        for layer in layers:
            update = LowRankUpdate(layer.weight, self.rank, self.alpha)
            parametrize.register_parametrization(layer, "weight", update)

    def merge(self, backbone: Backbone) -> None:
        # A deep copy of a parametrised layer shares its class, and so is unusable after this.
        for layer in list(backbone.modules()):
            if parametrize.is_parametrized(layer, "weight") and any(
                isinstance(child, LowRankUpdate) for child in layer.modules()
            ):
                parametrize.remove_parametrizations(layer, "weight")


ADAPTERS: dict[str, type[Adapter]] = {"all": AllLayers, "top-blocks": TopBlocks, "lora": LoRA}
