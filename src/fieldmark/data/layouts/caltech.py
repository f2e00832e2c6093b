"""Caltech101 in its official layout (Fei-Fei, Fergus and Perona, 2004)."""

from hashlib import sha256
from pathlib import Path

from fieldmark.data.dataset import Dataset, Sample, Split
from fieldmark.data.files import listing, walk
from fieldmark.data.layouts.benchmark import Benchmark
from fieldmark.data.names import normalise_label
from fieldmark.errors import FieldmarkError

_FOLDER = "101_ObjectCategories"
_CLUTTER = "BACKGROUND_Google"


def _read(root: Path) -> Dataset:
    """Each class is spread evenly over one fixed order, which is cut at a half and a quarter."""
    folders = [name for name, is_folder in listing(root) if is_folder]
    order = []
    for folder in set(folders) - {_CLUTTER}:
        paths = sorted((f"{folder}/{name}" for name in walk(root / folder)), key=_lot)
        order += [(rank / len(paths), _lot(path), path, folder) for rank, path in enumerate(paths)]
    if not order:
        raise FieldmarkError(f"{root} holds no class folders with photos. {CALTECH.remedy}")
    half, quarter = len(order) // 2, len(order) // 4
    splits: list[Split] = ["test"] * len(order)
    splits[: half + quarter] = ["val"] * (half + quarter)
    splits[:half] = ["train"] * half
    samples = tuple(
        Sample(path, normalise_label(folder), split)
        for (_, _, path, folder), split in zip(sorted(order), splits, strict=True)
    )
    notes = ["Caltech101 has no official split: this is a fixed one of 50%, 25% and 25%."]
    if _CLUTTER in folders:
        notes.append(f"Left out {_CLUTTER}, which is clutter and not a class.")
    return Dataset(CALTECH.name, root, samples, (*CALTECH.shortfall(samples), *notes))


def _lot(path: str) -> bytes:
    return sha256(path.encode(errors="surrogatepass")).digest()


CALTECH = Benchmark(
    name="caltech101",
    title="Caltech101",
    source="data.caltech.edu/records/mzrjq-6wc02",
    classes=101,
    photos=8_677,
    homes=(_FOLDER, f"caltech-101/{_FOLDER}", f"caltech101/{_FOLDER}"),
    recognise=lambda root: root.name == _FOLDER or (root / _CLUTTER).is_dir(),
    read=_read,
)
