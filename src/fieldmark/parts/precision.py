"""Keep cosines, log-sum-exps and decompositions out of 16 bits."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


def full_precision(function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` outside autocast, with 16-bit tensor arguments widened to float32."""

    @wraps(function)
    def widened(*args: P.args, **kwargs: P.kwargs) -> R:
        first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        call: Callable[..., R] = function
        with torch.autocast(first.device.type, enabled=False):
            return call(*map(_widen, args), **{key: _widen(kwargs[key]) for key in kwargs})

    return widened


def _widen(value: Any) -> Any:
    is_narrow = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_narrow else value
