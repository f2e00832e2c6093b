"""fieldmark's speed beside timm's scripts, taking turns. Run it on an idle machine; it resumes.

    python -m benchmarks.peers --timm CHECKOUT --scratch FOLDER DATA [--device cuda]

What timm's scripts need is installed into FOLDER, on this environment's own torch. --parts chooses
between training and prediction; both run on photos of DATA.
"""

import argparse
from pathlib import Path

from benchmarks.peers import speed
from benchmarks.peers.scratch import Scratch
from benchmarks.results import save

PARTS = {"training": speed.training, "prediction": speed.prediction}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--timm", type=Path, required=True, help="a checkout of timm")
    parser.add_argument("--scratch", type=Path, required=True)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not (arguments.timm / "train.py").exists():
        parser.error(f"{arguments.timm} holds no train.py")
    scratch = Scratch(arguments.scratch.resolve(), arguments.timm.resolve(), arguments.device)
    scratch.install()
    for name in arguments.parts:
        figures = PARTS[name](scratch, arguments.data, arguments.rounds)
        save(f"peers-{name}-{arguments.device}", figures)


if __name__ == "__main__":
    main()
