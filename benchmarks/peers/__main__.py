"""fieldmark beside fastai and timm, taking turns. Run it on an idle machine; it resumes.

    python -m benchmarks.peers --timm CHECKOUT --scratch FOLDER DATA... [--device cuda]

The peers are installed into FOLDER, on this environment's own torch. --parts chooses among
accuracy (fastai, on each DATA), training and prediction (timm, on photos of the first DATA).
"""

import argparse
from pathlib import Path

from benchmarks.peers import accuracy, speed
from benchmarks.peers.scratch import Scratch
from benchmarks.results import save

PARTS = ("training", "prediction", "accuracy")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--timm", type=Path, required=True, help="a checkout of timm")
    parser.add_argument("--scratch", type=Path, required=True)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--fastai", nargs="+", choices=accuracy.SETUPS, default=accuracy.SETUPS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not (arguments.timm / "train.py").exists():
        parser.error(f"{arguments.timm} holds no train.py")
    scratch = Scratch(arguments.scratch.resolve(), arguments.timm.resolve(), arguments.device)
    scratch.install()
    for part in {"training": speed.training, "prediction": speed.prediction}.items():
        name, measure = part
        if name in arguments.parts:
            figures = measure(scratch, arguments.data[0], arguments.rounds)
            save(f"peers-{name}-{arguments.device}", figures)
    for data in arguments.data if "accuracy" in arguments.parts else ():
        for setup in arguments.fastai:
            figures = accuracy.compare(scratch, data.resolve(), setup)
            save(f"peers-accuracy-{data.name.lower()}-{setup}-{arguments.device}", figures)


if __name__ == "__main__":
    main()
