"""Make a backbone from a name, a weights file or a spec, or describe it without loading it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.models import hub
from fieldmark.models.backbone import Backbone
from fieldmark.models.building import create_model, make_spec, wrap_model
from fieldmark.models.cards import default_recipe, find_card, short_names
from fieldmark.models.names import (
    canonical_architecture,
    canonical_name,
    describe,
    is_file_name,
    tagged_names,
    with_prefix,
)
from fieldmark.models.self_supervised import FORMATS, detect_format
from fieldmark.models.spec import BackboneSpec, InputConfig
from fieldmark.models.structure import has_attention_blocks
from fieldmark.models.weights import StateDict, adapt_state_dict, read_state_dict

__all__ = [
    "BackboneInfo",
    "BackboneSpec",
    "InputConfig",
    "build_backbone",
    "canonical_name",
    "load_backbone",
    "resolve_backbone",
]


@dataclass(frozen=True, kw_only=True)
class BackboneInfo:
    """What is known of a backbone before its weights are loaded."""

    name: str  # as `canonical_name` gives it
    spec: BackboneSpec
    inputs: InputConfig
    recipe: Mapping[str, Any]  # default run settings
    larger: str | None  # the name of the family's next size


def load_backbone(
    name: str, *, architecture: str | None = None, size: int | None = None, pretrained: bool = True
) -> Backbone:
    """Load a timm name, a card's short name, or a file with its `architecture`, in eval mode."""
    name, spec = _check_request(name, architecture, size, pretrained)
    if not pretrained:
        return wrap_model(*create_model(spec))
    if is_file_name(name):
        return _from_file(Path(name), spec.architecture, size)
    if repository := describe(name).repository:
        return _from_file(hub.fetch(name, repository, ["model.safetensors"]), name, size)
    return _from_timm(spec)


def build_backbone(spec: BackboneSpec) -> Backbone:
    """The architecture, for a caller that loads its state dict. Reads no file and no network."""
    name = canonical_architecture(str(spec.architecture))
    backbone = wrap_model(*create_model(make_spec(name, spec.size), skip_init=True))
    return (spec.patches and backbone.with_patches()) or backbone


def resolve_backbone(
    name: str, *, architecture: str | None = None, size: int | None = None, pretrained: bool = True
) -> BackboneInfo:
    """Describe what `load_backbone` would give, with no download, real model or random draw.

    It raises the same errors, except for a failed download and a size that only a forward pass
    shows to be wrong. Results are cached; a weights file is read again once it has changed.
    """
    file_version = None
    if is_file_name(name):
        name = canonical_name(name)
        stat = Path(name).stat()
        file_version = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    info = _resolve(name, architecture, size, pretrained, file_version)
    return replace(info, recipe=dict(info.recipe))  # the caller's own copy


@lru_cache(maxsize=256, typed=True)
def _resolve(
    name: str, architecture: str | None, size: int | None, pretrained: bool, file_version: object
) -> BackboneInfo:
    name, spec = _check_request(name, architecture, size, pretrained)
    if pretrained and is_file_name(name):
        weights, detected, classes = _read_file(Path(name), spec.architecture)
        with torch.device("meta"):
            model, spec = create_model(make_spec(detected, size), num_classes=classes)
        adapt_state_dict(model, weights, Path(name), detected)
    else:
        with torch.device("meta"):
            model, spec = create_model(spec)
    # The tag in a file's architecture gives its normalisation, not how the file was trained.
    trained_as = spec.architecture if architecture is None else spec.architecture.partition(".")[0]
    return BackboneInfo(
        name=name,
        spec=spec,
        inputs=replace(describe(spec.architecture).inputs, size=spec.size),
        recipe=default_recipe(trained_as, has_attention_blocks(model)),
        larger=find_card(name).larger.get(name),
    )


