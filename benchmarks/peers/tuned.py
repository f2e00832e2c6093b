"""fastai or AutoGluon on fieldmark's weights, in a time limit. Use an idle machine; it resumes.

    python -m benchmarks.peers.tuned {fastai,autogluon} WORK DATA... --python PATH
        [--backbone siglip2-base] [--seconds 600] [--shots 5 --seeds 0 1 2]

PATH is the Python of an environment that holds the peer: `pip install fastai timm`, or
`pip install autogluon.multimodal`. It needs no fieldmark. Both peers run on the CPU, on a timm
vision transformer. The limit covers loading, searching and training, but not the test photos.
`workers/` says how each is set up.
"""

import argparse
import csv
import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from timm.models import VisionTransformer

from benchmarks.peers import draws
from fieldmark.models.devices import has_bf16
from fieldmark.models.loading import load_backbone
from fieldmark.models.names import describe

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    # glibc's names for what `keep_freed_memory` sets.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
}


def write_backbone(name: str, size: int | None, path: Path) -> None:
    """Save what timm alone needs to rebuild our backbone, and an output to check that by."""
    backbone = load_backbone(name, size=size)
    if type(backbone.model) is not VisionTransformer:
        raise SystemExit(f"The peers are set up for timm's VisionTransformer; {name} is not one.")
    known, inputs = describe(backbone.spec.architecture), backbone.inputs
    image = torch.randn(1, 3, inputs.size, inputs.size, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        feature = backbone(image)
    content = {
        "architecture": known.timm_name.partition(".")[0],  # an older timm may not know the tag
        "arguments": {**known.arguments, **backbone.spec.arguments, "img_size": inputs.size},
        "inputs": vars(inputs),
        "weights": backbone.model.state_dict(),
        "example": (image, feature),
    }
    torch.save(content, path)


def write_photos(draw: draws.Draw, path: Path) -> None:
    """A table of paths, splits and class numbers. Test photos have no label in it."""
    with path.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["image", "split", "label"])
        for split, samples in draw.splits.by_name().items():
            for photo, sample in zip(draw.paths(samples), samples, strict=True):
                label = -1 if split == "test" else draw.splits.classes.index(sample.label)
                table.writerow([photo, split, label])


def run(draw: draws.Draw, arguments: argparse.Namespace) -> None:
    arguments.work.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=arguments.work.resolve()) as name:
        folder = Path(name)
        write_backbone(arguments.backbone, arguments.size, folder / "backbone.pt")
        write_photos(draw, folder / "photos.csv")
        peer, bf16 = arguments.peer, has_bf16(torch.device("cpu"))
        job = {"seconds": arguments.seconds, "seed": draw.seed, "bf16": bf16}
        (folder / "job.json").write_text(json.dumps(job))
        # Not `resolve`: an environment's Python is a link to one that lacks its packages.
        python, worker = arguments.python.absolute(), f"benchmarks.peers.workers.fit_{peer}"
        command = [python, "-m", worker, folder]
        if subprocess.run(command, cwd=ROOT, env=os.environ | ENVIRONMENT).returncode:
            raise SystemExit(f"{peer} failed on {draw.set}.")
        outcome = json.loads((folder / "outcome.json").read_text())
    draw.save(
        [draw.splits.classes[number] for number in outcome["predicted"]],
        backbone=arguments.backbone,
        training_seconds=outcome["training_seconds"],
        chosen={"time_limit": arguments.seconds, **outcome["chosen"]},
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["fastai", "autogluon"])
    draws.add_arguments(parser)
    parser.add_argument("--python", type=Path, required=True, help="of the peer's environment")
    parser.add_argument("--backbone", default="siglip2-base")
    parser.add_argument("--size", type=int, help="in pixels; by default, the weights' own")
    parser.add_argument("--seconds", type=float, default=600, help="the time limit of a run")
    arguments = parser.parse_args(argv)
    if not arguments.python.is_file():
        parser.error(f"there is no {arguments.python}")
    for draw in draws.pending(f"{arguments.peer}-{arguments.seconds:g}s", arguments):
        run(draw, arguments)


if __name__ == "__main__":
    main()
