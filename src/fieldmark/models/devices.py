"""Where a model runs, and in what precision."""

import ctypes
import platform
from functools import cache

import torch
from torch import nn

from fieldmark.errors import FieldmarkError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def choose_device(name: str = "auto") -> torch.device:
    """auto, cpu, mps, cuda or cuda:N."""
    name = name.strip().lower()
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    kinds = {"cuda": gpus > 0, "mps": torch.backends.mps.is_available(), "cpu": True}
    present = [kind for kind, is_present in kinds.items() if is_present]
    if name == "auto":
        return torch.device(present[0])
    present += [f"cuda:{index}" for index in range(gpus)]
    if name not in present:
        raise FieldmarkError(
            f"There is no device '{name}' here. Choose one of: auto, {', '.join(present)}."
        )
    return torch.device(name)


def to_device(module: nn.Module, device: torch.device) -> None:
    """Move a module in place, with its convolutions channels-last."""
    module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 is native. Emulated, it is several times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse freed activations; by default it returns them and faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def inference_batch_size(device: torch.device) -> int:
    """Photos in a pass without gradient. Larger batches overflow a CPU's cache, and are slower."""
    return 8 if device.type == "cpu" else 64
