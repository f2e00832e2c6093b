"""What a method is, and what the training loop gives it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Literal, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fieldmark.errors import FieldmarkError
from fieldmark.models.net import Net
from fieldmark.parts.balance import log_prior

Need = Literal["batch-norm", "feature-map", "source-head"]


@dataclass(frozen=True)
class Batch:
    """The photos of one pass, on the training device.

    Attributes:
        views: One normalised (B, 3, H, W) for each entry of `Method.views`.
        labels: The class numbers (B,).
        indices: Each photo's row (B,) in its split's `labels` and in what `encode` returns.
        soft_labels: With Mixup, each class's share (B, C) in each image; otherwise None.

    Example:
        >>> loss = self.ce(self.net(batch.images), batch.labels)
    """

    views: tuple[Tensor, ...]
    labels: Tensor
    indices: Tensor | None = None
    soft_labels: Tensor | None = None

    @property
    def images(self) -> Tensor:
        """The first view."""
        return self.views[0]


class Photos(Protocol):
    """One split, unaugmented and in a fixed order."""

    @property
    def labels(self) -> Tensor:
        """(N,), on the training device."""

    def __len__(self) -> int: ...

    def encode(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Map `function` over the photos without gradient; every rank gets all N rows."""

    def batches(self, size: int, indices: Sequence[int] | None = None) -> Iterator[Batch]:
        """These photos, or all, the same on every rank."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """The run as a method may see it. Test photos are not part of it.

    Attributes:
        classes: The number of classes.
        class_names: Their names, in the order of their numbers.
        train: The training photos, with `labels`, `encode(function)` and `batches(size)`.
        val: The validation photos, which may be none. They are for choosing only.
        image_size: The input's side in pixels.
        batch_size: The photos in one optimiser step, over all ranks.
        epochs: The length of the run.
        steps_per_epoch: The optimiser steps in each epoch.
        balanced: Whether every class counts alike, in `Method.ce` and in choosing.
        label_smoothing: That of `Method.ce`.

    Example:
        >>> features = task.train.encode(net.features)  # (N, D), in the order of task.train.labels
    """

    classes: int
    class_names: tuple[str, ...] = ()
    train: Photos
    val: Photos
    image_size: int
    batch_size: int
    epochs: int
    steps_per_epoch: int
    balanced: bool = False
    label_smoothing: float = 0.0


@dataclass(frozen=True, kw_only=True)
class NoOptions:
    """The options of a method that has none."""


class Method(nn.Module):
    """A way to tune `net`: `forward` turns a batch into named, weighted loss terms.

    Keep all state that outlives a step in parameters and fixed-shape buffers, made in `__init__`.
    Then resuming, device moves and several ranks need no code of the method's own. Only `net` is
    shipped. The first line of a subclass's docstring is its summary in `fieldmark methods`.

    Args:
        net: The backbone and the head to train.
        options: An instance of the class's `Options`.
        task: The photos and the length of the run.

    Example:
        >>> class Plain(fieldmark.Method):
        ...     def forward(self, batch):
        ...         return {"ce": self.ce(self.net(batch.images), batch.labels)}
        >>> fieldmark.train("photos/", "runs/plain", method=Plain)
    """

    Options: ClassVar[type[Any]] = NoOptions
    space: ClassVar[Mapping[str, Sequence[Any]]] = {}  # the values worth trying, by option
    needs: ClassVar[tuple[Need, ...]] = ()  # of the backbone; checked before any work
    pretrained: ClassVar[bool] = True
    weight_decay: ClassVar[bool] = True  # False turns the optimiser's decay off
    # False promises that a batch goes to `net` and its copies untouched. The loop may then pass
    # cached outputs of the frozen blocks in place of pixels, with a `net` that lacks those blocks.
    needs_pixels: ClassVar[bool] = True
    # True lets auto continue training from this method's result, with the validation photos added.
    warm_start: ClassVar[bool] = False

    hits: Tensor
    logit_shift: Tensor | None
    _mixed_batch: Batch | None = None  # the one that `forward` is working on, under Mixup

    def __init__(self, net: Net, options: Any, task: Task) -> None:
        super().__init__()
        self.net = net
        self.options = options
        self.task = task
        # One entry a view: its smallest crop as a share of the photo, or None for the recipe's.
        self.views: tuple[float | None, ...] = (None,)
        self.epochs = task.epochs
        self.patience: int | None = None  # stop after this many epochs with no validation gain
        self.register_buffer("hits", torch.zeros(2), persistent=False)  # correct, total
        shift = log_prior(task.train.labels, task.classes) if task.balanced else None
        self.register_buffer("logit_shift", shift, persistent=False)
        self._logged: dict[str, tuple[Tensor | float, int]] = {}  # the sum and count, by name

    @classmethod
    def overrides(cls, options: Any) -> Mapping[str, Any]:
        """Run settings that this method needs in place of the recipe's."""
        return {}

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        self._mixed_batch = None if batch.soft_labels is None else batch
        try:
            return super().__call__(batch)
        finally:
            self._mixed_batch = None

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the batch's scalar loss terms by name. The loop sums and logs them."""
        raise NotImplementedError

    def ce(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Cross-entropy that also counts towards the logged training accuracy.

        It applies the run's label smoothing. Under Mixup, `batch.labels` means the soft labels.
        """
        self.hits[0] += (logits.argmax(1) == labels).sum()
        self.hits[1] += len(labels)
        shift = 0 if self.logit_shift is None else self.logit_shift
        if (batch := self._mixed_batch) and labels is batch.labels:
            assert batch.soft_labels is not None
            labels = batch.soft_labels
        smoothing = self.task.label_smoothing
        return cross_entropy(logits.float() + shift, labels, label_smoothing=smoothing)

    def log(self, name: str, value: Tensor | float) -> None:
        """Record a number that is no loss. The history gets its mean over the epoch's calls."""
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.detach().float().reshape(())  # not read before the epoch ends
        elif not isinstance(value, Real):
            given = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise FieldmarkError(
                f"{type(self).__name__} logs '{name}' with {given}. Give one number."
            )
        total, count = self._logged.get(name, (0.0, 0))
        self._logged[name] = total + value, count + 1

    def prelude(self) -> "Method | None":
        """Another method on the same `net`, fitted first with an optimiser of its own."""
        return None

    def setup(self) -> None:
        """Fill buffers from `self.task`. Runs once, in eval mode, and not again on resuming."""

    def before_epoch(self, epoch: int) -> None:
        """Epochs count from 0. Runs in eval mode."""

    def after_step(self) -> None:
        """Runs after each optimiser step, without gradient."""

    def after_epoch(self) -> None:
        """Runs before validation, in eval mode, without gradient."""

    def before_save(self) -> None:
        """Last changes to `net`, which holds the kept epoch. Runs before it is scored and saved."""

    def head_rate_parameters(self) -> Iterable[nn.Parameter]:
        """The parameters that learn at `head_lr`: by default, all outside the backbone."""
        backbone = set(self.net.backbone.parameters())
        return (parameter for parameter in self.parameters() if parameter not in backbone)

    def validation_logits(self, images: Tensor) -> dict[str, Tensor]:
        """`net`'s logits, which choose the epoch, and any others whose accuracy is worth a log."""
        return {"net": self.net(images)}
