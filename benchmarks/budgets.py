"""`fieldmark train` with no options but its budget. Run it on an idle Linux machine; it resumes.

    python -m benchmarks.budgets RUNS DATA... [--budgets probe 2m 10m 30m] [--shots 5]

In place of a budget, `probe` runs that method on the same photos.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.results import empty_store, save


def measure(data: Path, run: Path, flags: list[str]) -> dict[str, Any]:
    if (run / "run.json").exists():
        shutil.rmtree(run)  # a resumed run would not show the whole time
    started = time.perf_counter()
    command = [sys.executable, "-m", "fieldmark", "train", data, "--out", run]
    _, status, usage = os.wait4(subprocess.Popen([*command, *flags]).pid, 0)
    if status:
        sys.exit(f"{run} failed")
    seconds = time.perf_counter() - started
    metrics = json.loads((run / "metrics.json").read_text())
    plan = json.loads((run / "plan.json").read_text()) if (run / "plan.json").exists() else {}
    return {
        **{key: metrics[key] for key in ("training_seconds", "counts", "val", "test")},
        "command_seconds": seconds,
        "peak_mb": usage.ru_maxrss / 1024,
        "steps": plan.get("steps"),
        "kept_tuning": metrics["kept_epoch"] > 0,
        "final_epochs": plan.get("final_epochs"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--budgets", nargs="+", default=["probe", "2m", "10m", "30m"])
    parser.add_argument("--shots", type=int)
    arguments = parser.parse_args()
    cases = {n: ["--method" if n == "probe" else "--budget", n] for n in arguments.budgets}
    if shots := arguments.shots:
        cases = {
            f"{shots}-shots-{n}": [*flags, "--shots", str(shots)] for n, flags in cases.items()
        }
    for name, flags in cases.items():
        for data in arguments.data:
            run = arguments.runs / f"{data.name.lower()}-{name}"
            if not (run / "measured.json").exists():
                with empty_store():
                    figures = measure(data, run, flags)
                (run / "measured.json").write_text(json.dumps(figures))
            save(f"budget-{run.name}", json.loads((run / "measured.json").read_text()))


if __name__ == "__main__":
    main()
