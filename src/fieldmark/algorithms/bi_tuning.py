"""Bi-tuning, and the key encoder and queues that Concept-Tuning takes over from it."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fieldmark.algorithms.base import Batch, Method, Task
from fieldmark.algorithms.probe import L2_WITHOUT_VALIDATION, Probe, ProbeOptions
from fieldmark.errors import FieldmarkError
from fieldmark.models.net import Net
from fieldmark.options import option
from fieldmark.parts.class_queue import ClassQueue
from fieldmark.parts.contrast import l2_normalise, queue_contrast
from fieldmark.parts.copies import ModelEma, default_momentum

MAX_QUEUE_BYTES = 2**32
PUBLISHED_KEYS = 40


@dataclass(frozen=True, kw_only=True)
class KeyOptions:
    """The options of a momentum key encoder and its queues, which Concept-Tuning shares."""

    temperature: float = option(0.07, "Divides the similarities in a contrast.", above=0)
    keys: int | None = option(
        None,
        "Keys queued for each class. None: those of the last 1 / (1 - momentum) steps, at most 40.",
        at_least=1,
    )
    key_momentum: float | None = option(
        None,
        "The key encoder's momentum. None: 1 - 10 / steps, kept within 0.9 and 0.999.",
        at_least=0,
        at_most=1,
    )
    queue_init: Literal["probe", "empty", "random"] = option(
        "probe",
        "probe: empty queues, and a head that starts as a linear probe; empty: empty queues and a "
        "random head; random: random keys and a random head, as published.",
    )

    def momentum_for(self, task: Task) -> float:
        default = default_momentum(task.epochs * task.steps_per_epoch)
        return default if self.key_momentum is None else self.key_momentum

    def keys_for(self, task: Task) -> int:
        """Keys are comparable only while they come from nearly the same key encoder."""
        if self.keys is not None:
            return self.keys
        drift = 1 - self.momentum_for(task)  # the share of the encoder that a step replaces
        keys_per_step = task.batch_size / task.classes
        if keys_per_step >= PUBLISHED_KEYS * drift:
            return PUBLISHED_KEYS
        return max(1, round(keys_per_step / drift))

    def key_encoder(self, net: Net, task: Task) -> ModelEma[Net]:
        return ModelEma(net, self.momentum_for(task))

    def start_head(self, net: Net, task: Task) -> None:
        """Fit `net.head` on the frozen features, if `queue_init` asks for it."""
        if self.queue_init == "probe":
            Probe(net, ProbeOptions(probe_l2=L2_WITHOUT_VALIDATION), task).setup()

    def queue(self, task: Task, *shape: int) -> ClassQueue:
        keys = self.keys_for(task)
        size = 4 * task.classes * keys * prod(shape)
        if size > MAX_QUEUE_BYTES:
            raise FieldmarkError(
                f"A queue of {keys:,} keys for each of {task.classes:,} classes would take "
                f"{size / 2**30:,.1f} GiB, and the limit is {MAX_QUEUE_BYTES // 2**30}. "
                "Lower the option keys, or choose another --method."
            )
        return ClassQueue(task.classes, keys, *shape, random=self.queue_init == "random")


@dataclass(frozen=True, kw_only=True)
class BiTuningOptions(KeyOptions):
    contrast_weight: float = option(1.0, "Weight of both contrasts (lambda).", at_least=0)
    contrasts: Literal["both", "projector", "classifier"] = option(
        "both", "Which of the two contrasts to use."
    )
    projection: int = option(128, "The projector's output size.", at_least=1)
    enqueue_first: bool = option(
        False,
        "Queue a batch's keys before the classifier's contrast, as the released code does.",
        legacy=False,
    )


class BiTuning(Method):
    """Bi-tuning: contrast with queued keys, on a projector and on the classifier.

    Zhong, Wang, Kou, Wang and Long, "Bi-tuning of Pre-trained Representations", 2020.
    """

    Options = BiTuningOptions
    space: ClassVar = {"contrast_weight": (0.1, 0.5, 1.0)}
    options: BiTuningOptions

    def __init__(self, net: Net, options: BiTuningOptions, task: Task) -> None:
        super().__init__(net, options, task)
        if not options.contrast_weight:
            return
        self.views = (None, None)  # query, key
        self.projector = nn.Linear(net.backbone.dim, options.projection)
        self.key_encoder = options.key_encoder(Net(net.backbone, self.projector), task)
        if options.contrasts != "classifier":
            self.projection_queue = options.queue(task, options.projection)
        if options.contrasts != "projector":
            self.feature_queue = options.queue(task, net.backbone.dim + 1)

    def setup(self) -> None:
        if self.options.contrast_weight:
            self.options.start_head(self.net, self.task)  # its rows are the anchors

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        options, labels = self.options, batch.labels
        features = self.net.features(batch.images)
        terms = {"ce": self.ce(self.net.head(features), labels)}
        if not options.contrast_weight:
            return terms

        key_features = self.key_encoder.module.features(batch.views[1])
        if options.contrasts != "classifier":
            queries = l2_normalise(self.projector(features))
            own = l2_normalise(self.key_encoder.module.head(key_features))
            terms["projector"] = self._contrast(queries, own, self.projection_queue, labels)
            self.projection_queue.push(own, labels)
        if options.contrasts != "projector":
            # The class's weights are the anchor, and the query's feature is one of its positives.
            head = self.net.head
            bias = head.weight.new_zeros(head.out_features) if head.bias is None else head.bias
            anchors = l2_normalise(torch.cat([head.weight, bias[:, None]], 1).detach()[labels])
            own, keys = _with_bias_input(features), _with_bias_input(key_features)
            if options.enqueue_first:
                self.feature_queue.push(keys, labels)
            terms["classifier"] = self._contrast(anchors, own, self.feature_queue, labels)
            if not options.enqueue_first:
                self.feature_queue.push(keys, labels)
        return terms

    def after_step(self) -> None:
        if self.options.contrast_weight:
            self.key_encoder.update(Net(self.net.backbone, self.projector))

    def head_rate_parameters(self) -> Iterable[nn.Parameter]:
        return self.net.head.parameters()  # the projector learns at the backbone's rate

    def _contrast(self, queries: Tensor, own: Tensor, queue: ClassQueue, labels: Tensor) -> Tensor:
        loss = queue_contrast(queries, own, *queue.read(), labels, self.options.temperature)
        return self.options.contrast_weight * loss


def _with_bias_input(features: Tensor) -> Tensor:
    return l2_normalise(pad(features, (0, 1), value=1.0))
