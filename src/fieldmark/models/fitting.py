"""Put a file's weights into a model: all of them, or none."""

from inspect import getmodule
from math import isqrt
from pathlib import Path
from typing import Any
from warnings import catch_warnings

from timm.layers import resample_abs_pos_embed
from torch import Tensor

from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.models.checkpoints import Weights


def fit(model: Any, weights: Weights, path: Path, architecture: str) -> None:
    wanted = model.state_dict()
    # Older files have no such counter, and it has no effect at the default momentum.
    weights = {key: wanted[key] for key in wanted if key.endswith("num_batches_tracked")} | weights
    if "pos_embed" in weights and "pos_embed" in wanted:
        weights["pos_embed"] = _resized(weights["pos_embed"], model)
    if problems := _problems(weights, wanted):
        weights = _converted_by_timm(weights, model)
        if _problems(weights, wanted):
            raise FieldmarkError(
                f"{path} does not fit {architecture} ({problems}). "
                "Give the --architecture that these weights were trained with."
            )
    model.load_state_dict(weights)


def _problems(weights: Weights, wanted: Weights) -> str:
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


def _converted_by_timm(weights: Weights, model: Any) -> Weights:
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


def _resized(positions: Tensor, model: Any) -> Tensor:
    """A ViT's position embedding on the model's grid; unchanged if it is not for a square grid."""
    grid = getattr(getattr(model, "patch_embed", None), "grid_size", None)
    if grid is None or positions.ndim != 3 or model.pos_embed.ndim != 3:
        return positions
    prefix = model.pos_embed.shape[1] - grid[0] * grid[1]
    patches = positions.shape[1] - prefix
    if prefix < 0 or patches < 1 or isqrt(patches) ** 2 != patches:
        return positions
    return resample_abs_pos_embed(positions, grid, num_prefix_tokens=prefix, antialias=False)
