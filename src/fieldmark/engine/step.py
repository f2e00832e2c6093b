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

# GradScaler skips steps until its scale fits, which from its default 2**16 costs a short run dear.
_INITIAL_SCALE = 2.0**10


class TrainStep:
    """A method with its optimiser."""

    def __init__(self, method: Method, config: OptimConfig, runtime: Runtime) -> None:
        self.method = method
        self.runtime = runtime
        self.optimiser = build_optimiser(method, config)
        # Small gradients vanish in fp16 unless the loss is scaled up. Disabled, it changes nothing.
        self.scaler = torch.amp.GradScaler(
            runtime.device.type, _INITIAL_SCALE, enabled=runtime.precision == "fp16"
        )
        steps = method.epochs * method.task.steps_per_epoch
        # A method that needs pixels may hook layers at any time, which compiled code would miss.
        if steps and not method.needs_pixels and runtime.should_compile(steps * config.batch_size):
            runtime.compile(method.net.backbone)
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
                backward(self.scaler.scale(self._sum(terms) / len(batches)))
            for name, term in terms.items():
                means[name] = means.get(name, 0) + term.detach() / len(batches)
        for group in self.optimiser.param_groups:
            group["lr"] = group["full_lr"] * lr_factor
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        with torch.no_grad():
            if self.runtime.ranks > 1:
                self._average_statistics()
            self.method.after_step()
        return means

    def state_dict(self) -> dict[str, Any]:
        """This step's part of a checkpoint."""
        return {"optimiser": self.optimiser.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.optimiser.load_state_dict(saved["optimiser"])
        # Fused kernels need the state in its parameter's memory layout, which varies by device.
        for parameter, state in self.optimiser.state.items():
            for name, value in state.items():
                if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
                    state[name] = torch.empty_like(parameter).copy_(value)
        if saved.get("scaler"):  # only a run in fp16 has one, and the precision may have changed
            self.scaler.load_state_dict(saved["scaler"])

    def has_stalled(self) -> bool:
        """Whether gradients in fp16 overflow at any scale, so that every step is skipped."""
        return self.scaler.get_scale() < 1 / _INITIAL_SCALE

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
