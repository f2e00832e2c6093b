"""Frozen and averaged copies of weights, and extra passes that leave a model's state unchanged."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

M = TypeVar("M", bound=nn.Module)


class FrozenCopy(nn.Module, Generic[M]):
    """A copy of `module` that takes no gradient and stays in eval mode."""

    def __init__(self, module: M) -> None:
        super().__init__()
        self.module = copy.deepcopy(module).requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, *inputs: Any) -> Any:
        return self.module(*inputs)


def default_momentum(steps: int) -> float:
    """0.999, or less in a short run, where the average would stay near the initial weights."""
    return min(0.999, max(0.9, 1 - 10 / max(steps, 1)))


class ModelEma(nn.Module, Generic[M]):
    """An exponential moving average of `module`'s parameters, with buffers of its own."""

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
        ours: list[Tensor] = list(self.module.parameters())
        torch._foreach_lerp_(ours, list(module.parameters()), 1 - self.momentum)


@contextmanager
def eval_mode(module: nn.Module) -> Iterator[None]:
    """Put `module` in eval mode, and restore each submodule's own mode on exit."""
    modes = {submodule: submodule.training for submodule in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for submodule, mode in modes.items():
            submodule.training = mode


@contextmanager
def untracked_statistics(module: nn.Module) -> Iterator[None]:
    """Batch norms in train mode use the batch's statistics and leave their buffers as they are."""
    norms = [m for m in module.modules() if isinstance(m, _BatchNorm) and m.track_running_stats]
    for norm in norms:
        norm.track_running_stats = False
    try:
        yield
    finally:
        for norm in norms:
            norm.track_running_stats = True


class WeightSnapshot(nn.Module):
    """Clones of some tensors, as buffers, so that they are saved and moved with their owner."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        for index, tensor in enumerate(tensors):
            self.register_buffer(str(index), tensor.detach().clone())

    def tensors(self) -> list[Tensor]:
        return list(self.buffers())

    def offsets(self, current: Iterable[Tensor]) -> list[Tensor]:
        """Each of `current` minus its clone."""
        return list(torch._foreach_sub(list(current), self.tensors()))


class _HalfSquaredNorm(torch.autograd.Function):
    """Fused over all tensors: autograd's own rule for norms takes several kernels for each."""

    @staticmethod
    def forward(context: Any, *tensors: Tensor) -> Tensor:
        context.save_for_backward(*tensors)
        return torch.stack(torch._foreach_norm(tensors)).square().sum() / 2

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch._foreach_mul(context.saved_tensors, gradient))


def half_squared_norm(tensors: Iterable[Tensor]) -> Tensor:
    """Half the sum of the squares of all entries of one or more tensors."""
    return _HalfSquaredNorm.apply(*tensors)
