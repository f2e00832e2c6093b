"""The one loop from photos to features."""

import hashlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import timm
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from fieldmark import progress
from fieldmark.data.boxes import PhotoRef, with_box
from fieldmark.data.cache import ArrayCache, decode_cached
from fieldmark.data.digests import FileDigest
from fieldmark.data.photos import UnreadablePhoto, decode
from fieldmark.data.threads import prefetch
from fieldmark.data.views import Crop, Pixels, Preprocessing
from fieldmark.errors import FieldmarkError
from fieldmark.features.store import FeatureStore, make_key
from fieldmark.models.backbone import Backbone
from fieldmark.models.devices import inference_batch_size, split_if_out_of_memory, to_device
from fieldmark.models.net import Net, members_of
from fieldmark.models.onednn import fast_linear_layers
from fieldmark.models.precision import Precision, allow_tf32, autocast

_MAX_WAITING = 16  # batches of stored rows that may wait for a batch of new photos to fill


class AugmentedView(NamedTuple):
    """A crop of a photo file, in place of its evaluation view."""

    photo: PhotoRef
    crop: Callable[[tuple[int, int]], Crop]  # from the decoded photo's width and height
    key: str  # all that decides the crop


# An error among the sources is passed through, so that it keeps its place in the order.
Source = Path | PhotoRef | AugmentedView | bytes | Image.Image | NDArray[Any] | FieldmarkError


@dataclass
class _Row:
    """One source on its way through the loop."""

    photo: PhotoRef | None
    content: tuple[str, str] | None = None  # its digest and view, if it may be stored
    pixels: Pixels | None = None  # if it has to be computed
    result: Tensor | FieldmarkError | None = None


