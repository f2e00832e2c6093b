"""A pretend accelerator, for machines that have none.

Tensors stay on the CPU and hold real values, but those that were sent to the device report "mps"
and obey an accelerator's rules. It cannot show faults of kernels, or of code for CUDA alone.
"""

from contextlib import contextmanager
from unittest.mock import patch
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

DEVICE = torch.device("mps", 0)

# By storage, so that views and Parameters follow. It outlives a run, as cached tensors do.
_resident = WeakSet()

# They take tensors from both sides, and leave each where it is.
_CROSSING = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}


class DeviceError(AssertionError):
    """A real device would have refused this, or computed it wrongly."""


def _is_resident(tensor):
    return tensor.untyped_storage() in _resident


def _tensors(values):
    if isinstance(values, tuple | list):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, Tensor) else []


def _layout(tensor):
    return tuple(step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)


def _names_device(value):
    return isinstance(value, torch.device | str) and str(value).startswith(DEVICE.type)


class PretendDevice(TorchFunctionMode):
    """Sees each call into torch from this thread, but not the calls that it makes in turn."""

    def __init__(self):
        super().__init__()
        self.calls = set()  # the names of the functions that ran on the device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name in ("to", "cpu", "type_as"):
            return self._move(function, args, kwargs)
        tensors = _tensors((*args, *kwargs.values()))
        is_there = any(map(_is_resident, tensors))
        if is_there and name == "__get__" and function.__self__ is Tensor.device:
            return DEVICE
        if (target := kwargs.get("device")) is not None:
            is_there = _names_device(target)
            kwargs = kwargs | {"device": "cpu"} if is_there else kwargs
            if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
                return self._move(Tensor.to, (args[0], target), {"dtype": kwargs.get("dtype")})
            tensors = []  # they give only a shape or values
        if not is_there or name in _CROSSING:
            return function(*args, **kwargs)
        self._check(name, args, kwargs, tensors)
        self.calls.add(name)
        return self._place(function(*args, **kwargs), True)

    def _move(self, function, args, kwargs):
        source, *rest = args
        is_there = was_there = _is_resident(source)
        for value in (*rest, *kwargs.values()):
            if isinstance(value, Tensor):
                is_there = _is_resident(value)
            elif isinstance(value, torch.device | str):
                is_there = _names_device(value)
        is_there &= function.__name__ != "cpu"
        rest = ["cpu" if _names_device(value) else value for value in rest]
        kwargs = {key: "cpu" if _names_device(value) else value for key, value in kwargs.items()}
        moved = function(source, *rest, **kwargs)
        return self._place(moved if is_there == was_there else moved.clone(), is_there)

    def _place(self, result, is_there):
        for tensor in _tensors(result) if is_there else ():
            if tensor.dtype == torch.float64:
                raise DeviceError("MPS has no float64.")
            _resident.add(tensor.untyped_storage())
        return result

    def _check(self, name, args, kwargs, tensors):
        if name in ("numpy", "__array__"):
            raise DeviceError("NumPy cannot read a tensor on the device.")
        if kwargs.get("generator") is not None:
            raise DeviceError(f"{name} draws on the device from a generator of the CPU.")
        if name == "batch_norm" and args[0].requires_grad and not args[0].is_contiguous():
            raise DeviceError("On MPS, batch norm's gradient is wrong for channels-last inputs.")
        if name.startswith("_fused_"):  # their kernels walk through all lists' memory in step
            for group in zip(*filter(None, args[:4]), strict=True):
                if len({_layout(t) for t in group if t.shape == group[0].shape}) > 1:
                    raise DeviceError(f"{name} mixes memory layouts.")
        if name in _INDEXING and _is_resident(args[0]):
            # Indices may come from the host, and assignment to a slice is a copy.
            is_copy = name == "__setitem__" and not _tensors(args[1])
            tensors = [] if is_copy else _tensors(args[2:])
        is_in_place = name.endswith("_") and not name.endswith("__")
        for tensor in tensors:
            # A scalar of the host may be read, but not written.
            is_scalar = tensor.ndim == 0 and not (is_in_place and tensor is args[0])
            if not (_is_resident(tensor) or is_scalar):
                raise DeviceError(f"{name} mixes tensors of the device and of the host.")


@contextmanager
def pretend_device():
    """Within it, `device="mps"` is the pretend device."""
    with patch("torch.backends.mps.is_available", lambda: True), PretendDevice() as mode:
        yield mode
