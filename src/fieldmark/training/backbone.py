"""The backbone for a run, and the settings that depend on it."""

from dataclasses import asdict, replace

from fieldmark.algorithms.base import Need
from fieldmark.data.views import Preprocessing
from fieldmark.errors import FieldmarkError
from fieldmark.models.backbone import Backbone
from fieldmark.models.loading import canonical_name, load_backbone
from fieldmark.options import field_names, parse_options
from fieldmark.progress import logger
from fieldmark.training.recipes import recipe_for
from fieldmark.training.request import Request, Resolved
from fieldmark.training.settings import Settings

_SUITS_EVERY_METHOD = "resnet50.a1_in1k"
_LACKS: dict[Need, str] = {
    "batch-norm": "batch norm layers",
    "feature-map": "a spatial feature map",
    "source-head": "the classifier from its pre-training",
}


def choose_backbone(request: Request) -> tuple[Backbone, Resolved]:
    """Load the weights, and resolve the request again with their recipe and their input size."""
    first = request.resolve()
    asked = first.settings
    backbone = load_backbone(
        asked.backbone,
        architecture=asked.architecture,
        size=asked.size,
        pretrained=first.method.pretrained,
    )
    _check_needs(first, backbone)
    inputs = backbone.inputs
    if asked.size not in (None, inputs.size):
        logger.warning(f"Note: size {asked.size} is rounded to {inputs.size}, for whole tokens.")

    # A file's architecture says nothing of how its weights were trained.
    name = backbone.spec.architecture
    weights = name if asked.architecture is None else name.partition(".")[0]
    resolved = request.resolve(recipe_for(weights, backbone.is_transformer))
    given = resolved.settings
    settled = {
        "backbone": canonical_name(given.backbone),
        "size": inputs.size,
        "interpolation": given.interpolation or inputs.interpolation,
        "decode_side": given.decode_side or round(1.5 * inputs.size),
    }
    return backbone, replace(resolved, settings=parse_options(Settings, asdict(given) | settled))


def preprocessing_for(settings: Settings, backbone: Backbone) -> Preprocessing:
    values = asdict(backbone.inputs) | asdict(settings)
    return parse_options(Preprocessing, {name: values[name] for name in field_names(Preprocessing)})


def _check_needs(resolved: Resolved, backbone: Backbone) -> None:
    has: dict[Need, bool] = {
        "batch-norm": backbone.has_batch_norm,
        "feature-map": backbone.has_map,
        "source-head": backbone.source_head is not None,
    }
    settings = resolved.settings
    for need in resolved.method.needs:
        if not has[need]:
            raise FieldmarkError(
                f"{settings.method} needs a backbone with {_LACKS[need]}, which "
                f"{settings.backbone} lacks. Use --backbone {_SUITS_EVERY_METHOD}, or another "
                "method."
            )
