"""RegSL's layer-wise limits on how far weights may move."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fieldmark.algorithms.base import Task
from fieldmark.algorithms.ce import CE
from fieldmark.errors import FieldmarkError
from fieldmark.models.net import Net
from fieldmark.options import option
from fieldmark.parts.copies import WeightSnapshot

GROWTH_POWERS = (0, 0, 1, 2)  # the radius of each stage is multiplied by `growth` to this power


@dataclass(frozen=True, kw_only=True)
class RegSLOptions:
    radius: float = option(1.0, "How far a layer of the first two stages may move (D).", above=0)
    growth: float = option(2.0, "Factor on the radius for each later stage (gamma).", above=0)
    head_radius: float = option(10.0, "Largest norm of the head's weight (H).", above=0)


def project(weights: list[Tensor], offsets: list[Tensor], radii: Tensor) -> None:
    """Pull each weight back along its offset until that is no longer than its radius."""
    excess = (1 - radii / torch.stack(torch._foreach_norm(offsets))).clamp_min(0)
    # Subtracting the excess leaves a weight inside its ball the same to the last bit.
    torch._foreach_addcmul_(weights, offsets, excess.unbind(), value=-1)


def _running_std(norms: list[Any]) -> Tensor:
    return (torch.cat([norm.running_var for norm in norms]) + 1e-6).sqrt()


class RegSL(CE):
    """RegSL: after each step, pull every layer back to within a set distance of its start.

    Li and Zhang, "Improved Regularization and Robustness for Fine-tuning in Neural Networks",
    NeurIPS 2021. Its self-labelling, which is for noisy labels, is left out.
    """

    Options = RegSLOptions
    space: ClassVar = {"radius": (0.1, 0.3, 1.0, 3.0), "growth": (1.0, 2.0, 4.0)}
    needs_pixels = True  # `stages()` of a split backbone would group the blocks differently

    options: RegSLOptions
    radii: Tensor  # one for each of `weights`, then the head's
    gain_limits: Tensor  # (2, channels of all `norms`): the bounds on weight / running std

    def __init__(self, net: Net, options: RegSLOptions, task: Task) -> None:
        super().__init__(net, options, task)
        self.weights: list[Tensor] = []
        self.norms: list[Any] = []
        radii, limits = [], [torch.zeros(2, 0)]
        growth = 1.0 if net.backbone.is_transformer else options.growth
        stages = net.backbone.stages()
        for power, stage in zip(GROWTH_POWERS[4 - len(stages) :], stages, strict=True):
            radius = options.radius * growth**power
            for layer in nn.ModuleList(stage).modules():
                weight = getattr(layer, "weight", None)
                if not isinstance(weight, nn.Parameter) or not weight.requires_grad:
                    continue
                if weight.ndim > 1:
                    self.weights.append(weight)
                    radii.append(radius)
                elif isinstance(layer, _BatchNorm) and layer.running_var is not None:
                    self.norms.append(layer)
                    gain = weight.detach() / _running_std([layer])
                    limits.append(torch.stack([gain - radius, gain + radius]))
        if not self.weights:
            raise FieldmarkError(
                "regsl found no trainable weights in this backbone's stages, so it would limit "
                "nothing. Tune at least one block, or choose another backbone or method."
            )
        self.start = WeightSnapshot(self.weights)
        self.register_buffer("radii", torch.tensor([*radii, options.head_radius]), persistent=False)
        self.register_buffer("gain_limits", torch.cat(limits, 1))

    def after_step(self) -> None:
        head = self.net.head.weight  # its ball is centred on zero
        offsets = [*self.start.offsets(self.weights), head.clone()]
        project([*self.weights, head], offsets, self.radii)
        if self.norms:
            scales = [norm.weight for norm in self.norms]
            clamped = torch.cat(scales).clamp(*(self.gain_limits * _running_std(self.norms)))
            torch._foreach_copy_(scales, clamped.split([len(scale) for scale in scales]))
