"""A split's photos as tensors: cut from the pixels, or read from the frozen blocks' cache."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fieldmark import progress
from fieldmark.data.cache import ArrayCache
from fieldmark.data.cropping import FILTERS, PaddedBatch, pad_and_collate, resized_crop
from fieldmark.data.photo_cache import PhotoCache
from fieldmark.data.threads import batched, prefetch
from fieldmark.data.views import Augmentation, Crop, Pixels, Preprocessing
from fieldmark.engine.runtime import Runtime
from fieldmark.models.devices import inference_batch_size
from fieldmark.progress import logger

_LARGEST_CANVAS = 3  # times the input's side; more would cost more to send than to resize here


class View(NamedTuple):
    photo: int
    lap: int | None = None  # None: the evaluation view
    number: int = 0  # among a method's views of one photo
    crop_area: float | None = None


class Inputs(Protocol):
    def load(self, requests: Iterable[Sequence[View]]) -> Iterator[Tensor]:
        """One tensor on the device for each request, with a row for each view."""


class PixelInputs:
    def __init__(
        self,
        store: PhotoCache,
        paths: Sequence[str],
        preprocessing: Preprocessing,
        augmentation: Augmentation,
        seed: int,
        runtime: Runtime,
        fixed_views: int = 0,
    ) -> None:
        self.store = store
        self.fixed_views = fixed_views
        self.paths = paths
        self.preprocessing = preprocessing
        self.augmentation = augmentation
        self.seed = seed
        self.runtime = runtime

    def load(self, requests: Iterable[Sequence[View]]) -> Iterator[Tensor]:
        return self.load_exactly([self.fixed(view) for view in views] for views in requests)

    def load_exactly(self, requests: Iterable[Sequence[View]]) -> Iterator[Tensor]:
        inputs, put = self.preprocessing, self.runtime.put
        for batch in prefetch(self._prepare, requests):
            if isinstance(batch, PaddedBatch):
                batch = resized_crop(
                    PaddedBatch(*map(put, batch)), inputs.size, inputs.interpolation
                )
            yield inputs.normalise(put(batch))

    def fixed(self, view: View) -> View:
        """A photo's main view in turn from its fixed ones, whether or not those are cached."""
        if not self.fixed_views or view.lap is None or view.number:
            return view
        return View(view.photo, (view.lap + view.photo) % self.fixed_views or None)

    def _prepare(self, views: Sequence[View]) -> Tensor | PaddedBatch:
        """The host's part. Evaluation views are always Pillow's, as they are in prediction."""
        photos = [self.store.get(self.paths[view.photo]) for view in views]
        crops = [self._crop(view, photo) for view, photo in zip(views, photos, strict=True)]
        inputs, is_cuda = self.preprocessing, self.runtime.device.type == "cuda"
        on_device = (
            self.runtime.augments
            and inputs.interpolation in FILTERS
            and all(view.lap is not None for view in views)
            and max(max(photo.shape) for photo in photos) <= _LARGEST_CANVAS * inputs.size
        )
        # A new thread starts on the first GPU.
        with torch.cuda.device(self.runtime.device) if is_cuda else nullcontext():
            if on_device:
                return pad_and_collate(photos, crops, pinned=is_cuda)
            cuts = map(inputs.resized_crop, map(Image.fromarray, photos), crops)
            pixels = torch.from_numpy(np.stack(list(cuts)))
            return pixels.pin_memory() if is_cuda else pixels

    def _crop(self, view: View, photo: Pixels) -> Crop:
        height, width, _ = photo.shape
        if view.lap is None:
            return Crop(self.preprocessing.box(width, height))
        augmentation = self.augmentation
        if view.crop_area is not None:
            augmentation = replace(augmentation, crop_area=view.crop_area)
        # The 1 keeps this stream apart from the order's: trailing zeros do not change a seed.
        rng = np.random.default_rng([self.seed, view.lap, view.photo, view.number, 1])
        crop = augmentation.crop((width, height), self.preprocessing, rng)
        if self.fixed_views and not view.number:  # among so few, chance would often mirror none
            return Crop(crop.box, augmentation.flip and view.lap % 2 == 1)
        return crop


class PrefixInputs:
    """The frozen blocks' output for a few views of each photo; the first is the evaluation view."""

    def __init__(
        self, pixels: PixelInputs, prefix: nn.Module, cache: ArrayCache, weights: Hashable
    ) -> None:
        """`weights` tells this prefix from the others that may use the cache."""
        self.pixels = pixels
        self.prefix = prefix
        self.cache = cache
        self.runtime = pixels.runtime
        self._source = repr((weights, pixels.preprocessing))
        self._views = repr((pixels.augmentation, pixels.seed))

    def fill(self, description: str) -> None:
        """Encode ahead in fixed chunks: a resumed run then reads the same bits as an unbroken."""
        photos = range(len(self.pixels.paths))
        views = [
            View(photo, lap or None) for lap in range(self.pixels.fixed_views) for photo in photos
        ]
        views = [view for view in views if self._key(view) not in self.cache]
        requests = list(batched(views, inference_batch_size(self.runtime.device)))
        with progress.bar(description, len(views)) as advance:
            for request, images in zip(requests, self.pixels.load_exactly(requests), strict=True):
                rows = self._encode(images).cpu().numpy()
                if not all(map(self.cache.put, map(self._key, request), rows)):
                    logger.info("The cache is full; raise cache_mb to speed up the epochs.")
                    return
                advance(len(request))

    def load(self, requests: Iterable[Sequence[View]]) -> Iterator[Tensor]:
        for request in requests:
            views = [self.pixels.fixed(view) for view in request]
            rows = [self.cache.get(self._key(view)) for view in views]
            absent = [view for view, row in zip(views, rows, strict=True) if row is None]
            if absent:
                (images,) = self.pixels.load_exactly([absent])
                encoded = iter(self._encode(images).cpu().numpy())
                rows = [next(encoded) if row is None else row for row in rows]
            yield self.runtime.put(torch.from_numpy(np.array(rows))).float()

    def _key(self, view: View) -> Hashable:
        which = None if view.lap is None else (self._views, view.lap, view.number)
        return self._source, self.pixels.paths[view.photo], which

    @torch.no_grad()
    def _encode(self, images: Tensor) -> Tensor:
        with self.runtime.autocast():
            output = self.prefix(images).float()
        narrow = output.half()  # maps and tokens are large; pooled features are not
        return narrow if output.ndim > 2 and narrow.isfinite().all() else output
