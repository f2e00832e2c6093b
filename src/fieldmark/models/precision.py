"""The number formats that a model can compute in."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any, Literal

import torch

from fieldmark.models.devices import has_bf16

Precision = Literal["fp32", "tf32", "bf16", "fp16"]

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_flags_lock = Lock()  # torch's flags belong to the process, and a server predicts in threads


def fastest_precision(device: torch.device) -> Precision:
    """The 16-bit format that the device has hardware for, or else fp32."""
    if has_bf16(device):
        return "bf16"
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (7, 0):
        return "fp32"
    # The GTX 16 series has Turing's capability, but none of its tensor cores.
    return "fp32" if "GTX" in torch.cuda.get_device_name(device) else "fp16"


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    """Mixed precision for a 16-bit format; otherwise autocast is turned off."""
    dtype = _AUTOCAST_TYPES.get(precision)
    # No cache: a weight first cast in a pass without gradient would get none in the next.
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


@contextmanager
def allow_tf32(allowed: bool) -> Iterator[None]:
    """Turn CUDA's TF32 on or off for products and convolutions. The latter have it by default.

    torch has an old and a new set of flags for this. Inductor and Fabric read the old ones, which
    raise an error if the new ones disagree, so both are set and both are restored.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    operators = (backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn)
    with _flags_lock:
        before = [each.fp32_precision for each in operators]
        try:
            products = torch.get_float32_matmul_precision()
        except RuntimeError:  # the caller has set the new flags alone
            products = "highest"
        torch.set_float32_matmul_precision("highest")
        backends.cuda.matmul.allow_tf32 = cudnn.allow_tf32 = allowed
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        with _flags_lock:
            torch.set_float32_matmul_precision(products)
            cudnn.allow_tf32 = before[-1] == "tf32"
            for each, value in zip(operators, before, strict=True):
                each.fp32_precision = value
