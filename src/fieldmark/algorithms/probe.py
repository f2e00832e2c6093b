"""A linear head on the frozen backbone."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from fieldmark.algorithms.base import Batch, Method, Task
from fieldmark.models.net import Net
from fieldmark.options import option
from fieldmark.parts.logistic import fit_logistic

L2_CHOICES = (1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4)
L2_WITHOUT_VALIDATION = 3e-3


@dataclass(frozen=True, kw_only=True)
class ProbeOptions:
    probe_solver: Literal["exact", "epochs"] = option(
        "exact",
        "exact: logistic regression on features computed once, without augmentation; "
        "epochs: the run's optimiser and augmentation",
    )
    probe_l2: float | None = option(
        None, "the exact solver's penalty; none: chosen on validation loss", above=0
    )
    probe_patience: int = option(
        3, "epochs without a validation gain that end the probe; 0: never", at_least=0
    )


class Probe(Method):
    """A linear head on the frozen backbone: the quickest usable model."""

    Options: ClassVar[type[ProbeOptions]] = ProbeOptions
    space: ClassVar = {"probe_l2": L2_CHOICES}
    needs_pixels = False

    l2: Tensor  # the exact solver's, once chosen

    def __init__(self, net: Net, options: ProbeOptions, task: Task) -> None:
        super().__init__(net, options, task)
        self.register_buffer("l2", torch.zeros(()))
        self.patience = options.probe_patience or None
        if options.probe_solver == "exact":
            self.epochs = 0

    @classmethod
    def overrides(cls, options: ProbeOptions) -> Mapping[str, Any]:
        return {"blocks": 0, "cached_views": int(options.probe_solver == "exact")}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.net.backbone.eval()
        return self

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            features = self.net.features(batch.images)
        return {"ce": self.ce(self.net.head(features), batch.labels)}

    def setup(self) -> None:
        if self.options.probe_solver != "exact":
            return
        head, train, val = self.net.head, self.task.train, self.task.val
        features = train.encode(self.net.features)

        @cache
        def solve(l2: float) -> tuple[Tensor, Tensor]:
            has_bias, classes = head.bias is not None, self.task.classes
            return fit_logistic(
                features, train.labels, classes, l2, bias=has_bias, shift=self.logit_shift
            )

        l2 = self.options.probe_l2 or L2_WITHOUT_VALIDATION
        if self.options.probe_l2 is None and len(val):
            held_out = val.encode(self.net.features)
            shift = 0 if self.logit_shift is None else self.logit_shift

            def loss(l2: float) -> float:
                return cross_entropy(linear(held_out, *solve(l2)) + shift, val.labels).item()

            l2 = min(L2_CHOICES, key=loss)
        weight, bias = solve(l2)
        self.l2.fill_(l2)
        with torch.no_grad():
            head.weight.copy_(weight)
            if head.bias is not None:
                head.bias.copy_(bias)
