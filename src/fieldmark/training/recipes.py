"""Settings that belong together: each set of weights has its own, and the papers have theirs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fieldmark.errors import FieldmarkError, suggest


@dataclass(frozen=True)
class Recipe:
    settings: Mapping[str, Any]
    methods: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # settings or options

    def values(self, method: str) -> dict[str, Any]:
        return {**self.settings, **self.methods.get(method, {})}


_PAPER_PROBE = {"probe_solver": "epochs"}

NAMED = {
    "protoreg-paper": Recipe(
        {
            "method": "protoreg",
            "backbone": "resnet50.tv_in1k",
            "size": 224,
            "resize": "squash",
            "eval_crop": 224 / 256,
            "interpolation": "bilinear",
            "decode_side": 800,  # the smallest crop then still has 224 pixels a side
            "crop_area": 0.08,
            "crop_shape": "square",
            "optimizer": "sgd",
            "lr": 1e-3,
            "head_lr": 1e-2,
            "weight_decay": 1e-4,
            "batch_size": 64,
            "epochs": 100,
            "warmup": 0,
        },
        {
            "probe": _PAPER_PROBE,
            "lp-ft": _PAPER_PROBE,
            "protoreg-lp": {**_PAPER_PROBE, "probe_patience": 1},
        },
    ),
}

_DINOV2 = Recipe({"blocks": 2, "cached_views": 2, "epochs": 8, "lr": 2e-4, "head_lr": 1e-3})
_TRANSFORMER = Recipe({"lr": 3e-5, "head_lr": 1e-3})
_CNN = Recipe({"lr": 1e-4, "head_lr": 3e-3})
# timm's A1 to A3 weights are several times larger than torchvision's, and need larger steps.
_LARGE_WEIGHTS = Recipe({"lr": 1e-3, "head_lr": 1e-2})


def named_recipe(name: str) -> Recipe:
    key = name.strip().lower().replace("_", "-")
    if key not in NAMED:
        raise FieldmarkError(
            f"Unknown recipe '{name}'.{suggest(key, NAMED)} Recipes: {', '.join(NAMED)}."
        )
    return NAMED[key]


def recipe_for(name: str, is_transformer: bool) -> Recipe:
    """The recipe of a set of weights, by its full name."""
    if "dinov2" in name:
        return _DINOV2
    if is_transformer:
        return _TRANSFORMER
    is_a_recipe = name.partition(".")[2].startswith(("a1_", "a1h_", "a2_", "a3_"))
    return _LARGE_WEIGHTS if is_a_recipe else _CNN
