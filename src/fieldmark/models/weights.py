"""Read a weights file without running code from it, and match its tensors to a model."""

import json
import re
from argparse import Namespace
from collections.abc import Iterable, Mapping
from contextlib import suppress
from inspect import getmodule
from math import isqrt
from pathlib import Path
from pickle import PROTO, UnpicklingError
from typing import Any
from warnings import catch_warnings
from zipfile import ZipFile, is_zipfile

import torch
from safetensors import SafetensorError, safe_open
from timm.layers import resample_abs_pos_embed
from torch import Tensor
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from fieldmark.errors import FieldmarkError, truncate_list

StateDict = dict[str, Tensor]

HEADER_KEY = "fieldmark"  # in the metadata of a model file of fieldmark's own
_WRAPPERS = ("state_dict", "model", "model_state_dict")
# What DistributedDataParallel, torch.compile and Lightning modules put before every key.
_PREFIXES = ("module", "_orig_mod", "model", "net", "backbone")


def read_header(path: Path) -> dict[str, Any]:
    """A model file's header without its weights; empty if the file is gone or unreadable."""
    try:
        with safe_open(path, "pt") as file:
            return dict(json.loads(file.metadata()[HEADER_KEY]))
    except (SafetensorError, OSError, ValueError, LookupError, TypeError):
        return {}


def read_state_dict(path: Path, dropped: str | None = None) -> StateDict:
    """The named tensors in a file, out of the training checkpoint that may wrap them.

    Those whose keys match `dropped` are left out, and in a safetensors file are not even read.
    """
    content = _read(path, dropped)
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
    return {key: weights[key] for key in _kept(weights, dropped)}


def _kept(keys: Iterable[str], dropped: str | None) -> list[str]:
    return [key for key in keys if not (dropped and re.match(dropped, key))]


def _shared_prefix(weights: StateDict) -> str | None:
    prefixes = {key.partition(".")[0] if "." in key else None for key in weights}
    return prefixes.pop() if len(prefixes) == 1 else None


def _read(path: Path, dropped: str | None) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            with safe_open(path, "pt") as file:
                return {key: file.get_tensor(key) for key in _kept(file.keys(), dropped)}
        with safe_globals([Namespace]), catch_warnings(action="ignore"):  # of pickle protocols
            return torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise FieldmarkError(f"{path} cannot be read. Check its permissions.") from error
    except Exception as error:  # a damaged pickle can raise anything
        if code := _code_in(path, error):
            raise FieldmarkError(
                f"{path} would have to run code to load ({code}), so it is refused. "
                "Save the weights alone, with torch.save(model.state_dict(), FILE)."
            ) from error
        raise FieldmarkError(
            f"{path} is not a weights file, or is damaged. Download or save it again."
        ) from error


def _code_in(path: Path, error: Exception) -> str | None:
    """What code a file that failed with `error` asks for; None if it is merely damaged."""
    with suppress(Exception), safe_globals([Namespace]), path.open("rb") as file:
        if file.read(1) == PROTO and isinstance(error, UnpicklingError):  # before torch 1.6
            return "pickled objects"
        if is_zipfile(file):
            if any(name.endswith("/constants.pkl") for name in ZipFile(file).namelist()):
                return "TorchScript archive"
            return truncate_list(sorted(get_unsafe_globals_in_checkpoint(path)), 3)
    return None


def adapt_state_dict(
    model: Any,
    weights: StateDict,
    source: Path | str,
    architecture: str,
    remedy: str = "Give the --architecture that these weights were trained with.",
) -> StateDict:
    """`weights` with exactly the keys and shapes of `model`, or an error that lists the others."""
    wanted = model.state_dict()
    # Older files have no such counter, and it has no effect at the default momentum.
    weights = {key: wanted[key] for key in wanted if key.endswith("num_batches_tracked")} | weights
    if "pos_embed" in weights and "pos_embed" in wanted:
        weights["pos_embed"] = _resize_pos_embed(weights["pos_embed"], model)
    if problems := _mismatches(weights, wanted):
        weights = _convert_with_timm(weights, model)
        if _mismatches(weights, wanted):
            raise FieldmarkError(f"{source} does not fit {architecture} ({problems}). {remedy}")
    return weights


def _mismatches(weights: StateDict, wanted: StateDict) -> str:
    problems = {
        "missing": [key for key in wanted if key not in weights],
        "unused": [key for key in weights if key not in wanted],
        "wrong shape": [
            f"{key} is {list(weights[key].shape)}, not {list(value.shape)}"
            for key, value in wanted.items()
            if key in weights and weights[key].shape != value.shape
        ],
    }
    return "; ".join(f"{kind}: {truncate_list(keys, 3)}" for kind, keys in problems.items() if keys)


def _convert_with_timm(weights: StateDict, model: Any) -> StateDict:
    """timm's own renaming of the authors' keys and resizing of window tables, if it has one."""
    convert = getattr(getmodule(model), "checkpoint_filter_fn", None)
    # For a ViT it would also resize the patches, and so accept the wrong architecture.
    if convert is None or hasattr(model, "num_prefix_tokens"):
        return weights
    try:
        with catch_warnings(action="ignore"):
            return convert(dict(weights), model)
    except Exception:  # it assumes a file of its own family; the caller lists what does not fit
        return weights


def _resize_pos_embed(positions: Tensor, model: Any) -> Tensor:
    """A ViT's position embedding on the model's grid; unchanged if it is not for a square grid."""
    grid = getattr(getattr(model, "patch_embed", None), "grid_size", None)
    if grid is None or positions.ndim != 3 or model.pos_embed.ndim != 3:
        return positions
    prefix = model.pos_embed.shape[1] - grid[0] * grid[1]
    patches = positions.shape[1] - prefix
    if prefix < 0 or patches < 1 or isqrt(patches) ** 2 != patches:
        return positions
    return resample_abs_pos_embed(positions, grid, num_prefix_tokens=prefix, antialias=False)
