"""A user's methods, written against release 0.1.0. inputs.zip holds the copy that runs used."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import nn
from torch.nn.functional import normalize

from fieldmark import Batch, ClassQueue, Method, PrototypeBank, Task, option, protoreg_loss


@dataclass(frozen=True, kw_only=True)
class Options:
    weight: float = option(1.0, "the pull to the class's prototype", at_least=0, at_most=100)
    decay: float = option(0.9, "of the moving average", above=0, below=1)


class Plain(Method):
    """Cross-entropy, on cached blocks where there are any."""

    needs_pixels = False

    def forward(self, batch):
        return {"ce": self.ce(self.net(batch.images), batch.labels)}


class Everything(Method):
    """Use every documented member and hook."""

    Options = Options
    space: ClassVar = {"weight": (0.5, 1, 2)}
    needs = ("feature-map", "source-head")
    weight_decay = False
    calls: ClassVar = []  # the hooks that ran, for a test to read

    def __init__(self, net, options, task):
        super().__init__(net, options, task)
        self.views = (None, 0.8)
        self.second_head = nn.Linear(net.head.in_features, task.classes)
        self.bank = PrototypeBank(task.classes, net.backbone.dim)
        self.queue = ClassQueue(task.classes, 4, net.backbone.dim)
        self.register_buffer("average", net.head.weight.detach().clone())
        self.register_buffer("ramp", torch.zeros(()))

    def prelude(self):
        self.calls.append("prelude")
        task = Task(
            classes=self.task.classes,
            train=self.task.train,
            val=self.task.val,
            image_size=self.task.image_size,
            batch_size=self.task.batch_size,
            epochs=self.task.epochs,
            steps_per_epoch=self.task.steps_per_epoch,
        )
        return Plain(self.net, self.options, replace(task, epochs=1))

    def setup(self):
        self.calls.append("setup")
        assert not self.training
        train, size = self.task.train, self.task.image_size
        features = train.encode(self.net.features)
        assert features.shape == (len(train), self.net.backbone.dim)
        assert not features.requires_grad
        self.bank.add(features, train.labels)
        self.bank.refresh()
        for split in (train, self.task.val):
            assert torch.equal(torch.cat([b.labels for b in split.batches(5)]), split.labels)
        (batch,) = train.batches(4, [2, 0])
        assert batch.images.shape == (2, 3, size, size)
        with torch.no_grad():
            assert torch.allclose(self.net.features(batch.images), features[[2, 0]], atol=0.02)
            self.check_backbone(batch.images)

    def check_backbone(self, images):
        backbone, pooled = self.net.backbone, self.net.backbone(images)
        feature_map, again = backbone.encode(images)
        assert backbone.has_map
        assert feature_map.shape == (2, backbone.dim, 2, 2)
        assert torch.allclose(again, pooled, atol=1e-4)
        assert torch.equal(backbone.encode(images).map, feature_map)
        assert torch.equal(backbone.encode(images).pooled, again)
        with torch.enable_grad():
            activation, to_map, again = backbone.encode_for_cam(images)
            (gradient,) = torch.autograd.grad(again[:, 0].sum(), activation)
        assert to_map(gradient).shape == feature_map.shape
        assert to_map(gradient).any()
        assert backbone.depth == sum(len(stage) for stage in backbone.stages()) == 6
        for blocks in (0, 2):
            prefix, top = backbone.split(blocks)
            assert torch.allclose(top(prefix(images)), pooled, atol=1e-4)
        inputs = backbone.inputs
        assert (inputs.size, len(inputs.mean), len(inputs.std)) == (self.task.image_size, 3, 3)
        assert inputs.interpolation == "bicubic"
        assert backbone.source_head(pooled).shape == (2, 10)

    def head_rate_parameters(self):
        self.calls.append("head_rate_parameters")
        return [*self.net.head.parameters(), *self.second_head.parameters()]

    def before_epoch(self, epoch):
        self.calls.append(f"before_epoch {epoch}")
        self.ramp.fill_((epoch + 1) / self.task.epochs)

    def forward(self, batch):
        self.calls.append("forward")
        first = Batch((batch.images,), batch.labels)
        second = Batch(views=batch.views[1:], labels=batch.labels)
        features, others = self.net.features(first.images), self.net.features(second.images)
        self.bank.add(features, batch.labels)
        self.queue.push(normalize(others.detach()), batch.labels)
        pull = protoreg_loss(features, self.bank.prototypes, batch.labels)[0]
        noisy = others + 0.01 * torch.randn_like(others)
        return {
            "ce": self.ce(self.net.head(features), first.labels),
            "second": self.ce(self.second_head(noisy), second.labels),
            "pull": self.options.weight * self.ramp * pull,
            "drift": (self.net.head.weight - self.average).square().sum(),
        }

    def after_step(self):
        self.calls.append("after_step")
        self.average.lerp_(self.net.head.weight, 1 - self.options.decay)

    def after_epoch(self):
        self.calls.append("after_epoch")
        self.bank.refresh()

    def validation_logits(self, images):
        return {"net": self.net(images), "second": self.second_head(self.net.features(images))}
