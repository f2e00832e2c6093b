"""From a linear layer to its tensors, and back."""

import torch
from torch import Tensor, nn


def weight_and_bias(layer: nn.Linear) -> tuple[Tensor, Tensor]:
    """(C, D) and (C,), on the CPU and without gradient. A layer without a bias gives zeros."""
    bias = torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias
    return layer.weight.detach().cpu(), bias.detach().cpu()


def linear_from(weight: Tensor, bias: Tensor) -> nn.Linear:
    """A layer that holds these tensors. It draws no random numbers."""
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.weight, layer.bias = nn.Parameter(weight), nn.Parameter(bias)
    return layer
