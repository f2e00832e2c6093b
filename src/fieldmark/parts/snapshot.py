"""A snapshot of the initial weights, and the L2 penalty on the distance from it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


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
