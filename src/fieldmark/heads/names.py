"""Class names as evidence: the rows of a head that come from an image-text model's text tower."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from fieldmark.data.class_list import readable_name
from fieldmark.models.text import encode_texts

_TEMPLATE = "a photo of a {}."
# SigLIP's logit scale, about 112, over the usual length of its image features, about 12. A linear
# head cannot divide by each photo's own length, which varies by about 5%.
_LOGIT_SCALE = 10.0
# The log-likelihood by which names must beat guessing. Useless ones pass about once in 100 times.
_MIN_EVIDENCE = 3.0
_MAX_EVIDENCE_PHOTOS = 1000
_WORTH_IN_PHOTOS = 4  # a name counts as much as this many photos of its class
_RIDGE = 0.03
_MARGIN = 1.0  # in logits: by this much, an old class's prototype still beats every named class


def name_weights(architecture: str, descriptions: Sequence[str]) -> Tensor:
    """The weight (C, D) of a zero-shot head, which needs no bias."""
    texts = [_TEMPLATE.format(readable_name(description)) for description in descriptions]
    return _LOGIT_SCALE * encode_texts(architecture, texts)


def name_scale(names: Tensor, features: Tensor, labels: Tensor) -> float:
    """The factor on the zero-shot head that suits these photos; 0 unless it clearly beats guessing.

    The names were fitted to no photo, so training photos are a fair test of them.
    """
    step = math.ceil(len(labels) / _MAX_EVIDENCE_PHOTOS)
    logits, labels = linear(features[::step], names), labels[::step]
    losses = {
        scale: cross_entropy(scale * logits, labels, reduction="sum").item()
        for scale in torch.logspace(-1.5, 0.3, 19).tolist()
    }
    best = min(losses, key=losses.__getitem__)
    return best if len(labels) * math.log(len(names)) - losses[best] > _MIN_EVIDENCE else 0.0


def blend(weight: Tensor, bias: Tensor, names: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Average a head that was fitted to photos with these `labels` and a scaled zero-shot head.

    The names' share falls as the photos grow in number, as a prior's does.
    """
    photos = labels.bincount().log().mean().exp().item()  # of a typical class
    share = _WORTH_IN_PHOTOS / (_WORTH_IN_PHOTOS + photos)
    return weight.lerp(names, share), (1 - share) * bias


def interpolation(old_names: Tensor, new_names: Tensor) -> Tensor:
    """(K, C): each new name as a weighted mean of the old ones, by ridge regression."""
    centre = old_names.mean(0)
    old, new = old_names - centre, new_names - centre
    ridge = _RIDGE * old.square().sum(1).mean().clamp_min(1e-6) * torch.eye(old.shape[1])
    mix = torch.linalg.solve(old.T @ old + ridge, new.T).T @ old.T
    return mix + (1 - mix.sum(1, keepdim=True)) / len(old)


def named_rows(
    weight: Tensor, bias: Tensor, prototypes: Tensor, old_names: Tensor, new_names: Tensor
) -> tuple[Tensor, Tensor]:
    """The weight (K, D) and bias (K,) for classes without photos, beside a calibrated head.

    A row is the mean of the old rows whose names are like its own, which brings what the photos
    taught, plus the part of its name that those names do not explain.
    """
    scale = name_scale(old_names, prototypes, torch.arange(len(prototypes))) or 1.0
    mix = interpolation(old_names, new_names)
    new_weight, new_bias = mix @ weight + scale * (new_names - mix @ old_names), mix @ bias
    # Beside old names that are mere codes, a real name would match every photo best.
    leads = linear(prototypes, weight, bias).amax(1, keepdim=True)
    excess = (linear(prototypes, new_weight, new_bias) - leads).amax(0) + _MARGIN
    return new_weight, new_bias - excess.clamp_min(0)
