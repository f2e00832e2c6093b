"""A copy of a model that trails it."""

import copy
from typing import Any, Generic, TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)


def momentum_for(steps: int) -> float:
    """The usual 0.999, lowered in a short run so that the copy forgets its start."""
    return min(0.999, max(0.9, 1 - 10 / max(steps, 1)))


class MomentumCopy(nn.Module, Generic[M]):
    """A moving average of `module`'s parameters. It takes no gradient and has its own buffers."""

    def __init__(self, module: M, momentum: float) -> None:
        super().__init__()
        if not 0 <= momentum <= 1:
            raise ValueError(f"Momentum must be from 0 to 1, not {momentum}.")
        self.module = copy.deepcopy(module).requires_grad_(False)
        self.momentum = momentum

    @torch.no_grad()
    def forward(self, *inputs: Any) -> Any:
        return self.module(*inputs)

    @torch.no_grad()
    def update(self, module: M) -> None:
        """Move 1 - momentum of the way towards `module`."""
        ours: list[torch.Tensor] = list(self.module.parameters())
        torch._foreach_lerp_(ours, list(module.parameters()), 1 - self.momentum)
