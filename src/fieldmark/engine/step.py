"""One optimiser step of a method."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from fieldmark.algorithms.base import Batch, Method
from fieldmark.engine.optimiser import OptimConfig, build_optimiser
from fieldmark.engine.runtime import Runtime
from fieldmark.errors import FieldmarkError
from fieldmark.parts.ranks import all_reduce_sum


class TrainStep:
    """A method with its optimiser."""

    def __init__(self, method: Method, config: OptimConfig, runtime: Runtime) -> None:
        self.method = method
        self.runtime = runtime
        self.optimiser = build_optimiser(method, config)
        steps = method.epochs * method.task.steps_per_epoch
        # A method that needs pixels may hook layers at any time, which compiled code would miss.
        if steps and not method.needs_pixels and runtime.should_compile(steps * config.batch_size):
            method.net.backbone.compile()
        fabric = runtime.fabric
        self.module: Any = fabric.setup_module(method, move_to_device=False) if fabric else method

    def step(self, batches: Sequence[Batch], lr_factor: float) -> dict[str, Tensor]:
        """Learn from this rank's micro-batches; return each term's mean, on the device."""
        fabric = self.runtime.fabric
        means: dict[str, Tensor] = {}
        for batch in batches:
            is_last = batch is batches[-1]
            with fabric.no_backward_sync(self.module, not is_last) if fabric else nullcontext():
                with self.runtime.autocast():
                    terms = self.module(batch)
                backward = fabric.backward if fabric else Tensor.backward
                backward(self._sum(terms) / len(batches))
            for name, term in terms.items():
                means[name] = means.get(name, 0) + term.detach() / len(batches)
        for group in self.optimiser.param_groups:
            group["lr"] = group["full_lr"] * lr_factor
        self.optimiser.step()
        self.optimiser.zero_grad()
        with torch.no_grad():
            if self.runtime.ranks > 1:
                self._average_statistics()
            self.method.after_step()
        return means

    def _sum(self, terms: object) -> Tensor:
        values = list(terms.values()) if isinstance(terms, dict) else []
        if not values or not all(isinstance(term, Tensor) and term.ndim == 0 for term in values):
            raise FieldmarkError(
                f"{type(self.method).__name__}.forward must return a dict of scalar tensors, "
                'such as {"term": loss}.'
            )
        return torch.stack(values).sum()

    def _average_statistics(self) -> None:
        statistics = [
            statistic
            for norm in self.method.modules()
            if isinstance(norm, _BatchNorm) and norm.training
            for statistic in (norm.running_mean, norm.running_var)
            if statistic is not None
        ]
        if statistics:
            mean = all_reduce_sum(torch.cat(statistics)) / self.runtime.ranks
            torch._foreach_copy_(statistics, mean.split([len(each) for each in statistics]))
