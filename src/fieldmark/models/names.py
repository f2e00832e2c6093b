"""The names of backbones and architectures."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import timm

from fieldmark.errors import FieldmarkError, suggest, truncate_list
from fieldmark.models.origins import ORIGINS, Origin

WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".pth.tar", ".ckpt")
DINOV2 = {
    f"dinov2-{size}": f"vit_{size}_patch14_dinov2.lvd142m" for size in ("small", "base", "large")
}


@dataclass(frozen=True)
class Architecture:
    """What a canonical architecture name stands for."""

    timm_name: str
    config: Mapping[str, Any]  # timm's pretrained config: input, classifier's name, source
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for `timm.create_model`
    origin: Origin | None = None


def canonical_name(name: str) -> str:
    """Check a backbone's name without loading it: a file's absolute path, or the full name."""
    if not is_file_name(name):
        return canonical_architecture(name)
    path = Path(name).expanduser().absolute()
    if not path.is_file():
        raise FieldmarkError(f"{path}: there is no such weights file. Check the path.")
    return str(path)


def is_file_name(name: str) -> bool:
    return name.lower().endswith(WEIGHTS_SUFFIXES)


def canonical_architecture(name: str) -> str:
    """`dinov2-small`, `resnet50.a1_in1k` or `byol-resnet50`, say. Looks at no file."""
    typed = name.strip().lower().removeprefix("timm/")
    if (short := typed.removeprefix("facebook/")) in DINOV2:
        return short
    origin, _, rest = typed.partition("-")
    if origin in ORIGINS and rest:
        return with_origin(origin, _timm_name(rest, name))
    return _timm_name(typed, name)


def with_origin(origin: str, timm_name: str) -> str:
    return f"{origin}-{timm_name.partition('.')[0]}"


def describe(architecture: str) -> Architecture:
    usual_input = {"input_size": (3, 224, 224)}
    if architecture in DINOV2:
        timm_name = DINOV2[architecture]
        source = {"hf_hub_id": f"facebook/{architecture}"}
        return Architecture(timm_name, _config(timm_name) | usual_input | source)
    project, _, timm_name = architecture.partition("-")
    if project not in ORIGINS:
        return Architecture(architecture, _config(architecture))
    origin = ORIGINS[project]
    own = {"mean": origin.mean, "std": origin.std, "interpolation": origin.interpolation}
    config = _config(timm_name) | usual_input | own | {"hf_hub_id": None, "url": None}
    # Twice timm's number of heads, which no weight's shape gives away.
    arguments = {"num_heads": 12} if architecture == "mocov3-vit_small_patch16_224" else {}
    return Architecture(timm_name, config, arguments, origin)


def tagged_names(timm_name: str) -> list[str]:
    """All of timm's names for weights of this architecture."""
    return timm.list_models(f"{timm_name.partition('.')[0]}.*", include_tags=True)


def _timm_name(typed: str, as_given: str) -> str:
    typed = timm.models.get_deprecated_models().get(typed) or typed
    typed_architecture, _, tag = typed.partition(".")
    architectures = {known.lower(): known for known in timm.list_models()}
    if typed_architecture not in architectures:
        nearest = suggest(typed_architecture, [*DINOV2, *architectures])
        raise FieldmarkError(
            f"Unknown backbone '{as_given}'.{nearest} Give a timm name, {', '.join(DINOV2)}, "
            f"or a weights file ({', '.join(WEIGHTS_SUFFIXES)})."
        )
    architecture = architectures[typed_architecture]
    if not tag:
        tag = _config(architecture)["tag"]
        return f"{architecture}.{tag}" if tag else architecture
    names = {known.lower(): known for known in tagged_names(architecture)}
    if typed not in names:
        remedy = f"It has {truncate_list(list(names), 8)}." if names else "Leave the tag out."
        raise FieldmarkError(
            f"{architecture} has no weights tagged '{tag}'.{suggest(typed, names)} {remedy}"
        )
    return names[typed]


def _config(timm_name: str) -> dict[str, Any]:
    config = timm.get_pretrained_cfg(timm_name) or timm.models.PretrainedCfg()
    return config.to_dict(remove_null=False)
