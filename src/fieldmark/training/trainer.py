"""A method, its net and its photos, put together for the loop."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from fieldmark.algorithms.base import Method, Task
from fieldmark.config.run_config import RunConfig
from fieldmark.data.dataset import Sample, Splits
from fieldmark.data.names import pluralise
from fieldmark.data.transforms import SeededTransforms, Transform, rand_augment
from fieldmark.data.views import Augmentation
from fieldmark.engine.datasets import FeatureDataset, PixelDataset
from fieldmark.engine.loader import Loader
from fieldmark.engine.logged_values import pop_logged
from fieldmark.engine.loop import Loop, LoopState, seed_torch
from fieldmark.engine.mixup import Mixup
from fieldmark.engine.sampler import BatchSampler
from fieldmark.errors import FieldmarkError
from fieldmark.evaluation.geometry import prototype_geometry
from fieldmark.models.backbone import Backbone
from fieldmark.models.devices import to_device
from fieldmark.models.net import Net
from fieldmark.parts.front_door import FrontDoor
from fieldmark.progress import logger
from fieldmark.training.context import RunContext
from fieldmark.training.photos import should_balance


class Trainer:
    """Trains one method on one split. Nothing is encoded or written before `fit`."""

    def __init__(
        self,
        context: RunContext,
        config: RunConfig,
        splits: Splits,
        backbone: Backbone,
        head: nn.Linear | None = None,
    ) -> None:
        """With a `head`, training goes on from it and from the tuned `backbone`."""
        assert config.method is not None
        self.context, self.config, self.backbone = context, config, backbone
        self._is_warm_start = head is not None
        self._plain_shapes = _shapes(backbone)
        self.adapter = config.model.make_adapter()
        seed_torch(config.general.seed)  # for any weights that the adapter adds
        self.adapter.apply(backbone)
        # With a cache, the method gets the top blocks alone, and the frozen ones' output as images.
        parts = context.split_backbone(config, backbone)
        self._encoder, self._top = parts and parts[0], parts[1] if parts else backbone

        if config.own_transform is not None:  # so that a bad one is refused before any work
            grey = np.full((config.preprocessing.size, config.preprocessing.size, 3), 128, np.uint8)
            SeededTransforms([config.own_transform])(grey, [0])

        self._numbers = {name: number for number, name in enumerate(splits.classes)}
        sampler = BatchSampler(
            photos=len(splits.train),
            batch_size=config.optim.batch_size,
            seed=config.general.seed,
            micro_batches=context.micro_batches(config),
            fixed_steps=config.optim.steps_per_epoch,
        )
        train, val = self._loader(splits.train, config.fixed_views), self._loader(splits.val, 1)
        task = Task(
            classes=len(splits.classes),
            class_names=splits.classes,
            train=train,
            val=val,
            image_size=config.preprocessing.size,
            batch_size=config.optim.batch_size,
            epochs=config.optim.epochs,
            steps_per_epoch=sampler.steps,
            balanced=should_balance(config.data, splits),
            label_smoothing=config.optim.label_smoothing,
        )
        seed_torch(config.general.seed)
        net = Net(self._top, head or nn.Linear(backbone.dim, task.classes))
        adapted = _shapes(backbone)
        self.method = config.method(net, config.options, task)
        if (
            config.method.before_save is Method.before_save
        ):  # no hook could restore its layers later
            self._check_net(adapted)
        self.loop = Loop(
            runtime=context.runtime,
            config=config.optim,
            sampler=sampler,
            train=train,
            val=val,
            checkpoints=context.folder.checkpoints,
            extra_metrics=partial(_extra_metrics, config.output.geometry, context.runtime.ranks),
        )

    @property
    def net(self) -> Net:
        """The whole net, where the method may hold only its top blocks."""
        return Net(self.backbone, self.method.net.head, self.method.net.neck)

    def fit(
        self, stage: str, has_time: Callable[[list[dict[str, Any]]], bool] | None = None
    ) -> LoopState:
        """Train from the stage's last checkpoint, and leave `net` ready to be saved."""
        to_device(self.backbone, self.context.runtime.device)
        for name, loader in (("training", self.loop.train), ("validation", self.loop.val)):
            if isinstance(loader.dataset, FeatureDataset):
                loader.dataset.fill(f"Encoding {name} photos")
        loop = replace(self.loop, has_time=has_time)
        state = loop.fit(self.method, stage, with_prelude=not self._is_warm_start)
        self.method.eval().before_save()
        self.adapter.merge(self.backbone)
        self._check_net(self._plain_shapes)
        return state

    def log_setup(self) -> None:
        config, runtime = self.config, self.context.runtime
        blocks, depth, epochs = config.model.blocks, self.backbone.depth, self.method.epochs
        tuned = "every layer"
        if blocks != "all":
            tuned = f"the top {min(blocks, depth)} of {depth} blocks" if blocks else "the head only"
        if config.model.adapter == "lora":
            where = "every block" if blocks == "all" else tuned
            tuned = f"{where} with LoRA of rank {config.model.lora_rank}"
        if epochs:
            tuned += f", {pluralise(epochs, 'epoch')}"
        logger.info(
            f"Training: {config.general.method} on {config.model.backbone} at "
            f"{config.preprocessing.size} px, tuning {tuned}, on {runtime}."
        )
        further = [*self._transforms(), *(["Mixup"] if config.transform.mixup else [])]
        augmentation = self._augmentation().describe(config.fixed_views, further if epochs else ())
        logger.info(f"Augmentation: {augmentation}")
        if config.caches_features and self._encoder is None:
            logger.warning(
                "Note: this kind of backbone cannot be split, so its frozen blocks are not cached "
                "and run at every step."
            )

    def _augmentation(self) -> Augmentation:
        given = self.config.transform
        return Augmentation(crop_area=given.crop_area, crop_shape=given.crop_shape, flip=given.flip)

    def _transforms(self) -> dict[str, Transform]:
        """What follows the crop, by the name that the user is shown."""
        config, given, transforms = self.config, self.config.transform, {}
        if given.randaugment:
            ops, magnitude = given.randaugment_ops, given.randaugment_magnitude
            transforms["RandAugment"] = rand_augment(ops, magnitude, config.preprocessing)
        if config.own_transform is not None:
            transforms["your transform"] = config.own_transform
        return transforms

    def _loader(self, samples: Sequence[Sample], fixed_views: int) -> Loader:
        context, seed, alpha = self.context, self.config.general.seed, self.config.transform.mixup
        transforms = list(self._transforms().values())
        pixels = PixelDataset(
            paths=context.paths(samples),
            digests=context.digests(samples),
            decoded=context.decoded,
            preprocessing=self.config.preprocessing,
            augmentation=self._augmentation(),
            seed=seed,
            runtime=context.runtime,
            fixed_views=fixed_views,
            transforms=SeededTransforms(transforms) if transforms else None,
        )
        cached = self._encoder and FeatureDataset(pixels, self._encoder, context.features)
        labels = [self._numbers[sample.label] for sample in samples]
        mixup = Mixup(alpha=alpha, classes=len(self._numbers), seed=seed) if alpha else None
        return Loader(cached or pixels, labels, context.runtime, mixup)

    def _check_net(self, shapes: dict[str, Any]) -> None:
        net = self.method.net
        is_plain = type(net) is Net and type(net.head) is nn.Linear
        is_same = net.backbone is self._top and _shapes(self.backbone) == shapes
        if not (is_plain and is_same and isinstance(net.neck, FrontDoor | None)):
            raise FieldmarkError(
                f"{self.config.general.method} replaces a part of `net` with one that a model file "
                "cannot hold. Keep the backbone and a plain nn.Linear head there, and other layers "
                "in the method; or put them back in `before_save`."
            )


def _shapes(module: nn.Module) -> dict[str, Any]:
    return {name: tensor.shape for name, tensor in module.state_dict().items()}


def _extra_metrics(has_geometry: bool, ranks: int, method: Method) -> dict[str, Any]:
    row = _geometry(method) if has_geometry else {}
    logged = pop_logged(method, ranks)
    return row | {"logged": logged} if logged else row


def _geometry(method: Method) -> dict[str, Any]:
    train, val, features = method.task.train, method.task.val, method.net.features
    tensors = (train.encode(features), train.labels, val.encode(features), val.labels)
    return {"geometry": prototype_geometry(*(tensor.cpu() for tensor in tensors))}
