"""How the self-supervised projects' models differ from timm's, and how their files are laid out."""

import re
from dataclasses import dataclass

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from fieldmark.models.checkpoints import Weights


@dataclass(frozen=True, kw_only=True)
class Origin:
    dropped: str  # a pattern for the keys that serve pretraining only
    encoder: str = ""  # the prefix of the keys to keep
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD
    interpolation: str = "bilinear"
    same_padding: bool = False  # pads as TensorFlow and JAX do: more on the right and below
    converted_as: str | None = None  # the file name that its converter's instructions use


ORIGINS = {
    "moco": Origin(encoder="encoder_q.", dropped=r"encoder_q\.fc\.|encoder_k\.|queue(_ptr)?$"),
    "mocov3": Origin(
        encoder="base_encoder.",
        dropped=r"base_encoder\.(fc|head)\.|momentum_encoder\.|predictor\.",
    ),
    "swav": Origin(dropped=r"projection_head\.|prototypes\.", std=(0.228, 0.224, 0.225)),
    "mae": Origin(dropped=r"decoder_|mask_token$", interpolation="bicubic"),
    # The `fc` of these two only monitored pretraining, and SimCLR's converter loses its bias.
    "simclr": Origin(
        dropped=r"fc\.",
        mean=(0.0, 0.0, 0.0),
        std=(1.0, 1.0, 1.0),
        converted_as="resnet50-1x.pth",
    ),
    "byol": Origin(dropped=r"fc\.", same_padding=True, converted_as="pretrain_res50x1.pth.tar"),
}


def recognise(weights: Weights) -> str | None:
    """The project that a file is from. Converted SimCLR and BYOL files carry no sign of it."""
    modules = {key.partition(".")[0] for key in weights}
    if "encoder_q" in modules:
        return "moco"
    if "base_encoder" in modules:
        return "mocov3"
    if "layer1" in modules and modules & {"projection_head", "prototypes"}:
        return "swav"
    if "decoder_embed" in modules:
        return "mae"
    return _from_positions(weights)


def encoder_of(weights: Weights, origin: Origin) -> Weights:
    return {
        key.removeprefix(origin.encoder): value
        for key, value in weights.items()
        if not re.match(origin.dropped, key)
    }


def _from_positions(weights: Weights) -> str | None:
    """Tell the bare encoders of MAE and MoCo v3 by their fixed sine-cosine position embedding."""
    positions = weights.get("pos_embed")
    if positions is None or positions.ndim != 3 or positions.shape[1] < 3:
        return None
    class_token, first, second = positions[0, :3]
    if class_token.any() or set(first.tolist()) != {0, 1}:  # sin 0 and cos 0
        return None
    return "mae" if second[0] else "mocov3"  # MAE encodes the column first, MoCo v3 the row
