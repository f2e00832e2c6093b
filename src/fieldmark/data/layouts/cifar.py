"""CIFAR-10 and CIFAR-100 in their official Python batches (Krizhevsky, 2009).

The pictures are written once to the user's cache, so that everything else sees ordinary files.
"""

import hashlib
import os
import pickle
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fieldmark import progress
from fieldmark.data.dataset import Dataset, Sample, Split
from fieldmark.data.files import cache_folder
from fieldmark.data.layouts.benchmark import Benchmark
from fieldmark.data.names import normalise_label, pluralise
from fieldmark.errors import FieldmarkError

_ARRAY_PARTS = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "_reconstruct"),
}


class _ArrayStub:
    """Replaces a NumPy object while unpickling, and only stores its pickled state."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    """Runs no code from the file: the only callable that a pickle can get is `_ArrayStub`."""

    def find_class(self, module: str, name: str) -> type:
        if (module, name) not in _ARRAY_PARTS:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which was not run")
        return _ArrayStub


def read(benchmark: Benchmark, root: Path) -> Dataset:
    if benchmark.name == "cifar10":
        training = [f"data_batch_{number}" for number in range(1, 6)]
        test, meta, level = "test_batch", "batches.meta", b""
    else:  # CIFAR-100 has coarse labels, too
        training, test, meta, level = ["train"], "test", "meta", b"fine_"
    batches: dict[str, Split] = {**dict.fromkeys(training, "train"), test: "test"}
    benchmark.require_files(root, *batches, meta)
    with benchmark.parsing(root / meta):
        encoded = _unpickle(root / meta)[level + b"label_names"]
        names = {number: normalise_label(name.decode()) for number, name in enumerate(encoded)}
    samples: list[Sample] = []
    pictures: dict[str, NDArray[np.uint8]] = {}
    digest = hashlib.sha256()
    for batch, split in batches.items():
        with benchmark.parsing(root / batch):
            content = _unpickle(root / batch)
            labels = [names[number] for number in content[level + b"labels"]]
            _, shape, _, is_fortran, raw = content[b"data"].state
            rows = np.frombuffer(raw, np.uint8).reshape(shape, order="F" if is_fortran else "C")
            pictures[batch] = rows.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1)
        digest.update(ascii((shape, is_fortran)).encode() + raw)
        samples += (Sample(f"{batch}/{_name(i)}", label, split) for i, label in enumerate(labels))

    cache = cache_folder() / f"{benchmark.name}-v1-{digest.hexdigest()[:16]}"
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
    partial = benchmark.partial_note(samples)
    notes = (*partial, f"The pictures are unpacked in {cache}.")
    return Dataset(benchmark.name, cache, tuple(samples), notes, partial=partial)


def _unpickle(file: Path) -> Any:
    with file.open("rb") as stream:
        return _RestrictedUnpickler(stream, encoding="bytes").load()


def _unpack(pixels: NDArray[np.uint8], folder: Path) -> None:
    """Write the absent pictures, each atomically, so a kill or a second process does no harm."""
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
