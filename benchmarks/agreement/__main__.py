"""Our methods beside their authors' code: each loss term, its gradient, and the steps they make.

    python -m benchmarks.agreement [--SOURCE CHECKOUT]...

The sources' checkouts are of these repositories on github.com:

concept-tuning    NTU-LANTERN/Concept-wise_Fine-tuning
transfer-library  thuml/Transfer-Learning-Library
dr-tune           weeknan/DR-Tune
regsl             NEU-StatsML-Research/Regularized-Self-Labeling

Their code is imported and run, so name only checkouts that you trust. The record is saved if all
are given. The exit status is 1 if a method disagrees.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.agreement import concept_tuning, dr_tune, regsl, transfer_library
from benchmarks.agreement.compare import TOLERANCE
from benchmarks.agreement.inputs import CLASSES, STEPS
from benchmarks.results import save

SOURCES = {
    "concept-tuning": concept_tuning,
    "transfer-library": transfer_library,
    "dr-tune": dr_tune,
    "regsl": regsl,
}


def measure(checkouts: dict[str, Path]) -> dict[str, Any]:
    figures: dict[str, Any] = {"commits": {}, "methods": {}, "differences": {}}
    for name, checkout in checkouts.items():
        source = SOURCES[name]
        source.load(checkout)
        head = ["git", "rev-parse", "--short", "HEAD"]
        done = subprocess.run(head, cwd=checkout, capture_output=True, text=True)
        figures["commits"][name] = done.stdout.strip()
        for kind, cases in (("methods", source.METHODS), ("differences", source.DIFFERENCES)):
            for case, run in cases.items():
                figures[kind][case] = errors = run()
                print(f"{case}: {errors['largest']:.1e}", file=sys.stderr)
        if source is concept_tuning:
            figures["solvers"] = concept_tuning.solvers()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in SOURCES:
        parser.add_argument(f"--{name}", type=Path, dest=name, metavar="CHECKOUT")
    checkouts = {name: path for name, path in vars(parser.parse_args()).items() if path}
    if not checkouts:
        parser.error("Name at least one checkout.")
    for name, checkout in checkouts.items():
        if not (checkout / SOURCES[name].MARKER).is_file():
            parser.error(
                f"{checkout} is no checkout for --{name}: it lacks {SOURCES[name].MARKER}."
            )

    # In float32, rounding alone can flip a ReLU, move a patch or reorder a transport plan.
    torch.set_default_dtype(torch.float64)
    sys.dont_write_bytecode = True  # leaves the checkouts as they are
    # Their code assumes a GPU, and both sides cast to float32 in places.
    with patch.multiple(torch.Tensor, cuda=lambda tensor: tensor, float=torch.Tensor.double):
        figures = {"steps": STEPS, "classes": CLASSES, **measure(checkouts)}
    if checkouts.keys() == SOURCES.keys():
        save("agreement", figures)
    else:
        print(json.dumps(figures, indent=1))
    if apart := [name for name, e in figures["methods"].items() if not e["largest"] <= TOLERANCE]:
        raise SystemExit(f"Further apart than {TOLERANCE:g}: {', '.join(apart)}.")


if __name__ == "__main__":
    main()
