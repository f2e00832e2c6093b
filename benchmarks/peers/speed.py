"""Photos a second, beside timm's scripts, with one model, size, batch and precision.

`timm_launcher` gives the scripts our allocator and, in training, our decoded photos.
"""

import json
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image

from benchmarks.peers.scratch import Scratch
from benchmarks.results import empty_store, in_fresh_process
from fieldmark.data.layouts import read_dataset
from fieldmark.models.devices import keep_freed_memory, to_device

MODEL, SIZE = "resnet50.a1_in1k", 224
BATCH = {"cpu": 16, "cuda": 256}
STEPS = {"cpu": 4, "cuda": 40}  # an epoch
EPOCHS = 3  # the last is timed, since timm has one slow step after its first validation
LARGE_PHOTOS = {"cpu": 512, "cuda": 4096}  # a whole default batch for each of timm's workers
DISTINCT = 8  # large photos; the rest are copies of these


def training(scratch: Scratch, data: Path, rounds: int) -> dict[str, Any]:
    device = scratch.device
    batch, count = BATCH[device], BATCH[device] * STEPS[device]
    folder = _photos(scratch, data, count, None)
    on_gpu = device == "cuda"

    def ours() -> float:
        given = {"epochs": EPOCHS, "batch_size": batch, "val_fraction": 0, "optimizer": "sgd"}
        given |= {"precision": "bf16" if on_gpu else "fp32", "crop_area": 0.08, "report": "false"}
        flags = [f"--set={key}={value}" for key, value in given.items()]
        with tempfile.TemporaryDirectory() as out:
            model = ("--method", "ce", "--backbone", MODEL, "--size", SIZE)
            scratch.fieldmark("train", folder / "train", "--out", out, *model, *flags)
            epochs = json.loads(Path(out, "history.json").read_text())["epochs"]
        return count / epochs[EPOCHS - 1]["seconds"]

    def theirs(*flags: str) -> float:
        with tempfile.TemporaryDirectory() as out:
            _, log = scratch.timm_script(
                *("train.py", "--data-dir", folder),
                *("--model", MODEL, "--pretrained", "--num-classes", 2, "--img-size", SIZE),
                *("--batch-size", batch, "--epochs", EPOCHS, "--warmup-epochs", 0),
                *("--device", device, "--output", out, "--log-interval", 1, *flags),
                *(("--amp", "--amp-dtype", "bfloat16") if on_gpu else ()),
            )
        return float(re.findall(r"Train: .*\(\S+s, +(\S+)/s\)", log)[-1])  # the epoch's mean

    best = ["--channels-last", "--color-jitter", "0", "--opt-kwargs", "fused=True", "--workers"]
    best += ["14", "--pin-mem", "--torchcompile"] if on_gpu else ["1"]
    tools = {
        "fieldmark": ours,
        "timm defaults": theirs,
        "timm best": partial(theirs, *best),
        "bare step": partial(in_fresh_process, bare_step, device),
    }
    return _in_turns(scratch, "training", tools, rounds)


def bare_step(device: str) -> float:
    """The limit: our optimiser, layout and allocator, on tensors that are already there."""
    keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    model = timm.create_model(MODEL, True, num_classes=2)
    to_device(model, torch.device(device))
    optimiser = torch.optim.SGD(model.parameters(), 1e-4, 0.9, nesterov=True, fused=True)
    images = torch.randn(BATCH[device], SIZE, SIZE, 3, device=device).permute(0, 3, 1, 2)
    labels = torch.arange(BATCH[device], device=device) % 2
    for steps in (2, STEPS[device]):
        started = time.perf_counter()
        for _ in range(steps):
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        loss.item()  # waits for the device
    return STEPS[device] * BATCH[device] / (time.perf_counter() - started)


def prediction(scratch: Scratch, data: Path, rounds: int) -> dict[str, Any]:
    """Each whole command is timed on many photos and on a few, so that start-up cancels."""
    count, run = LARGE_PHOTOS[scratch.device], scratch.folder / "model"
    many, few = (_photos(scratch, data, n, (4000, 3000)) / "train" for n in (count, 8))
    model = ("--method", "probe", "--backbone", MODEL, "--size", SIZE)
    scratch.fieldmark("train", few, "--out", run, *model)

    def ours(folder: Path) -> float:
        with empty_store():
            return scratch.fieldmark("predict", run, folder, "--json")[0]

    def theirs(*flags: object) -> Callable[[Path], float]:
        script = ("inference.py", "--model", MODEL, "--pretrained")
        given = ("--img-size", SIZE, "--device", scratch.device, "--split", "", *flags)
        given += ("--results-dir", scratch.folder)
        return lambda folder: scratch.timm_script(*script, "--data-dir", folder, *given)[0]

    def rate(seconds: Callable[[Path], float]) -> float:
        return (count - 8) / (seconds(many) - seconds(few))

    workers, batch = (2, 8) if scratch.device == "cpu" else (14, 64)
    best = theirs("--channels-last", "--workers", workers, "--batch-size", batch)
    tools = {"fieldmark": ours, "timm defaults": theirs(), "timm best": best}
    return _in_turns(scratch, "prediction", {n: partial(rate, t) for n, t in tools.items()}, rounds)


def _in_turns(
    scratch: Scratch, part: str, tools: dict[str, Callable[[], float]], rounds: int
) -> dict[str, Any]:
    speeds: dict[str, list[float]] = {name: [] for name in tools}
    for number in range(rounds):
        for name, tool in tools.items():
            speeds[name].append(scratch.once(f"{part}-{name}-{number}", tool))
    ours, *others = tools
    ratios = {n: statistics.median(speeds[ours]) / statistics.median(speeds[n]) for n in others}
    return {"photos_a_second": speeds, "fieldmark_over": ratios}


def _photos(scratch: Scratch, data: Path, count: int, size: tuple[int, int] | None) -> Path:
    """Real photos dealt into two classes: as they are, or enlarged to what a camera gives."""
    folder = scratch.folder / f"{'large' if size else 'photos'}-{count}"
    if not (folder / "validation").exists():
        dataset = read_dataset(data)
        for number in range(count):
            source = dataset.root / dataset.samples[number % len(dataset.samples)].path
            target = folder / "train" / str(number % 2) / f"{number}.jpg"
            target.parent.mkdir(parents=True, exist_ok=True)
            if size and number >= DISTINCT:
                source = target.with_stem(str(number % DISTINCT))
            elif size:  # with a sensor's grain, or the file would be too small
                grain = Image.effect_noise(size, 40).convert("RGB")
                large = Image.open(source).convert("RGB").resize(size)
                Image.blend(large, grain, 0.1).save(target, quality=92)
                source = target
            # With bytes of its own at the end, or the feature store would know a repeated one.
            target.write_bytes(source.read_bytes() + b"#%d" % number)
        (folder / "validation/0").mkdir(parents=True)  # timm's script insists on one
        shutil.copy(folder / "train/0/0.jpg", folder / "validation/0")
    return folder
