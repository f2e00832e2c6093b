"""The papers' protocols, as named recipes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fieldmark.errors import FieldmarkError, suggest
from fieldmark.options import normalise_name


@dataclass(frozen=True)
class Recipe:
    """Run settings that belong together, in place of those of the backbone's card."""

    settings: Mapping[str, Any]
    methods: Mapping[str, Mapping[str, Any]]  # more settings or options, by method
    added: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # since release 0.1.0

    def values(self, method: str, is_current: bool = True) -> dict[str, Any]:
        added = self.added.get(method, {}) if is_current else {}
        return {**self.settings, **self.methods.get(method, {}), **added}


_BOTH = {
    "backbone": "resnet50.tv_in1k",
    "size": 224,
    "eval_crop": 224 / 256,
    "interpolation": "bilinear",
    "crop_shape": "square",
    "optimizer": "sgd",
    "lr": 1e-3,
    "head_lr": 1e-2,
    "warmup": 0,
    "balance": "off",
}
_PROTOREG = _BOTH | {
    "method": "protoreg",
    "resize": "squash",
    "decode_side": 800,  # the smallest crop then still has 224 pixels a side
    "crop_area": 0.08,
    "weight_decay": 1e-4,
    "batch_size": 64,
    "epochs": 100,
}
_CONCEPT_TUNING = _BOTH | {
    "method": "concept-tuning",
    "resize": "short-side",
    "decode_side": 512,
    "crop_area": 0.2,
    "weight_decay": 5e-4,
    "batch_size": 48,
    "steps_per_epoch": 500,
    "val_fraction": 0,  # the paper trains on everything, so the last epoch is kept
}
_STEPPED = {"epochs": 50, "schedule": "step", "milestones": (12 / 50, 24 / 50)}
_COSINE = {"epochs": 20, "schedule": "cosine", "lr": 1e-2}
_CIFAR = {"batch_size": 128, "steps_per_epoch": 200}

_PROBE = {"probe_solver": "epochs"}
_PROBES: dict[str, Mapping[str, Any]] = {
    "probe": _PROBE,
    "lp-ft": _PROBE,
    "protoreg-lp": {**_PROBE, "probe_patience": 1},
}
# By default these options follow the run. Release 0.1.0 had the fixed values here.
FIXED_OPTIONS: dict[str, Mapping[str, Any]] = {
    "co-tuning": {"weight": 2.3},
    "bi-tuning": {"keys": 40, "queue_init": "empty"},
    "concept-tuning-rare": {"keys": 40, "queue_init": "empty", "contrast_ramp": 50},
    "concept-tuning": {"keys": 40, "queue_init": "empty", "contrast_ramp": 50},
}
# The published values.
_QUEUES = {"keys": 40, "queue_init": "random"}
_CONTRASTS = {**_QUEUES, "contrast_ramp": 0}
_METHODS: dict[str, Mapping[str, Any]] = _PROBES | {
    "co-tuning": {"weight": 2.3},
    "bi-tuning": _QUEUES,
    "concept-tuning-rare": _CONTRASTS,
    "concept-tuning": _CONTRASTS,
}
_MOMENTUM = {"key_momentum": 0.999}
_PATCHES = {**_MOMENTUM, "patch_batches": "separate"}
_ADDED: dict[str, Mapping[str, Any]] = {
    "bi-tuning": {**_MOMENTUM, "enqueue_first": True},
    "concept-tuning-rare": _PATCHES,
    "concept-tuning": {**_PATCHES, "damped": False},
}

NAMED = {
    "protoreg-paper": Recipe(_PROTOREG, _PROBES | FIXED_OPTIONS),
    "concept-tuning-paper": Recipe(_CONCEPT_TUNING | _STEPPED, _METHODS, _ADDED),
    "concept-tuning-paper-cars": Recipe(_CONCEPT_TUNING | _COSINE, _METHODS, _ADDED),
    "concept-tuning-paper-cifar": Recipe(_CONCEPT_TUNING | _COSINE | _CIFAR, _METHODS, _ADDED),
}


def named_recipe(name: object) -> Recipe | None:
    """None for the name "none", which stands for the backbone's own recipe."""
    key = normalise_name(str(name))
    if key != "none" and key not in NAMED:
        raise FieldmarkError(
            f"Unknown recipe '{name}'.{suggest(key, NAMED)} Recipes: {', '.join(NAMED)}."
        )
    return NAMED.get(key)
