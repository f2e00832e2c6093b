"""Read a weights file, and never run code from it."""

import re
import warnings
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from fieldmark.errors import FieldmarkError

Weights = dict[str, Tensor]

_WRAPPERS = ("state_dict", "model", "model_state_dict")
# What DistributedDataParallel, torch.compile and Lightning modules put before every key.
_PREFIXES = ("module", "_orig_mod", "model", "net", "backbone")


def read_weights(path: Path) -> Weights:
    """The named tensors in a file, out of the training checkpoint that may wrap them."""
    content = _read(path)
    while isinstance(content, Mapping):
        wrapper = next((key for key in _WRAPPERS if isinstance(content.get(key), Mapping)), None)
        if wrapper is None:
            break
        content = content[wrapper]
    if not (
        isinstance(content, Mapping)
        and content
        and all(isinstance(key, str) and isinstance(content[key], Tensor) for key in content)
    ):
        raise FieldmarkError(
            f"{path} holds no model weights. Save them with torch.save(model.state_dict(), FILE)."
        )
    weights = dict(content)
    while (prefix := _shared_prefix(weights)) in _PREFIXES:
        weights = {key.removeprefix(f"{prefix}."): value for key, value in weights.items()}
    return weights


def _shared_prefix(weights: Weights) -> str | None:
    prefixes = {key.partition(".")[0] if "." in key else None for key in weights}
    return prefixes.pop() if len(prefixes) == 1 else None


def _read(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([Namespace]), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about pickle protocols; a failure has its message
            return torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise FieldmarkError(f"{path} cannot be read. Check its permissions.") from error
    except Exception as error:  # a damaged pickle can raise anything
        if code := re.search(r"GLOBAL ([\w.]+) |TorchScript archive", str(error)):
            raise FieldmarkError(
                f"{path} would have to run code to load ({code[1] or code[0]}), so it is refused. "
                "Save the weights alone, with torch.save(model.state_dict(), FILE)."
            ) from error
        raise FieldmarkError(
            f"{path} is not a weights file, or is damaged. Download or save it again."
        ) from error
