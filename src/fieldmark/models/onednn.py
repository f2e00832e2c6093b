"""Faster fp32 linear layers on AMD's processors with AVX-512."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, linear
from torch.overrides import TorchFunctionMode

_MIN_ROWS = 128  # oneDNN rearranges the weight in every call, which fewer rows do not repay


def fast_linear_layers(device: torch.device) -> AbstractContextManager[Any]:
    """For fp32 inference in this thread. It does nothing on other processors."""
    cpu = torch.cpu.get_capabilities()
    is_amd = str(cpu.get("cpu_name")).startswith("AMD")
    if device.type == "cpu" and is_amd and cpu.get("avx512_f"):
        return LinearAsConvolution()
    return nullcontext()


class LinearAsConvolution(TorchFunctionMode):
    """Runs linear layers as 1 x 1 convolutions.

    torch gives products to MKL and convolutions to oneDNN, which is over twice as fast on AMD's.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return (_linear if func is linear else func)(*args, **(kwargs or {}))


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim != 2 or input.shape[:-1].numel() < _MIN_ROWS:
        return linear(input, weight, bias)
    # (1, D, rows, 1) in the channels-last layout, so that neither side is copied.
    image = input.reshape(1, -1, 1, weight.shape[1]).permute(0, 3, 1, 2)
    output = conv2d(image, weight[:, :, None, None], bias)
    return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], len(weight))
