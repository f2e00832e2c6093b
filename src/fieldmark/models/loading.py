"""Make a backbone from a name, a weights file or a spec."""

from pathlib import Path

from safetensors import SafetensorError

from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.models import hub
from fieldmark.models.backbone import Backbone
from fieldmark.models.building import assemble, create, spec_for
from fieldmark.models.checkpoints import read_weights
from fieldmark.models.fitting import fit
from fieldmark.models.layouts import to_timm
from fieldmark.models.names import (
    DINOV2,
    canonical_architecture,
    canonical_name,
    describe,
    is_file_name,
    tagged_names,
    with_origin,
)
from fieldmark.models.origins import ORIGINS, encoder_of, recognise
from fieldmark.models.spec import BackboneSpec, InputConfig

__all__ = ["BackboneSpec", "InputConfig", "build_backbone", "canonical_name", "load_backbone"]


def load_backbone(
    name: str, *, architecture: str | None = None, size: int | None = None, pretrained: bool = True
) -> Backbone:
    """A timm name, a dinov2-* name, or a weights file with its `architecture`. In eval mode."""
    name = canonical_name(name)
    if is_file_name(name):
        if not architecture:
            raise FieldmarkError(
                f"{name}: a weights file does not say which model it is for. "
                "Add --architecture NAME, such as --architecture resnet50."
            )
        architecture = canonical_architecture(architecture)
    elif not architecture or canonical_architecture(architecture) == name:
        architecture = name
    else:
        raise FieldmarkError(
            f"--architecture is for a weights file, and {name} is not one. Leave it out."
        )
    spec = spec_for(architecture, size)  # refuses a bad size before any download

    if not pretrained:
        return assemble(*create(spec))
    if is_file_name(name):
        return _from_file(Path(name), architecture, size)
    if name in DINOV2:
        path = hub.fetch(name, describe(name).config["hf_hub_id"], ["model.safetensors"])
        return _from_file(path, name, size)
    return _from_timm(spec)


def build_backbone(spec: BackboneSpec) -> Backbone:
    """The architecture with random weights. Reads no file and no network, whatever `spec` says."""
    name = canonical_architecture(str(spec.architecture))
    backbone = assemble(*create(spec_for(name, spec.size)))
    return (spec.patches and backbone.with_patches()) or backbone


def _from_timm(spec: BackboneSpec) -> Backbone:
    name, config = spec.architecture, describe(spec.architecture).config
    if not (config["hf_hub_id"] or config["url"]):
        others = [other for other in tagged_names(name) if describe(other).config["hf_hub_id"]]
        raise FieldmarkError(
            f"{name} has no pretrained weights to download. "
            f"Choose {truncate_list(others, 3) or 'another backbone'}, or give a weights file: "
            f"--backbone FILE --architecture {name}."
        )
    if config["hf_hub_id"] and not config["hf_hub_filename"]:
        # timm would ask the hub even for a cached file.
        path = hub.fetch(name, config["hf_hub_id"], ["model.safetensors", "pytorch_model.bin"])
        source = {"file": str(path), "custom_load": False}
        try:
            model, spec = create(spec, pretrained=True, pretrained_cfg_overlay=source)
        except SafetensorError as error:
            raise FieldmarkError(
                f"The cached weights of {name} are damaged. Delete {path.resolve()} and run again."
            ) from error
    else:
        try:
            model, spec = create(spec, pretrained=True)
        except OSError as error:
            raise hub.unavailable(name, config["hf_hub_id"] or config["url"], error) from error
    # The two ResMLPs trained by DINO are listed with 1,000 classes, though DINO uses no labels.
    is_supervised = _is_label_set(config["num_classes"]) and not name.endswith("dino")
    return assemble(model, spec, has_classifier=is_supervised)


def _from_file(path: Path, name: str, size: int | None) -> Backbone:
    weights = read_weights(path)
    if name not in DINOV2 and describe(name).origin is None:
        if project := recognise(weights):
            name = with_origin(project, name)
        else:
            _refuse_unmarked_conversion(path, name)
    architecture = describe(name)
    if architecture.origin:
        weights = encoder_of(weights, architecture.origin)
    weights = to_timm(weights)

    heads = architecture.config["classifier"]
    head = weights.get(f"{heads[0] if isinstance(heads, tuple | list) else heads}.weight")
    classes = len(head) if head is not None and head.ndim else 0
    model, spec = create(spec_for(name, size), num_classes=classes)
    fit(model, weights, path, name)
    is_projection = not _is_label_set(classes) and any(
        describe(other).config["num_classes"] == classes
        for other in tagged_names(architecture.timm_name)
    )
    return assemble(model, spec, has_classifier=classes > 0 and not is_projection)


def _is_label_set(outputs: int) -> bool:
    """In timm, other head widths (384 to 1,280) are image-text projections."""
    return outputs == 1000 or outputs >= 10_000


def _refuse_unmarked_conversion(path: Path, name: str) -> None:
    for project, origin in ORIGINS.items():
        if path.name == origin.converted_as:
            raise FieldmarkError(
                f"{path} has the name of converted {project} weights, which would fit {name} but "
                f"give wrong features. Use --architecture {with_origin(project, name)}, "
                "or rename the file if it is something else."
            )