@dataclass(eq=False)
class Encoder:
    """Runs a module over photos without gradient, and computes only what is not stored yet.

    An entry's key holds the photo's content and box, the view, the module's weights, the
    preprocessing and the precision. Images and arrays in memory are never stored.
    """

    module: nn.Module  # in eval mode
    preprocessing: Preprocessing
    device: torch.device
    key: object  # what else decides the output, such as the layer
    precision: Precision = "fp32"
    stores: bool = True  # False: always compute
    width: int | None = None  # return only this many leading features
    decoded: ArrayCache | None = None  # for photos that are encoded in several views
    # The frozen blocks' encoder and the blocks above them, if their output is to be stored too.
    prefix_and_top: "tuple[Encoder, nn.Module] | None" = None

    def __post_init__(self) -> None:
        to_device(self.module, self.device)
        self._weights: tuple[object, str] = (None, "")

    @classmethod
    def for_net(cls, net: Net, preprocessing: Preprocessing, device: torch.device) -> Self:
        """The input of a trained net's head, in fp32. Another head reuses the same entries."""
        members = [(member.backbone.spec, member.scale) for member in members_of(net)]
        key = (net.backbone.spec, net.neck and net.neck.config, members)
        return cls(_WithoutHead(net), preprocessing, device, key)

    @classmethod
    def for_backbone(
        cls, backbone: Backbone, preprocessing: Preprocessing, device: torch.device, **more: Any
    ) -> Self:
        """A frozen backbone's features.

        A ViT's mean patch is computed and stored with them, so that one entry serves every head.
        """
        wide = backbone.with_patches() or backbone
        return cls(wide, preprocessing, device, wide.spec, width=backbone.dim, **more)

    def encode(self, sources: Sequence[Source], description: str = "Encoding photos") -> Tensor:
        """Return a float32 row on the CPU for each of one or more sources, in order.

        Raises:
            FieldmarkError: If a photo cannot be decoded.
        """
        rows = []
        with progress.bar(description, len(sources)) as advance:
            for _, result in self.stream(sources):
                if isinstance(result, FieldmarkError):
                    raise result
                rows.append(result)
                advance(1)
        return torch.stack(rows).float()

    def stream(
        self, sources: Iterable[Source]
    ) -> Generator[tuple[PhotoRef | None, Tensor | FieldmarkError], None, None]:
        """Yield each source's `PhotoRef`, if it is a file, with its row or its error.

        The order is kept, and the memory is constant.
        """
        size, waiting, new = inference_batch_size(self.device), [], 0
        fingerprints = [self.prefix_and_top[0].fingerprint()] if self.prefix_and_top else []
        fingerprints.append(self.fingerprint())
        with closing(FeatureStore()) as store:
            read = partial(self._read, store, fingerprints[-1])
            with closing(prefetch(read, sources, depth=size)) as rows:
                for row in rows:
                    waiting.append(row)
                    new += row.pixels is not None
                    if new == size or len(waiting) == _MAX_WAITING * size:
                        yield from self._complete(store, fingerprints, waiting)
                        waiting, new = [], 0
            yield from self._complete(store, fingerprints, waiting)

    def missing(self, digests: Iterable[str], view: str = "") -> list[int]:
        """The indices of the photos, given by digest `with_box`, whose view is not stored."""
        fingerprint = self.fingerprint()
        with closing(FeatureStore()) as store:
            keys = (make_key(fingerprint, digest, view) for digest in digests)
            return [index for index, key in enumerate(keys) if key not in store]

    def stored(self, digests: Iterable[str]) -> list[Tensor | None]:
        """The row of each photo, given by digest `with_box`, if it is stored. Reads no photo."""
        fingerprint = self.fingerprint()
        keys = [make_key(fingerprint, digest, "") for digest in digests]
        with closing(FeatureStore()) as store:
            rows = map(store.get_many(keys).get, keys)
        return [None if row is None else torch.from_numpy(row[: self.width]) for row in rows]

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        """The module's output for normalised images (B, 3, H, W), as the store would hold it."""
        return _compact(self._run(self.module, images))[:, : self.width]

    def fingerprint(self) -> bytes:
        """A digest of all that decides a row, apart from the photo."""
        tensors = self.module.state_dict()
        # Hashing takes as long as a few photos, so it is repeated only after a change in place.
        versions = [(t.data_ptr(), t.is_inference() or t._version) for t in tensors.values()]
        if versions != self._weights[0]:
            digest = hashlib.sha256(repr(self.module).encode())
            for tensor in tensors.values():
                digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
            self._weights = versions, digest.hexdigest()
        precision = (self.device.type, self.precision)
        libraries = (torch.__version__, timm.__version__)
        return make_key(self.key, self._weights[1], self.preprocessing, precision, libraries)

    def _read(self, store: FeatureStore, fingerprint: bytes, source: Source) -> _Row:
        """Runs in a thread: find the source in the store, or else decode it."""
        if isinstance(source, FieldmarkError):
            return _Row(None, result=source)
        view = source if isinstance(source, AugmentedView) else None
        photo: Any = view.photo if view else source
        photo = PhotoRef(photo) if isinstance(photo, Path) else photo
        row, file = _Row(photo if isinstance(photo, PhotoRef) else None), None
        if row.photo:
            if row.photo.error:
                return _Row(row.photo, result=FieldmarkError(row.photo.error))
            file = FileDigest(row.photo.path)
        if file and self.stores:
            row.content = with_box(file.hex, photo.box), view.key if view else ""
            if (stored := store.get(make_key(fingerprint, *row.content))) is not None:
                return _Row(row.photo, result=torch.from_numpy(stored))
        try:
            image = self._decode(photo, file)
        except UnreadablePhoto as error:
            return _Row(row.photo, result=error)
        crop = view.crop(image.size) if view else Crop(self.preprocessing.box(*image.size))
        row.pixels = self.preprocessing.resized_crop(image, crop)
        return row if file and file.is_current() else replace(row, content=None)

    def _decode(self, photo: Any, file: FileDigest | None) -> Image.Image:
        side, margin = self.preprocessing.decode_side, self.preprocessing.box_margin
        if file is None or self.decoded is None:
            return decode(photo, side, margin)
        digest = with_box(file.hex, photo.box)
        return Image.fromarray(decode_cached(self.decoded, photo, digest, side, margin))

    def _complete(
        self, store: FeatureStore, fingerprints: list[bytes], rows: list[_Row]
    ) -> Iterator[tuple[PhotoRef | None, Tensor | FieldmarkError]]:
        """Compute and store the rows that have pixels, in one batch; then yield them all."""
        entries = {}
        if new := [row for row in rows if row.pixels is not None]:
            layers = self._compute([row.pixels for row in new])
            for fingerprint, outputs in zip(fingerprints, layers, strict=True):
                for row, output in zip(new, outputs, strict=True):
                    row.result = output  # the module's own comes last
                    if row.content:
                        entries[make_key(fingerprint, *row.content)] = output.numpy()
        store.update(entries)
        for row in rows:
            assert row.result is not None
            yield (
                row.photo,
                row.result[: self.width] if isinstance(row.result, Tensor) else row.result,
            )

    @torch.no_grad()
    def _compute(self, views: list[Any]) -> list[Tensor]:
        """The output of the frozen blocks, if it is asked for, and then the module's."""
        is_cuda = self.device.type == "cuda"
        # Otherwise pinning would start up the first GPU, whichever is this encoder's.
        with torch.cuda.device(self.device) if is_cuda else nullcontext():
            pixels = torch.empty(len(views), *views[0].shape, dtype=torch.uint8, pin_memory=is_cuda)
        np.stack(views, out=pixels.numpy())
        images = self.preprocessing.normalise(pixels.to(self.device, non_blocking=is_cuda))
        if self.prefix_and_top is None:
            outputs = [self._run(self.module, images)]
        else:
            lower, top = self.prefix_and_top
            activations = self._run(lower.module, images)
            outputs = [activations, self._run(top, activations)]
        # Copies, since a view of the class token would keep all the tokens alive.
        return [_compact(output).to("cpu", copy=True) for output in outputs]

    def _run(self, module: nn.Module, inputs: Tensor) -> Tensor:
        products = fast_linear_layers(self.device) if self.precision == "fp32" else nullcontext()
        with allow_tf32(self.precision == "tf32"), products:
            with autocast(self.device, self.precision):
                output = split_if_out_of_memory(module, inputs)
            if self.precision == "fp16" and not output.isfinite().all():  # it ends at 65,504
                output = split_if_out_of_memory(module, inputs.float())
        return output


class _WithoutHead(nn.Module):
    """A net up to its head's input."""

    def __init__(self, net: Net) -> None:
        super().__init__()
        self.layers = nn.ModuleList(filter(None, (net.backbone, net.neck, *net.members)))
        self.features = net.features

    def forward(self, images: Tensor) -> Tensor:
        return self.features(images)


def _compact(output: Tensor) -> Tensor:
    """Pooled features in 32 bits. Maps and tokens are large, so in 16 if they fit."""
    half = output.half()
    return half if output.ndim > 2 and half.isfinite().all() else output.float()
