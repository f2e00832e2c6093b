"""A linear head on the frozen backbone."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from fieldmark.algorithms.base import Batch, Method, Task
from fieldmark.heads.base import FoldFeatures, LabelledFeatures
from fieldmark.heads.logistic import fit_logistic
from fieldmark.heads.selection import BEST, HEADS, select_frozen_head
from fieldmark.models.net import Net
from fieldmark.options import option

L2_CHOICES = (1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4)
L2_WITHOUT_VALIDATION = 3e-3


@dataclass(frozen=True, kw_only=True)
class ProbeOptions:
    probe_solver: str = option(
        "exact",
        "exact: logistic regression on features computed once, without augmentation; "
        "epochs: the run's optimiser and augmentation; the others are solved heads, and best "
        "chooses among them as auto does",
        choices=("exact", "epochs", *HEADS, BEST),
    )
    probe_l2: float | None = option(
        None, "the exact solver's penalty; none: chosen on validation loss", above=0
    )
    probe_patience: int = option(
        3, "epochs without a validation gain that end the probe; 0: never", at_least=0
    )

    def __post_init__(self) -> None:
        if self.uses_solved_head and self.probe_l2 is not None:
            raise ValueError(f"probe_l2 is for probe_solver=exact, not {self.probe_solver}.")

    @property
    def uses_solved_head(self) -> bool:
        """Whether the solver is one of `fieldmark.heads`."""
        return self.probe_solver not in ("exact", "epochs")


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
        if options.probe_solver != "epochs":
            self.epochs = 0

    @classmethod
    def overrides(cls, options: ProbeOptions) -> Mapping[str, Any]:
        return {"blocks": 0, "cached_views": int(options.probe_solver != "epochs")}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.net.backbone.eval()
        return self

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            features = self.net.features(batch.images)
        return {"ce": self.ce(self.net.head(features), batch.labels)}

    def setup(self) -> None:
        if self.options.probe_solver == "epochs":
            return
        weight, bias = (
            self._solve_head() if self.options.uses_solved_head else self._solve_exactly()
        )
        with torch.no_grad():
            self.net.head.weight.copy_(weight)
            if self.net.head.bias is not None:
                self.net.head.bias.copy_(bias)

    def _solve_head(self) -> tuple[Tensor, Tensor]:
        task = self.task
        train, val = (
            LabelledFeatures(photos.encode(self.net.features).cpu(), photos.labels.cpu())
            for photos in (task.train, task.val)
        )
        held = val if len(task.val) else None
        fold = FoldFeatures(train=train, val=held, classes=task.classes, balanced=task.balanced)
        return select_frozen_head(self.options.probe_solver, [fold], [fold.width]).solver.fit(fold)

    def _solve_exactly(self) -> tuple[Tensor, Tensor]:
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
        self.l2.fill_(l2)
        return solve(l2)
