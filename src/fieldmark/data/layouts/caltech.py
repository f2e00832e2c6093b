"""Caltech101 in its official layout (Fei-Fei, Fergus and Perona, 2004)."""

from bisect import bisect
from hashlib import sha256
from pathlib import Path

from fieldmark.data.dataset import Dataset, Sample, Split
from fieldmark.data.files import subfolders, walk
from fieldmark.data.layouts.benchmark import Benchmark
from fieldmark.data.names import normalise_label

_FOLDER = "101_ObjectCategories"
_CLUTTER = "BACKGROUND_Google"


def _read(root: Path) -> Dataset:
    """Split 50/25/25, stratified: photos are ordered by their relative rank within their class."""
    folders = subfolders(root)
    order = []
    for folder in set(folders) - {_CLUTTER}:
        paths = sorted((f"{folder}/{name}" for name in walk(root / folder)), key=_hash)
        order += [(i / len(paths), _hash(path), path, folder) for i, path in enumerate(paths)]
    if not order:
        raise CALTECH.error(f"{root} holds no class folders with photos")
    half, quarter = len(order) // 2, len(order) // 4
    splits: tuple[Split, ...] = ("train", "val", "test")
    samples = tuple(
        Sample(path, normalise_label(folder), splits[bisect([half, half + quarter], i)])
        for i, (_, _, path, folder) in enumerate(sorted(order))
    )
    notes = ["Caltech101 has no official split: this is a fixed one of 50%, 25% and 25%."]
    if _CLUTTER in folders:
        notes.append(f"Left out {_CLUTTER}, which is clutter and not a class.")
    return Dataset(CALTECH.name, root, samples, (*CALTECH.partial_note(samples), *notes))


def _hash(path: str) -> bytes:
    return sha256(path.encode(errors="surrogatepass")).digest()


CALTECH = Benchmark(
    name="caltech101",
    title="Caltech101",
    source="data.caltech.edu/records/mzrjq-6wc02",
    classes=101,
    photos=8_677,
    roots=(_FOLDER, f"caltech-101/{_FOLDER}", f"caltech101/{_FOLDER}"),
    recognise=lambda root: root.name == _FOLDER or (root / _CLUTTER).is_dir(),
    read=_read,
)
