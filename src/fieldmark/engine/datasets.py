"""A split's photos as tensors: cropped from the pixels, or read from the frozen blocks' cache."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fieldmark import progress
from fieldmark.data.cache import ArrayCache, decode_cached
from fieldmark.data.cropping import FILTERS, PaddedBatch, pad_and_collate, resized_crop
from fieldmark.data.threads import prefetch
from fieldmark.data.views import Augmentation, Crop, Preprocessing
from fieldmark.engine.runtime import Runtime
from fieldmark.errors import FieldmarkError
from fieldmark.features.encoder import AugmentedView, Encoder
from fieldmark.progress import logger

_MAX_DEVICE_SIDE = 3  # times the input's side; a larger photo costs more to send than to resize


class View(NamedTuple):
    """Which crop of which photo."""

    photo: int
    epoch: int | None = None  # the pass over the data that draws it; None: the evaluation view
    number: int = 0  # among a method's views of one photo
    crop_area: float | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class PixelDataset:
    """Normalised images. A view's crop is a function of the seed, the epoch and the photo."""

    paths: Sequence[Path]
    digests: Sequence[str]  # of their files
    decoded: ArrayCache
    preprocessing: Preprocessing
    augmentation: Augmentation
    seed: int
    runtime: Runtime
    fixed_views: int = 0  # a photo's main view cycles through this many; 0: always a new one

    def load(self, batches: Iterable[Sequence[View]]) -> Iterator[Tensor]:
        """One tensor on the device for each batch, with a row for each view."""
        return self.load_exactly([self.fixed(view) for view in views] for views in batches)

    def load_exactly(self, batches: Iterable[Sequence[View]]) -> Iterator[Tensor]:
        """As `load`, for views that have been through `fixed`."""
        inputs, put = self.preprocessing, self.runtime.put
        for batch in prefetch(self._collate, batches):
            if isinstance(batch, PaddedBatch):
                on_device = PaddedBatch(*map(put, batch))
                batch = resized_crop(on_device, inputs.size, inputs.interpolation)
            yield inputs.normalise(put(batch))

    def fixed(self, view: View) -> View:
        """The fixed view that stands for this one. The first of them is the evaluation view."""
        if not self.fixed_views or view.epoch is None or view.number:
            return view
        return View(view.photo, (view.epoch + view.photo) % self.fixed_views or None)

    def crop(self, view: View, size: tuple[int, int]) -> Crop:
        """The view's crop of a photo of this width and height."""
        if view.epoch is None:
            return Crop(self.preprocessing.box(*size))
        augmentation = self.augmentation
        if view.crop_area is not None:
            augmentation = replace(augmentation, crop_area=view.crop_area)
        # NumPy ignores a seed's trailing zeros, so without the 1 this could be the sampler's seed.
        rng = np.random.default_rng([self.seed, view.epoch, view.photo, view.number, 1])
        crop = augmentation.crop(size, self.preprocessing, rng)
        if self.fixed_views and not view.number:  # among so few, chance would often mirror none
            return Crop(crop.box, augmentation.flip and view.epoch % 2 == 1)
        return crop

    def _collate(self, views: Sequence[View]) -> Tensor | PaddedBatch:
        """The host's part. Evaluation views are always Pillow's, as they are in prediction."""
        side, files = self.preprocessing.decode_side, (view.photo for view in views)
        photos = [decode_cached(self.decoded, self.paths[n], self.digests[n], side) for n in files]
        crops = [self.crop(v, (p.shape[1], p.shape[0])) for v, p in zip(views, photos, strict=True)]
        inputs, is_cuda = self.preprocessing, self.runtime.device.type == "cuda"
        on_device = (
            self.runtime.augments
            and inputs.interpolation in FILTERS
            and all(view.epoch is not None for view in views)
            and max(max(photo.shape) for photo in photos) <= _MAX_DEVICE_SIDE * inputs.size
        )
        # A new thread would pin memory for the first GPU, whichever is this process's.
        with torch.cuda.device(self.runtime.device) if is_cuda else nullcontext():
            if on_device:
                return pad_and_collate(photos, crops, pinned=is_cuda)
            cropped = map(inputs.resized_crop, map(Image.fromarray, photos), crops)
            pixels = torch.from_numpy(np.stack(list(cropped)))
            return pixels.pin_memory() if is_cuda else pixels


@dataclass(frozen=True, eq=False)
class FeatureDataset:
    """The frozen blocks' output for the fixed views, held in the run's cache."""

    pixels: PixelDataset
    encoder: Encoder
    cache: ArrayCache

    def fill(self, description: str) -> None:
        """Fill the cache from the feature store, and encode what that lacks."""
        photos, count = range(len(self.pixels.paths)), self.pixels.fixed_views
        views = [View(photo, epoch or None) for epoch in range(count) for photo in photos]
        views = [view for view in views if self._key(view) not in self.cache]
        with (
            progress.bar(description, len(views)) as advance,
            closing(self.encoder.stream(map(self._source, views))) as rows,
        ):
            for view, (_, row) in zip(views, rows, strict=True):
                if isinstance(row, FieldmarkError):
                    raise row
                if not self.cache.put(self._key(view), row.numpy()):
                    logger.info("The cache is full; raise cache_mb to speed up the epochs.")
                    return
                advance(1)

    def load(self, batches: Iterable[Sequence[View]]) -> Iterator[Tensor]:
        """As `PixelDataset.load`. A view that is not cached is encoded each time."""
        for batch in batches:
            views = [self.pixels.fixed(view) for view in batch]
            rows = [self.cache.get(self._key(view)) for view in views]
            if absent := [view for view, row in zip(views, rows, strict=True) if row is None]:
                (images,) = self.pixels.load_exactly([absent])
                encoded = iter(self.encoder.forward(images).cpu().numpy())
                rows = [next(encoded) if row is None else row for row in rows]
            yield self.pixels.runtime.put(torch.from_numpy(np.array(rows))).float()

    def _source(self, view: View) -> Path | AugmentedView:
        pixels, path = self.pixels, self.pixels.paths[view.photo]
        if view.epoch is None:
            return path
        key = repr((pixels.augmentation, pixels.seed, view))
        return AugmentedView(path, partial(pixels.crop, view), key)

    def _key(self, view: View) -> Hashable:
        """By the photo's path and not its index, so that all folds of a run share its views."""
        pixels = self.pixels
        crop = view.epoch is not None and (
            pixels.augmentation,
            pixels.seed,
            view.epoch,
            view.number,
        )
        return self._fingerprint, self.encoder.width, pixels.paths[view.photo], crop

    @cached_property
    def _fingerprint(self) -> bytes:
        return self.encoder.fingerprint()
