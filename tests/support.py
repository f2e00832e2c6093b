"""Tiny seeded models and tasks, for 32 px pictures. Nothing here needs the network."""

from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import timm
import torch
from safetensors.torch import save_file
from torch import nn

from fieldmark.algorithms.base import Batch, Task
from fieldmark.models.loading import load_backbone
from fieldmark.models.net import Net

SIZE = 32
SOURCE_CLASSES = 10
ARCHITECTURES = {"cnn": "test_resnet", "vit": "test_vit"}


@contextmanager
def seeded(seed):
    """Seed torch for a while, and leave the caller's random stream as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def tiny_weights(kind, folder):
    """Save weights with a classifier; return the settings that load them. Add size=32."""
    # timm starts each residual branch at zero, which would leave most weights without gradient.
    arguments = {"cnn": {"zero_init_last": False}, "vit": {"img_size": SIZE}}[kind]
    with seeded(0):
        model = timm.create_model(ARCHITECTURES[kind], num_classes=SOURCE_CLASSES, **arguments)
    path = Path(folder) / f"tiny-{kind}.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), path)
    return {"backbone": str(path), "architecture": ARCHITECTURES[kind]}


@cache
def _tiny_backbone(kind):
    with TemporaryDirectory() as folder, seeded(0):
        saved = tiny_weights(kind, folder)
        return load_backbone(saved["backbone"], architecture=saved["architecture"], size=SIZE)


def tiny_net(kind="cnn", classes=3):
    """A fresh net in training mode. At 32 px the CNN's map is 1 x 1 and the ViT's is 2 x 2."""
    backbone = deepcopy(_tiny_backbone(kind))
    with seeded(1):
        return Net(backbone, nn.Linear(backbone.dim, classes)).train()


class TensorPhotos:
    """`Photos` over tensors in memory."""

    def __init__(self, images, labels):
        self.images = images
        self.labels = labels

    def __len__(self):
        return len(self.labels)

    @torch.no_grad()
    def encode(self, function):
        return function(self.images)

    def batches(self, size, indices=None):
        chosen = torch.as_tensor(range(len(self)) if indices is None else indices, dtype=torch.long)
        for start in range(0, len(chosen), size):
            rows = chosen[start : start + size]
            yield Batch((self.images[rows],), self.labels[rows])


def tiny_task(classes=3, photos=12):
    """`photos` training photos in all, labelled in turn, and two a class for validation.

    A photo is its class's pattern plus noise, so the task can be learnt.
    """
    generator = torch.Generator().manual_seed(0)
    patterns = torch.randn(classes, 3, SIZE, SIZE, generator=generator)

    def draw(count):
        labels = torch.arange(count) % classes
        noise = torch.randn(count, 3, SIZE, SIZE, generator=generator)
        return TensorPhotos(patterns[labels] + 0.5 * noise, labels)

    batch_size = min(8, photos)
    return Task(
        classes=classes,
        train=draw(photos),
        val=draw(2 * classes),
        image_size=SIZE,
        batch_size=batch_size,
        epochs=2,
        steps_per_epoch=photos // batch_size,
    )
