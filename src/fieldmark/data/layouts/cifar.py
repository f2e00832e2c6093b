"""CIFAR-10 and CIFAR-100 in their official Python batches (Krizhevsky, 2009).

The pictures are written once to the user's cache, so that everything else sees ordinary files.
"""

import hashlib
import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fieldmark import progress
from fieldmark.data.dataset import Dataset, Sample, Split
from fieldmark.data.layouts.benchmark import Benchmark
from fieldmark.data.names import normalise_label, pluralise
from fieldmark.errors import FieldmarkError

_SOURCE = "cs.toronto.edu/~kriz/cifar.html"
_ARRAY_PARTS = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "_reconstruct"),
}


class _Inert:
    """Stands in for a NumPy object, and only keeps what the pickle says about it."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


class _DataOnly(pickle.Unpickler):
    """A pickle can call only what `find_class` hands it."""

    def find_class(self, module: str, name: str) -> type:
        if (module, name) not in _ARRAY_PARTS:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which was not run")
        return _Inert


def _read_10(root: Path) -> Dataset:
    batches: dict[str, Split] = {f"data_batch_{number}": "train" for number in range(1, 6)}
    batches["test_batch"] = "test"
    return _read(CIFAR10, root, batches, "batches.meta", b"")


def _read_100(root: Path) -> Dataset:
    return _read(CIFAR100, root, {"train": "train", "test": "test"}, "meta", b"fine_")


def _read(
    benchmark: Benchmark, root: Path, batches: Mapping[str, Split], meta: str, level: bytes
) -> Dataset:
    benchmark.need(root, *batches, meta)
    with _opened(benchmark, root / meta) as content:
        names = dict(
            enumerate(normalise_label(name.decode()) for name in content[level + b"label_names"])
        )
    samples: list[Sample] = []
    pictures: dict[str, NDArray[np.uint8]] = {}
    digest = hashlib.sha256()
    for batch, split in batches.items():
        with _opened(benchmark, root / batch) as content:
            labels = [names[number] for number in content[level + b"labels"]]
            _, shape, _, is_fortran, raw = content[b"data"].state
            rows = np.frombuffer(raw, np.uint8).reshape(shape, order="F" if is_fortran else "C")
            pictures[batch] = rows.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1)
        digest.update(ascii((shape, is_fortran)).encode() + raw)
        samples += (Sample(f"{batch}/{_name(i)}", label, split) for i, label in enumerate(labels))

    cache = _cache() / f"{benchmark.name}-v1-{digest.hexdigest()[:16]}"
    if cache.resolve().is_relative_to(root.resolve()):
        raise FieldmarkError(
            f"The cache {cache.parent} lies inside the data folder {root}, which fieldmark never "
            "writes to. Set FIELDMARK_CACHE to a folder outside it."
        )
    try:
        for batch, pixels in pictures.items():
            _unpack(pixels, cache / batch)
    except OSError as error:
        raise FieldmarkError(
            f"Cannot unpack {benchmark.title} into {cache}: {error.strerror or error}. Make room, "
            "or set FIELDMARK_CACHE to another folder."
        ) from error
    notes = (*benchmark.shortfall(samples), f"The pictures are unpacked in {cache}.")
    return Dataset(benchmark.name, cache, tuple(samples), notes)


@contextmanager
def _opened(benchmark: Benchmark, file: Path) -> Iterator[Any]:
    """A batch's content. Whatever goes wrong with it is the file's fault."""
    with file.open("rb") as stream:
        try:
            yield _DataOnly(stream, encoding="bytes").load()
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise FieldmarkError(
                f"{file} is not a batch of {benchmark.title} ({type(error).__name__}: {error}). "
                f"{benchmark.remedy}"
            ) from error


def _cache() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("FIELDMARK_CACHE") or shared / "fieldmark").expanduser().absolute()


def _unpack(pixels: NDArray[np.uint8], folder: Path) -> None:
    """Write what is absent. A file appears whole, so a kill or a second process does no harm."""
    folder.mkdir(parents=True, exist_ok=True)
    with os.scandir(folder) as entries:
        present = {e.name for e in entries if e.name.endswith(".png") and e.stat().st_size}
    absent = [number for number in range(len(pixels)) if _name(number) not in present]
    if not absent:
        return
    partial = folder / f".{uuid4().hex}.partial"
    try:
        with progress.bar(f"Unpacking {pluralise(len(absent), 'picture')}", len(absent)) as advance:
            for number in absent:
                Image.fromarray(pixels[number]).save(partial, "PNG", compress_level=1)
                partial.replace(folder / _name(number))
                advance(1)
    finally:
        partial.unlink(missing_ok=True)


def _name(number: int) -> str:
    return f"{number:05}.png"


CIFAR10 = Benchmark(
    name="cifar10",
    title="CIFAR-10",
    source=_SOURCE,
    classes=10,
    photos=60_000,
    homes=("cifar-10-batches-py",),
    recognise=lambda root: any((root / n).is_file() for n in ("batches.meta", "data_batch_1")),
    read=_read_10,
)
CIFAR100 = Benchmark(
    name="cifar100",
    title="CIFAR-100",
    source=_SOURCE,
    classes=100,
    photos=60_000,
    homes=("cifar-100-python",),
    recognise=lambda root: sum((root / n).is_file() for n in ("train", "test", "meta")) > 1,
    read=_read_100,
)
