"""The optimiser and its schedule."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from fieldmark.algorithms.base import Method
from fieldmark.options import option


@dataclass(frozen=True, kw_only=True)
class OptimConfig:
    """The optimiser, its schedule and the length of the run."""

    epochs: int = option(15, "passes over the training photos", at_least=1, at_most=100_000)
    stop_after: int | None = option(
        None, "end after this epoch, before the schedule does", at_least=1, legacy=None
    )
    batch_size: int = option(16, "photos in a step, over all devices", at_least=2)
    steps_per_epoch: int | None = option(
        None, "a fixed epoch length; none: one pass", at_least=1, at_most=1_000_000
    )
    optimizer: Literal["adamw", "sgd"] = option("adamw", "sgd has Nesterov momentum")
    lr: float = option(1e-4, "the backbone's rate", at_least=0, below=math.inf)
    head_lr: float = option(1e-3, "the new layers' rate", at_least=0, below=math.inf)
    weight_decay: float = option(0.01, "adamw spares biases and norms", at_least=0, below=math.inf)
    momentum: float = option(0.9, "for sgd; adamw's first beta", above=0, below=1)
    schedule: Literal["cosine", "step", "constant"] = option("cosine", "how the rates fall")
    milestones: tuple[float, ...] = option(
        (0.24, 0.48), "where `step` divides the rates by 10, as shares of the run", above=0, below=1
    )
    warmup: float = option(0.1, "the share of the run in which the rates rise", at_least=0, below=1)
    select: Literal["best", "last"] = option("best", "the epoch to keep; best: by validation top-1")
    label_smoothing: float = option(
        0.0, "the share of a label that is spread over all classes", at_least=0, below=1, legacy=0
    )

    def lr_factor(self, step: int, steps: int) -> float:
        """The factor on the learning rates at `step`, from 0, of `steps`."""
        rising = int(self.warmup * steps)
        if step < rising:
            return (step + 1) / (rising + 1)
        if self.schedule == "cosine":
            return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2
        if self.schedule == "step":
            return 0.1 ** sum(step >= round(share * steps) for share in self.milestones)
        return 1.0


def build_optimiser(method: Method, config: OptimConfig) -> torch.optim.Optimizer:
    """Each group keeps its full rate as `full_lr`."""
    new = set(method.head_rate_parameters())
    members: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
    for parameter in method.parameters():
        if parameter.requires_grad:
            decays = method.weight_decay and (config.optimizer == "sgd" or parameter.ndim > 1)
            rate = config.head_lr if parameter in new else config.lr
            members.setdefault((rate, config.weight_decay if decays else 0.0), []).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": parameters, "lr": rate, "full_lr": rate, "weight_decay": decay}
        for (rate, decay), parameters in members.items()
    ]
    if config.optimizer == "adamw":
        return torch.optim.AdamW(groups, betas=(config.momentum, 0.999), fused=True)
    sgd = torch.optim.SGD(groups, momentum=config.momentum, nesterov=True, fused=True)
    # The fused kernel fails if one parameter gets its first gradient later than another.
    for parameters in members.values():
        for parameter in parameters:
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd
