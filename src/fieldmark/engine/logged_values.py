"""An epoch's means of what a method gave to `Method.log`."""

import math
from typing import Any

import torch.distributed as dist

from fieldmark.algorithms.base import Method


def pop_logged(method: Method, ranks: int) -> dict[str, float | None]:
    """The means over all ranks' calls since the last time. One that is not finite is None."""
    own = {name: (float(total), count) for name, (total, count) in method._logged.items()}
    method._logged.clear()
    by_rank: list[Any] = [own] * ranks
    if ranks > 1:  # as objects, since the ranks may have logged different names
        dist.all_gather_object(by_rank, own)
    means: dict[str, float | None] = {}
    for name in dict.fromkeys(name for logged in by_rank for name in logged):
        totals, counts = zip(*(logged[name] for logged in by_rank if name in logged), strict=True)
        mean = sum(totals) / sum(counts)
        means[name] = mean if math.isfinite(mean) else None
    return means