def _check_request(
    name: str, architecture: str | None, size: int | None, pretrained: bool
) -> tuple[str, BackboneSpec]:
    """The canonical name and the requested spec. Refuses what it can before any download."""
    name = canonical_name(name)
    if is_file_name(name):
        if not architecture:
            raise FieldmarkError(
                f"{name}: a weights file does not say which model it is for. "
                "Add --architecture NAME, such as --architecture resnet50."
            )
        return name, make_spec(canonical_architecture(architecture), size)
    if architecture and canonical_architecture(architecture) != name:
        raise FieldmarkError(
            f"--architecture is for a weights file, and {name} is not one. Leave it out."
        )
    spec, known = make_spec(name, size), describe(name)
    source = known.repository or known.config["hf_hub_id"] or known.config["url"]
    if pretrained and (known.checkpoint_format or not source):
        others = [other for other in tagged_names(name) if describe(other).config["hf_hub_id"]]
        raise FieldmarkError(
            f"{name} has no pretrained weights to download. "
            f"Choose {truncate_list(others, 3) or 'another backbone'}, or give a weights file: "
            f"--backbone FILE --architecture {name}."
        )
    return name, spec


def _from_timm(spec: BackboneSpec) -> Backbone:
    name, config = spec.architecture, describe(spec.architecture).config
    if config["hf_hub_id"] and not config["hf_hub_filename"]:
        # timm would ask the hub even for a cached file.
        path = hub.fetch(name, config["hf_hub_id"], ["model.safetensors", "pytorch_model.bin"])
        source = {"file": str(path), "custom_load": False}
        try:
            model, spec = create_model(
                spec, skip_init=True, pretrained=True, pretrained_cfg_overlay=source
            )
        except SafetensorError as error:
            raise FieldmarkError(
                f"The cached weights of {name} are damaged. Delete {path.resolve()} and run again."
            ) from error
    else:
        try:
            model, spec = create_model(spec, pretrained=True)
        except OSError as error:
            raise hub.unavailable(name, config["hf_hub_id"] or config["url"], error) from error
    # The two ResMLPs trained by DINO are listed with 1,000 classes, though DINO uses no labels.
    is_supervised = _is_label_set(config["num_classes"]) and not name.endswith("dino")
    return wrap_model(model, spec, has_classifier=is_supervised)


def _from_file(path: Path, architecture: str, size: int | None) -> Backbone:
    weights, name, classes = _read_file(path, architecture)
    model, spec = create_model(make_spec(name, size), skip_init=True, num_classes=classes)
    model.load_state_dict(adapt_state_dict(model, weights, path, name))
    is_projection = not _is_label_set(classes) and any(
        describe(other).config["num_classes"] == classes
        for other in tagged_names(describe(name).timm_name)
    )
    return wrap_model(model, spec, has_classifier=classes > 0 and not is_projection)


def _read_file(path: Path, name: str) -> tuple[StateDict, str, int]:
    """The weights under timm's keys, `name` with any detected prefix, and the head's outputs."""
    weights = read_state_dict(path)
    if name not in short_names() and describe(name).checkpoint_format is None:
        if project := detect_format(weights):
            name = with_prefix(project, name)
        else:
            _refuse_unmarked_conversion(path, name)
    architecture = describe(name)
    if architecture.checkpoint_format:
        weights = architecture.checkpoint_format.extract_encoder(weights)
    if remap := find_card(name).remap:
        weights = remap(weights)
    heads = architecture.config["classifier"]
    head = weights.get(f"{heads[0] if isinstance(heads, tuple | list) else heads}.weight")
    return weights, name, len(head) if head is not None and head.ndim else 0


def _is_label_set(outputs: int) -> bool:
    """In timm, other head widths (384 to 1,280) are image-text projections."""
    return outputs == 1000 or outputs >= 10_000


def _refuse_unmarked_conversion(path: Path, name: str) -> None:
    for project, candidate in FORMATS.items():
        if path.name == candidate.converted_as:
            raise FieldmarkError(
                f"{path} has the name of converted {project} weights, which would fit {name} but "
                f"give wrong features. Use --architecture {with_prefix(project, name)}, "
                "or rename the file if it is something else."
            )
