"""Make a backbone from a name, a weights file or a spec."""

from pathlib import Path
from typing import Any

import timm
from timm.data import infer_imagenet_subset
from torch import nn

from fieldmark.errors import FieldmarkError
from fieldmark.models import hub
from fieldmark.models.anatomy import probe
from fieldmark.models.backbone import Backbone
from fieldmark.models.checkpoints import read_weights
from fieldmark.models.fitting import fit
from fieldmark.models.layouts import to_timm
from fieldmark.models.names import (
    canonical_architecture,
    canonical_name,
    config_of,
    is_file_name,
    variant_of,
)
from fieldmark.models.spec import BackboneSpec, Inputs

__all__ = ["BackboneSpec", "Inputs", "build_backbone", "canonical_name", "load_backbone"]

SMALLEST, LARGEST = 16, 2048  # input sides, in pixels

# The timm modules whose models take `dynamic_img_size`.
_RESIZABLE_VITS = ("vision_transformer", "vision_transformer_hybrid", "deit", "eva")


def load_backbone(
    name: str, *, architecture: str | None = None, size: int | None = None, pretrained: bool = True
) -> Backbone:
    """A timm name, a dinov2-* name, or a weights file with its `architecture`. In eval mode."""
    name = canonical_name(name)
    if is_file_name(name):
        if architecture is None:
            raise FieldmarkError(
                f"{name}: a weights file does not say which model it is for. "
                "Add --architecture NAME, such as --architecture resnet50."
            )
        architecture = canonical_architecture(architecture)
    elif architecture is None or canonical_architecture(architecture) == name:
        architecture = name
    else:
        raise FieldmarkError(
            f"--architecture is for a weights file, and {name} is not one. Leave it out."
        )
    spec = BackboneSpec(architecture, _own_size(architecture) if size is None else size)
    _check_size(spec.size)

    if not pretrained:
        return _assemble(*_create(spec))
    if is_file_name(name):
        return _from_file(spec, Path(name))
    if repository := variant_of(name).repository:
        return _from_file(spec, hub.fetch(name, repository, ["model.safetensors"]))
    return _from_timm(spec)


def build_backbone(spec: BackboneSpec) -> Backbone:
    """The architecture with random weights. Reads no file and no network, whatever `spec` says."""
    _check_size(spec.size)
    return _assemble(
        *_create(BackboneSpec(canonical_architecture(str(spec.architecture)), spec.size))
    )


def _from_timm(spec: BackboneSpec) -> Backbone:
    name, config = spec.architecture, config_of(spec.architecture)
    if not config["hf_hub_id"]:
        raise FieldmarkError(f"{name} has no pretrained weights.")
    path = hub.fetch(name, config["hf_hub_id"], ["model.safetensors", "pytorch_model.bin"])
    source = {"file": str(path), "custom_load": False}
    model, spec = _create(spec, pretrained=True, pretrained_cfg_overlay=source)
    return _assemble(model, spec, has_classifier=infer_imagenet_subset(config) is not None)


def _from_file(spec: BackboneSpec, path: Path) -> Backbone:
    weights = to_timm(read_weights(path))
    head = weights.get(f"{config_of(spec.architecture)['classifier']}.weight")
    model, spec = _create(spec, num_classes=0 if head is None else len(head))
    fit(model, weights, path, spec.architecture)
    return _assemble(model, spec, has_classifier=head is not None)


def _create(spec: BackboneSpec, **arguments: Any) -> tuple[Any, BackboneSpec]:
    """The timm model, and the spec with its size rounded to whole tokens."""
    variant = variant_of(spec.architecture)
    settings = {**variant.arguments, **arguments}
    if _is_resizable_vit(spec.architecture):
        settings |= {"img_size": spec.size, "dynamic_img_size": True}
    elif config_of(spec.architecture)["fixed_input_size"]:
        settings["img_size"] = spec.size
    model = timm.create_model(variant.timm_name, **settings)
    token = _token_size(model)
    if token and spec.size % token:
        size = max(1, (spec.size + token // 2) // token) * token
        return _create(BackboneSpec(spec.architecture, size), **arguments)
    return model, spec


def _assemble(model: Any, spec: BackboneSpec, has_classifier: bool = False) -> Backbone:
    config = config_of(spec.architecture)
    head = model.get_classifier() if has_classifier else None
    model.reset_classifier(0)
    model.eval()
    token = _token_size(model)
    size = spec.size
    if type(model) is timm.models.ResNet:
        size = 32
    elif token and _is_resizable_vit(spec.architecture):
        size = 2 * token
    anatomy = probe(model, size)
    inputs = Inputs(
        size=spec.size,
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        interpolation=config["interpolation"],
        crop=config["crop_pct"],
    )
    return Backbone(
        model,
        anatomy,
        spec,
        inputs,
        source_head=head if isinstance(head, nn.Linear) else None,
        token_size=token,
        any_size=_is_resizable_vit(spec.architecture) or not config["fixed_input_size"],
    ).eval()


def _own_size(architecture: str) -> int:
    return config_of(architecture)["input_size"][-1]


def _check_size(size: object) -> None:
    if not isinstance(size, int) or not SMALLEST <= size <= LARGEST:
        raise FieldmarkError(f"The size must be from {SMALLEST} to {LARGEST} pixels, not {size!r}.")


def _is_resizable_vit(architecture: str) -> bool:
    constructor = timm.model_entrypoint(variant_of(architecture).timm_name)
    return constructor.__module__.rpartition(".")[2] in _RESIZABLE_VITS


def _token_size(model: Any) -> int | None:
    """The patch side of a model that keeps one grid of tokens throughout."""
    embedding = getattr(model, "patch_embed", None)
    if hasattr(model, "num_prefix_tokens") and hasattr(embedding, "feat_ratio"):
        return model.patch_embed.feat_ratio()
    return None
