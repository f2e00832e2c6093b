"""Stochastic Normalization."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import batch_norm
from torch.overrides import TorchFunctionMode

from fieldmark.algorithms.base import Batch, Method
from fieldmark.options import option


@dataclass(frozen=True, kw_only=True)
class StochNormOptions:
    p: float = option(
        0.5, "Chance that a channel uses the batch's statistics in a step.", at_least=0, at_most=1
    )


class StochasticStatistics(TorchFunctionMode):
    """Inside this context, each channel of a training batch norm picks its statistics at random.

    Taking over the function, not the layers, leaves the model as it is: its classes, its keys and
    whatever a layer does after normalising, such as a fused activation.
    """

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        call: Callable[..., Any] = self._normalise if function is batch_norm else function
        return call(*args, **(kwargs or {}))

    def _normalise(
        self, x: Tensor, mean: Tensor | None, variance: Tensor | None, **settings: Any
    ) -> Tensor:
        if not settings["training"] or mean is None or variance is None:
            return batch_norm(x, mean, variance, **settings)
        as_in_eval: dict[str, Any] = settings | {"training": False}
        # Clones: the next call updates the buffers in place, and backward needs the old values.
        running = batch_norm(x, mean.clone(), variance.clone(), **as_in_eval)
        batch = batch_norm(x, mean, variance, **settings)
        uses_batch = torch.rand(len(mean), *[1] * (x.ndim - 2), device=x.device) < self.p
        return torch.where(uses_batch, batch, running)


class StochNorm(Method):
    """StochNorm: each batch-norm channel picks batch or running statistics at random.

    Kou et al., "Stochastic Normalization", NeurIPS 2020.
    """

    Options = StochNormOptions
    space: ClassVar = {"p": (0.3, 0.5, 0.7)}
    needs = ("batch-norm",)
    needs_pixels = False

    options: StochNormOptions

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        with StochasticStatistics(self.options.p):
            logits = self.net(batch.images)
        return {"ce": self.ce(logits, batch.labels)}
