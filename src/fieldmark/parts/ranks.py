"""Collectives that do nothing in a single process."""

import torch
import torch.distributed as dist
from torch import Tensor


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def all_gather(rows: Tensor) -> Tensor:
    """Every rank's rows in rank order, without gradient. All ranks must pass the same shape."""
    if world_size() == 1:
        return rows.detach()
    gathered = [rows.new_empty(rows.shape) for _ in range(world_size())]
    dist.all_gather(gathered, rows.detach().contiguous())
    return torch.cat(gathered)


def all_reduce_sum(values: Tensor) -> Tensor:
    """The sum over ranks, without gradient."""
    if world_size() == 1:
        return values.detach()
    summed = values.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(summed)
    return summed
