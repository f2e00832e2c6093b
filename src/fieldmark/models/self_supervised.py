"""The checkpoint formats of self-supervised projects, and how their models differ from timm's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from fieldmark.models.weights import StateDict

DEFAULT_INPUTS = {
    "size": 224,
    "mean": IMAGENET_DEFAULT_MEAN,
    "std": IMAGENET_DEFAULT_STD,
    "interpolation": "bilinear",
}


@dataclass(frozen=True, kw_only=True)
class CheckpointFormat:
    """One project's checkpoints. Its key in `FORMATS` prefixes a timm name: `byol-resnet50`."""

    dropped: str  # a regular expression for the keys that serve pre-training only
    encoder: str = ""  # the prefix of the keys to keep
    markers: tuple[str, ...] = ()  # regular expressions; a file with a key for each is recognised
    inputs: Mapping[str, Any] = field(default_factory=dict)  # overrides of DEFAULT_INPUTS
    arguments: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by timm name
    same_padding: bool = False  # pads as TensorFlow and JAX do: more on the right and below
    converted_as: str | None = None  # the file name that its converter's instructions use

    def extract_encoder(self, weights: StateDict) -> StateDict:
        return {
            key.removeprefix(self.encoder): value
            for key, value in weights.items()
            if not re.match(self.dropped, key)
        }


FORMATS = {
    "moco": CheckpointFormat(
        encoder="encoder_q.",
        dropped=r"encoder_q\.fc\.|encoder_k\.|queue(_ptr)?$",
        markers=(r"encoder_q\.",),
    ),
    "mocov3": CheckpointFormat(
        encoder="base_encoder.",
        dropped=r"base_encoder\.(fc|head)\.|momentum_encoder\.|predictor\.",
        markers=(r"base_encoder\.",),
        # Twice timm's number of heads. No weight's shape depends on it.
        arguments={"vit_small_patch16_224": {"num_heads": 12}},
    ),
    "swav": CheckpointFormat(
        dropped=r"projection_head\.|prototypes\.",
        markers=(r"layer1\.", r"projection_head\.|prototypes\."),
        inputs={"std": (0.228, 0.224, 0.225)},
    ),
    "mae": CheckpointFormat(
        dropped=r"decoder_|mask_token$",
        markers=(r"decoder_embed\.",),
        inputs={"interpolation": "bicubic"},
    ),
    # The `fc` of these two only monitored pre-training, and SimCLR's converter loses its bias.
    "simclr": CheckpointFormat(
        dropped=r"fc\.",
        inputs={"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)},
        converted_as="resnet50-1x.pth",
    ),
    "byol": CheckpointFormat(
        dropped=r"fc\.", same_padding=True, converted_as="pretrain_res50x1.pth.tar"
    ),
}


def detect_format(weights: StateDict) -> str | None:
    """The key in `FORMATS` of the project that wrote `weights`, if they show it."""
    for project, candidate in FORMATS.items():
        found = [any(re.match(marker, key) for key in weights) for marker in candidate.markers]
        if found and all(found):
            return project

    # The bare encoders of MAE and MoCo v3 have a fixed sine-cosine position embedding.
    positions = weights.get("pos_embed")
    if positions is None or positions.ndim != 3 or positions.shape[1] < 3:
        return None
    class_token, first, second = positions[0, :3]
    if class_token.any() or set(first.tolist()) != {0, 1}:  # sin 0 and cos 0
        return None
    return "mae" if second[0] else "mocov3"  # MAE encodes the column first, MoCo v3 the row
