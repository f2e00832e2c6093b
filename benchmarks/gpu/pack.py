"""The weights, photos and small packages that travel to a machine without a network."""

import hashlib
import io
import shutil
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from benchmarks.gpu.runner import read_json, write_json
from fieldmark import FieldmarkError
from fieldmark.data.dataset import Sample
from fieldmark.data.layouts import read_dataset
from fieldmark.data.photos import decode
from fieldmark.data.threads import prefetch
from fieldmark.models.hub import fetch

MAX_BYTES = 52 * 2**20  # the source tree must fit into 64 MiB with it
PACKAGES = ("platformdirs", "timm")  # pure Python; the machine may lack them, or have old ones
# By kind: the architecture and its repository. The papers' rates are for torchvision's weights.
BACKBONES = {
    "cnn": ("resnet18.tv_in1k", "timm/resnet18.tv_in1k"),
    "vit": ("dinov2-small", "facebook/dinov2-small"),
}
_SHORT_SIDE, _QUALITY = 256, 70
_MIN_QUANTISED = 20_000  # elements; smaller tensors save next to nothing
_SCALE = ":scale"


class Weights(NamedTuple):
    architecture: str
    file: Path


def download_weights() -> dict[str, Weights]:
    return {
        kind: Weights(name, fetch(name, repository, ["model.safetensors"]))
        for kind, (name, repository) in BACKBONES.items()
    }


def write_pack(
    folder: Path,
    sets: Sequence[Path],
    weights: Mapping[str, Weights],
    photos: int,
    classes: int | None = None,
) -> int:
    """Write the pack and return its size. One that is refused leaves `folder` as it was."""
    names = [path.resolve().name for path in sets]
    if len(set(names)) < len(names):
        raise FieldmarkError("Two of the sets have the same folder name. Rename one.")
    with TemporaryDirectory() as temporary:
        draft = Path(temporary)
        with ZipFile(draft / "photos.zip", "w") as archive:
            for name, path in zip(names, sets, strict=True):
                _add_photos(archive, name, path, photos, classes)
            checksums = [each.CRC for each in archive.infolist()]
        _write_packages(draft / "packages.zip")
        for kind, (_, file) in weights.items():
            _write_weights(file, draft / f"{kind}.npz")
        manifest = {
            "sets": names,
            "architectures": {kind: each.architecture for kind, each in weights.items()},
            "photos": len(checksums),
            "digest": hashlib.sha256(repr(checksums).encode()).hexdigest()[:16],
        }
        write_json(draft / "pack.json", manifest)
        size = sum(path.stat().st_size for path in draft.iterdir())
        if size > MAX_BYTES:
            raise FieldmarkError(
                f"The pack would take {size / 2**20:.1f} MiB, and may take {MAX_BYTES >> 20}. "
                "Lower --photos or --classes, or give fewer sets."
            )
        shutil.copytree(draft, folder, dirs_exist_ok=True)
    return size


def unpack(pack: Path, work: Path) -> None:
    """Write `work`/photos/SET/SPLIT/CLASS and an ordinary weights file for each kind."""
    shutil.unpack_archive(pack / "photos.zip", work / "photos")
    for kind in read_json(pack / "pack.json")["architectures"]:
        with np.load(pack / f"{kind}.npz") as stored:
            arrays = dict(stored)
        for key in [key for key in arrays if key.endswith(_SCALE)]:
            name = key.removesuffix(_SCALE)
            arrays[name] = arrays[name] * arrays.pop(key)
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        save_file(tensors, work / f"{kind}.safetensors")


def _add_photos(archive: ZipFile, name: str, path: Path, photos: int, classes: int | None) -> None:
    dataset = read_dataset(path)
    labels = sorted({sample.label for sample in dataset.samples})[:classes]
    chosen: dict[str, Sample] = {}
    for split in ("train", "test"):
        if not (samples := [each for each in dataset.samples if each.split == split]):
            raise FieldmarkError(f"{path} has no {split} split, which the study needs.")
        for number, label in enumerate(labels):
            own = [sample for sample in samples if sample.label == label][:photos]
            chosen |= {f"{name}/{split}/{number}/{n}.jpg": each for n, each in enumerate(own)}

    def encode(sample: Sample) -> bytes:
        file = io.BytesIO()
        photo = decode(dataset.root / sample.path, _SHORT_SIDE)
        photo.save(file, "JPEG", quality=_QUALITY, optimize=True)
        return file.getvalue()

    for member, content in zip(chosen, prefetch(encode, chosen.values()), strict=True):
        archive.writestr(member, content)


def _write_packages(path: Path) -> None:
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        for package in PACKAGES:
            for file in metadata.files(package) or ():
                if file.suffix != ".pyc" and ".." not in file.parts:
                    archive.write(file.locate(), str(file))
        # fieldmark runs from the source tree there, but looks its version up as if installed.
        own = metadata.distribution("fieldmark")
        archive.writestr(f"fieldmark-{own.version}.dist-info/METADATA", own.read_text("METADATA"))


def _write_weights(source: Path, target: Path) -> None:
    """Matrices and kernels get 8 bits and a scale for each output channel: 16 would not fit."""
    arrays = {}
    for name, tensor in load_file(source).items():
        arrays[name] = values = tensor.numpy()
        if values.ndim in (2, 4) and values.size >= _MIN_QUANTISED:
            peaks = np.abs(values).max(tuple(range(1, values.ndim)), keepdims=True)
            arrays[name + _SCALE] = scale = np.maximum(peaks / 127, np.float32(1e-30))
            arrays[name] = np.round(values / scale).astype(np.int8)
    np.savez_compressed(target, **arrays)
