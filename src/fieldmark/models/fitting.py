"""Put a file's weights into a model: all of them, or none."""

from math import isqrt
from pathlib import Path
from typing import Any

from timm.layers import resample_abs_pos_embed
from torch import Tensor

from fieldmark.errors import FieldmarkError, some
from fieldmark.models.checkpoints import Weights


def fit(model: Any, weights: Weights, path: Path, architecture: str) -> None:
    wanted = model.state_dict()
    weights = dict(weights)
    if "pos_embed" in weights and "pos_embed" in wanted:
        weights["pos_embed"] = _resized(weights["pos_embed"], model)
    # Older files have no such counter, and it has no effect at the default momentum.
    weights = {key: wanted[key] for key in wanted if key.endswith("num_batches_tracked")} | weights
    problems = {
        "missing": [key for key in wanted if key not in weights],
        "unused": [key for key in weights if key not in wanted],
        "wrong shape": [
            f"{key} is {list(weights[key].shape)}, not {list(value.shape)}"
            for key, value in wanted.items()
            if key in weights and weights[key].shape != value.shape
        ],
    }
    if listed := "; ".join(f"{kind}: {some(keys, 3)}" for kind, keys in problems.items() if keys):
        raise FieldmarkError(
            f"{path} does not fit {architecture} ({listed}). "
            "Give the --architecture that these weights were trained with."
        )
    model.load_state_dict(weights)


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
