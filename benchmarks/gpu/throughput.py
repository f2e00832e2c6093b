"""Photos a second when `train` reads JPEGs, and for the bare step on tensors that are there."""

import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import fieldmark
from fieldmark.data.threads import prefetch
from fieldmark.engine.runtime import Runtime, RuntimeConfig, launch
from fieldmark.models.devices import to_device

EPOCHS = 3  # the first is not timed: it chooses kernels, and fills the cache


class Case(NamedTuple):
    device: str
    architecture: str
    size: int
    batch_size: int
    steps: int  # of an epoch
    photos: int


def write_inputs(case: Case, source: Path, folder: Path) -> None:
    """Random weights, which take as long as trained ones, and JPEGs of ImageNet's usual size."""
    paths = sorted(source.glob("train/*/*.jpg"))

    def write(number: int) -> None:
        shift, index = divmod(number, len(paths))
        target = folder / "photos" / paths[index].parent.name / f"{number}.jpg"
        target.parent.mkdir(parents=True, exist_ok=True)
        with Image.open(paths[index]) as photo:
            # Each copy is cut differently, since equal files would share one entry of the cache.
            box = (photo.width * (1 - 0.97**shift), 0, *photo.size)
            photo.resize((500, 375), box=box).save(target, quality=90)

    list(prefetch(write, range(case.photos)))
    save_file(timm.create_model(case.architecture).state_dict(), folder / "weights.safetensors")


def bare_step(case: Case) -> float:
    """The limit: the same model, precision, layout and optimiser, and no data to load."""

    def measure(runtime: Runtime) -> float:
        device = runtime.device
        model = timm.create_model(case.architecture, num_classes=50)
        to_device(model, device)
        optimiser = torch.optim.SGD(model.parameters(), 1e-4, 0.9, nesterov=True, fused=True)
        pixels = torch.randn(case.batch_size, case.size, case.size, 3, device=device)
        labels = torch.arange(case.batch_size, device=device) % 50
        for steps in (min(10, case.steps), case.steps):
            started = time.perf_counter()
            for _ in range(steps):
                with runtime.autocast():
                    logits = model(pixels.permute(0, 3, 1, 2))
                    loss = torch.nn.functional.cross_entropy(logits, labels)
                loss.backward()
                optimiser.step()
                optimiser.zero_grad()
            loss.item()  # waits for the device
        return case.steps * case.batch_size / (time.perf_counter() - started)

    return launch(RuntimeConfig(device=case.device), measure)


def from_jpegs(case: Case, folder: Path, cache_mb: int) -> float:
    rows = []
    with TemporaryDirectory() as out:
        fieldmark.train(
            folder / "photos",
            out,
            method="ce",
            backbone=folder / "weights.safetensors",
            architecture=case.architecture,
            size=case.size,
            batch_size=case.batch_size,
            epochs=EPOCHS,
            steps_per_epoch=case.steps,
            optimizer="sgd",
            lr=1e-4,
            head_lr=1e-4,
            crop_area=0.08,
            val_fraction=0,
            cache_mb=cache_mb,
            device=case.device,
            report=False,
            on_epoch=rows.append,
        )
    return case.steps * case.batch_size / statistics.mean(row["seconds"] for row in rows[1:])
