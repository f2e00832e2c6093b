"""What Concept-Tuning adds to an explanation: rare patches, their matches, and its attention."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate, normalize

from fieldmark.algorithms.concept_tuning_rare import RareOptions, channel_gaps
from fieldmark.inference.model import Model, Photo
from fieldmark.models.net import Net
from fieldmark.parts import patches
from fieldmark.parts.patch_matcher import PatchMatcher
from fieldmark.reporting.evidence import model_view

Box = tuple[float, float, float, float]  # left, top, right, bottom, as shares of the photo


@dataclass(frozen=True, kw_only=True, eq=False)
class Patches:
    photo: Image.Image
    boxes: list[Box]
    codes: Tensor  # (n, C), unit logits

    def pixel_box(self, patch: int) -> Box:
        left, top, right, bottom = self.boxes[patch]
        width, height = self.photo.size
        return left * width, top * height, right * width, bottom * height


@dataclass(frozen=True, kw_only=True)
class Match:
    own: int  # a patch of the photo
    other: int  # a patch of the photo that it is matched with
    weight: float  # the pair's share of the transport plan
    cosine: float


def is_concept_tuning(model: Model) -> bool:
    return model.bundle.method.startswith("concept-tuning")


@torch.no_grad()
def rare_patches(model: Model, photo: Photo, label: str, options: RareOptions) -> Patches:
    """The distinct patches that training would cut from this photo of class `label`."""
    net = model.bundle.net
    shown, images = model_view(model, photo)
    labels = torch.tensor([model.classes.index(label)], device=images.device)
    if options.channels == "supplement":
        maps = patches.neutral_channel_maps(*_gaps(net, images, labels, 1), options.patches)
    else:
        maps = patches.spread_channel_maps(*_gaps(net, images, labels, 3), options.patches)

    size = images.shape[2]
    side = patches.patch_side(options.patch_size, size, net.backbone.token_size or 16)
    pixel_numbers = torch.arange(size * size, device=images.device).view(1, 1, size, size)
    starts = patches.crop_at_peaks(pixel_numbers, maps, side)[0, :, 0, 0, 0]
    corners = [divmod(start, size) for start in starts.unique().tolist()]
    crops = torch.cat([images[..., y : y + side, x : x + side] for y, x in corners])
    if not net.backbone.any_size:
        crops = interpolate(crops, size, mode="bilinear")
    return Patches(
        photo=shown,
        boxes=[(x / size, y / size, (x + side) / size, (y + side) / size) for y, x in corners],
        codes=normalize(net(crops), dim=1).cpu(),
    )


def match_patches(own: Patches, other: Patches, options: RareOptions) -> list[Match]:
    """Each patch's heaviest partner in the transport plan, the most alike pair first."""
    matcher = PatchMatcher(epsilon=options.sinkhorn_epsilon, iterations=options.sinkhorn_iterations)
    cosines = own.codes @ other.codes.T
    weights, partners = matcher.plan(cosines).max(1)
    matches = [
        Match(own=row, other=column, weight=weights[row].item(), cosine=cosines[row, column].item())
        for row, column in enumerate(partners.tolist())
    ]
    return sorted(matches, key=lambda match: -match.cosine)


@torch.no_grad()
def position_attention(model: Model, photo: Photo) -> NDArray[np.float32] | None:
    """(h, w): each place's share of the neck's attention, or None if the model has none."""
    net = model.bundle.net
    if net.neck is None or net.neck.position is None:
        return None
    cells = net.backbone.encode(model_view(model, photo)[1]).map[0]
    tokens, attention = cells.flatten(1).T, net.neck.position
    received = (attention.query(tokens) @ attention.key(tokens).T).softmax(1).mean(0)
    return received.view(cells.shape[1:]).cpu().numpy()


def _gaps(net: Net, images: Tensor, labels: Tensor, rivals: int) -> tuple[Tensor, Tensor]:
    """As `channel_gaps`. With a neck, the plain head was not shipped: gradients stand in."""
    if net.neck is None:
        return channel_gaps(net, images, labels, rivals)
    with torch.enable_grad():
        cells = net.backbone.encode(images).map.requires_grad_()
        logits = net.head(net.neck(cells))
        coefficients = patches.gap_coefficients(logits, labels, rivals)
        (gradient,) = torch.autograd.grad(logits, cells, coefficients)
    return cells.detach(), gradient.mean((2, 3))
