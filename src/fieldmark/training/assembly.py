"""Put a method, its net and its photos together for the loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from fieldmark.algorithms.base import Method, Task
from fieldmark.data.cache import ArrayCache
from fieldmark.data.dataset import Sample, Splits
from fieldmark.data.photo_cache import PhotoCache
from fieldmark.data.views import Augmentation, Preprocessing
from fieldmark.engine.inputs import Inputs, PixelInputs, PrefixInputs
from fieldmark.engine.loader import Loader
from fieldmark.engine.loop import Checkpoints, Loop, LoopState, seed_torch
from fieldmark.engine.runtime import Runtime
from fieldmark.engine.sampler import BatchSampler
from fieldmark.errors import FieldmarkError
from fieldmark.models.backbone import Backbone
from fieldmark.models.devices import to_device
from fieldmark.models.net import Net
from fieldmark.parts.front_door import FrontDoor
from fieldmark.training.backbone import preprocessing_for
from fieldmark.training.photos import is_balanced
from fieldmark.training.request import Resolved
from fieldmark.training.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Trained:
    net: Net  # whole, where the method may hold only its top blocks
    method: Method
    outcome: LoopState
    resolved: Resolved
    preprocessing: Preprocessing


@dataclass(frozen=True, kw_only=True)
class Assembly:
    method: Method
    loop: Loop
    backbone: Backbone
    resolved: Resolved
    preprocessing: Preprocessing

    def prepare(self) -> None:
        """Move the backbone to the device, and encode what can be cached."""
        to_device(self.backbone, self.loop.runtime.device)
        for name, feed in (("training", self.loop.train), ("validation", self.loop.val)):
            if isinstance(feed.inputs, PrefixInputs):
                feed.inputs.fill(f"Encoding {name} photos")

    def fit(self, stage: str = "tuning") -> Trained:
        self.prepare()
        return Trained(
            outcome=self.loop.fit(self.method, stage),
            net=Net(self.backbone, self.method.net.head, self.method.net.neck),
            method=self.method,
            resolved=self.resolved,
            preprocessing=self.preprocessing,
        )


@dataclass(frozen=True, kw_only=True)
class Workshop:
    """What every training of one run shares."""

    root: Path
    photos: ArrayCache
    features: ArrayCache
    checkpoints: Checkpoints
    runtime: Runtime
    watchers: Sequence[Callable[[dict[str, Any]], None]] = ()

    def store(self, settings: Settings) -> PhotoCache:
        assert settings.decode_side is not None
        return PhotoCache(self.root, settings.decode_side, self.photos)

    def assemble(
        self, resolved: Resolved, backbone: Backbone, splits: Splits, head: nn.Linear | None = None
    ) -> Assembly:
        """Cheap: nothing is encoded, written or moved to the device before `fit`."""
        settings, runtime = resolved.settings, self.runtime
        prefix, top = None, backbone
        if settings.blocks != "all":
            backbone.freeze(settings.blocks)
            if settings.fixed_views and not resolved.method.needs_pixels:
                prefix, top = backbone.split(settings.blocks) or (None, backbone)
        preprocessing = preprocessing_for(settings, backbone)
        augmentation = Augmentation(
            crop_area=settings.crop_area, crop_shape=settings.crop_shape, flip=settings.flip
        )
        index = {name: number for number, name in enumerate(splits.classes)}

        def feed(samples: Sequence[Sample], views: int) -> Loader:
            paths, store = [sample.path for sample in samples], self.store(settings)
            pixels = PixelInputs(
                store, paths, preprocessing, augmentation, settings.seed, runtime, views
            )
            inputs: Inputs = pixels
            if prefix is not None:
                output = settings.blocks or f"{backbone.dim} pooled"
                weights = (settings.backbone, output, resolved.method.pretrained)
                inputs = PrefixInputs(pixels, prefix, self.features, weights)
            return Loader(inputs, [index[sample.label] for sample in samples], runtime)

        order = _order(settings, len(splits.train), runtime.ranks)
        train, val = feed(splits.train, settings.fixed_views), feed(splits.val, 1)
        task = Task(
            classes=len(index),
            train=train,
            val=val,
            image_size=preprocessing.size,
            batch_size=settings.batch_size,
            epochs=settings.epochs,
            steps_per_epoch=order.steps,
            balanced=is_balanced(settings, splits),
        )
        seed_torch(settings.seed)
        net = Net(top, head or nn.Linear(backbone.dim, len(index)))
        method = resolved.method(net, resolved.options, task)
        _check_net(method.net, top, settings.method)
        loop = Loop(
            runtime=runtime,
            settings=settings,
            order=order,
            train=train,
            val=val,
            checkpoints=self.checkpoints,
            measure=_geometry if settings.geometry else None,
            watchers=self.watchers,
        )
        return Assembly(
            method=method,
            loop=loop,
            backbone=backbone,
            resolved=resolved,
            preprocessing=preprocessing,
        )


def _geometry(method: Method) -> dict[str, Any]:
    from fieldmark.evaluation.geometry import prototype_geometry

    train, val, features = method.task.train, method.task.val, method.net.features
    tensors = (train.encode(features), train.labels, val.encode(features), val.labels)
    return {"geometry": prototype_geometry(*(tensor.cpu() for tensor in tensors))}


def _check_net(net: Net, backbone: Backbone, method: str) -> None:
    is_plain = type(net) is Net and type(net.head) is nn.Linear
    if not (is_plain and net.backbone is backbone and isinstance(net.neck, FrontDoor | None)):
        raise FieldmarkError(
            f"{method} replaces a part of `net` with one that a model file cannot hold. "
            "Keep the backbone and a plain nn.Linear head there, and other layers in the method."
        )


def _order(settings: Settings, photos: int, ranks: int) -> BatchSampler:
    parts = ranks * settings.accumulate
    if settings.batch_size < 2 * parts:
        raise FieldmarkError(
            f"A batch of {settings.batch_size} is too small for {ranks} device(s) with "
            f"{settings.accumulate} pass(es) each, since a pass needs two photos. Raise "
            f"--batch-size to {2 * parts}, or lower --devices or --accumulate."
        )
    return BatchSampler(
        photos=photos,
        batch_size=settings.batch_size,
        seed=settings.seed,
        parts=parts,
        fixed_steps=settings.steps_per_epoch,
    )
