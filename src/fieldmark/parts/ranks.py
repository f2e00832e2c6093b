"""Collectives that do nothing in a single process."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.distributed as dist
from torch import Tensor

_is_alone = ContextVar("is_alone", default=False)


def world_size() -> int:
    is_shared = dist.is_available() and dist.is_initialized() and not _is_alone.get()
    return dist.get_world_size() if is_shared else 1


@contextmanager
def without_collectives() -> Iterator[None]:
    """Within it, this rank works as if it were the only one."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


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
