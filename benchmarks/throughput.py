"""Training photos a second, beside a plain PyTorch loop. Run it on an idle machine.

    python -m benchmarks.throughput CLASS_FOLDERS [--device cuda]

Both use fp32 and the same weights, size, batch, optimiser and augmentation. They take turns, each
in a fresh process, and the first epoch is not timed.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import fieldmark
from benchmarks.results import in_fresh_process, save

BATCH = 16
EPOCHS = 2


class Case(NamedTuple):
    backbone: str
    size: int
    photos: int
    short_side: int | None = None  # photos are enlarged to this, as a camera would give them


CASES = {
    "resnet50 at 224 px": Case("resnet50.a1_in1k", 224, 32),
    "resnet18 at 160 px": Case("resnet18.a1_in1k", 160, 96),
    "resnet18 at 160 px, from 3-megapixel files": Case("resnet18.a1_in1k", 160, 96, 1500),
}


def plain(case: Case, folder: Path, device: str) -> float:
    bicubic = transforms.InterpolationMode.BICUBIC
    steps = [
        transforms.RandomResizedCrop(case.size, (0.5, 1), interpolation=bicubic),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
    photos = datasets.ImageFolder(folder, transforms.Compose(steps))
    loader = DataLoader(photos, BATCH, shuffle=True, num_workers=2, persistent_workers=True)
    model = timm.create_model(case.backbone, True, num_classes=len(photos.classes)).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4)
    seconds = []
    for _ in range(EPOCHS):
        started = time.perf_counter()
        for images, labels in loader:
            optimiser.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()
            optimiser.step()
        loss.item()  # waits for the device
        seconds.append(time.perf_counter() - started)
    return len(photos) / statistics.mean(seconds[1:])


def ours(case: Case, folder: Path, device: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        run = fieldmark.train(
            folder,
            out,
            method="ce",
            backbone=case.backbone,
            size=case.size,
            epochs=EPOCHS,
            batch_size=BATCH,
            crop_shape="square",
            val_fraction=0,
            device=device,
            precision="fp32",
            quiet=True,
        )
        epochs = json.loads((run.folder / "history.json").read_text())["epochs"]
        return run.metrics["counts"]["train"] / statistics.mean(e["seconds"] for e in epochs[1:])


def copy_photos(source: Path, target: Path, count: int, short_side: int | None) -> None:
    paths = sorted(source.glob("*/*.jpg"))
    for path in paths[:: max(1, len(paths) // count)][:count]:
        photo = Image.open(path).convert("RGB")
        scale = (short_side or min(photo.size)) / min(photo.size)
        (target / path.parent.name).mkdir(exist_ok=True)
        resized = photo.resize((round(photo.width * scale), round(photo.height * scale)))
        resized.save(target / path.parent.name / path.name, quality=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--times", type=int, default=1, help="this many times the photos")
    arguments = parser.parse_args()
    figures = {}
    for name, case in CASES.items():
        speeds: dict[str, list[float]] = {"plain": [], "ours": []}
        with tempfile.TemporaryDirectory() as folder:
            copy_photos(
                arguments.data, Path(folder), case.photos * arguments.times, case.short_side
            )
            for _ in range(arguments.rounds):
                for loop in (plain, ours):
                    speed = in_fresh_process(loop, case, Path(folder), arguments.device)
                    speeds[loop.__name__].append(speed)
        ratio = statistics.median(speeds["ours"]) / statistics.median(speeds["plain"])
        figures[name] = {"photos_a_second": speeds, "ratio": ratio}
        print(name, figures[name], flush=True)
    save(f"throughput-{arguments.device}", figures)


if __name__ == "__main__":
    main()
