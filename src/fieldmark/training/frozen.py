"""A frozen backbone's features of a run's photos."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fieldmark import progress
from fieldmark.config.run_config import RunConfig
from fieldmark.data.dataset import Sample, Splits
from fieldmark.data.threads import batched
from fieldmark.data.views import Crop
from fieldmark.features.encoder import AugmentedView
from fieldmark.heads.base import FoldFeatures, LabelledFeatures
from fieldmark.models.backbone import Backbone
from fieldmark.models.devices import inference_batch_size
from fieldmark.models.members import Resize
from fieldmark.training.context import RunContext

_BATCHES_BETWEEN_CHECKS = 4

_MIRRORED = "mirrored"  # the view's name in the feature store


class FrozenFeatures:
    """Encodes each photo once, for all the folds and heads that need it."""

    def __init__(self, context: RunContext, config: RunConfig, backbone: Backbone) -> None:
        self.context, self.config, self.backbone = context, config, backbone
        # A ViT's head may read the mean of the patches beside the class token.
        self.by_width = {each.dim: each for each in (backbone, backbone.with_patches()) if each}
        widest = self.by_width[max(self.by_width)]
        self.encoder = context.encoder(config, widest)
        parts = context.split_backbone(config, widest) if config.model.blocks else None
        if parts and parts[0].stores:  # the same pass then stores what a later fine-tuning reads
            self.encoder = replace(self.encoder, prefix_and_top=parts)
        self._rows: dict[Sample, Tensor] = {}
        self._mirrors: dict[Sample, Tensor] = {}

    def store_pooled_only(self) -> None:
        """Stop storing the frozen blocks' large output, as no fine-tuning will read it."""
        self.encoder.prefix_and_top = None

    def resize_from(self, size: int) -> None:
        """Prepare photos at this size and resize them, as for a member of an ensemble."""
        encoder, own = self.encoder, self.config.preprocessing
        if size != own.size:
            module = nn.Sequential(Resize(size, own.size), encoder.module)
            self.encoder = replace(encoder, module=module, preprocessing=replace(own, size=size))

    def missing(self, samples: Sequence[Sample], mirrored: bool = False) -> list[Sample]:
        """Those that would have to go through the backbone, or whose mirror images would."""
        rows, view = (self._mirrors, _MIRRORED) if mirrored else (self._rows, "")
        new = [sample for sample in samples if sample not in rows]
        return [new[number] for number in self.encoder.missing(self.context.digests(new), view)]

    def encode(self, samples: Sequence[Sample]) -> None:
        if new := [sample for sample in samples if sample not in self._rows]:
            rows = self.context.runtime.sharded(self.encoder.encode, self.context.paths(new))
            self._rows.update(zip(new, rows.cpu(), strict=True))

    def encode_mirrors(self, samples: Sequence[Sample]) -> None:
        """As `encode`, for the photos' mirror images."""
        if new := [sample for sample in samples if sample not in self._mirrors]:
            encoder = copy(self.encoder)
            encoder.prefix_and_top = None  # no fine-tuning reads this view

            def crop(size: tuple[int, int]) -> Crop:
                return Crop(encoder.preprocessing.box(*size), mirrored=True)

            views = [AugmentedView(photo, crop, _MIRRORED) for photo in self.context.paths(new)]
            rows = self.context.runtime.sharded(encoder.encode, views)
            self._mirrors.update(zip(new, rows.cpu(), strict=True))

    def encode_while(
        self, samples: Sequence[Sample], go_on: Callable[[int], bool], mirrored: bool = False
    ) -> int:
        """Encode in order while `go_on(the number done)` holds, and return that number."""
        runtime, done = self.context.runtime, 0
        size = _BATCHES_BETWEEN_CHECKS * inference_batch_size(runtime.device) * runtime.ranks
        encode = self.encode_mirrors if mirrored else self.encode
        description = "Encoding mirror images" if mirrored else "Encoding photos"
        with progress.bar(description, len(samples)) as advance:
            for part in batched(samples, size):
                if not runtime.on_main(lambda: go_on(done)):  # noqa: B023 (called at once)
                    break
                with progress.using(progress.callbacks, ()):  # they hear of the whole pass
                    encode(part)
                done += len(part)
                advance(len(part))
        return done

    def folds(
        self, folds: Sequence[Splits], balanced: bool, names: Tensor | None, mirrored: bool = False
    ) -> list[FoldFeatures]:
        """The features of folds that all divide the same photos."""
        self.encode(folds[0].train + folds[0].val)
        if mirrored:
            self.encode_mirrors(folds[0].train + folds[0].val)
        if names is not None:  # they say nothing of the mean patch
            names = pad(names, (0, max(self.by_width) - names.shape[1]))
        number_of = {name: number for number, name in enumerate(folds[0].classes)}

        def take(samples: Sequence[Sample]) -> LabelledFeatures:
            labels = torch.tensor([number_of[sample.label] for sample in samples])
            return LabelledFeatures(torch.stack([self._rows[each] for each in samples]), labels)

        return [
            FoldFeatures(
                train=take(fold.train),
                val=take(fold.val) if fold.val else None,
                classes=len(number_of),
                balanced=balanced,
                names=names,
                mirrors=torch.stack([self._mirrors[each] for each in fold.train + fold.val])
                if mirrored
                else None,
                device=self.context.runtime.device,
            )
            for fold in folds
        ]
