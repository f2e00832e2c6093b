"""Runs the parts in order, each in a process that is stopped at its time limit.

It imports the standard library alone, since the packed packages are not on its own path.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
# Each part's limit in seconds. The study resumes, so it takes whatever time is left.
PARTS = {"tests": 300, "throughput": 240, "auto": 300, "study": None}
_MIN_STUDY_SECONDS = 60  # less would go to starting up
_SETUP_SECONDS = 120


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def write_json(path: Path, content: dict[str, Any]) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(content, indent=1) + "\n")
    partial.replace(path)


class Runner:
    """Keeps each part's status, time and figures in `work`/results.json."""

    def __init__(self, pack: Path, work: Path, rehearse: bool, resume: Path | None = None) -> None:
        self.pack, self.work, self.rehearse = pack, work, rehearse
        self.path = work / "results.json"
        wanted = {"rehearsal": rehearse, "pack": read_json(pack / "pack.json")}
        source = resume if resume and not self.path.exists() else self.path
        self.results = read_json(source) or {**wanted, "parts": {}}
        if any(self.results.get(key) != value for key, value in wanted.items()):
            sys.exit(f"{source} is from another pack or scale. Give another --work or --resume.")

    def run(self, names: Sequence[str], seconds: float, total_seconds: float) -> bool:
        """Run the named parts, or else those that are left. Return whether none has failed."""
        deadline, parts = time.monotonic() + seconds, self.results["parts"]
        self.work.mkdir(parents=True, exist_ok=True)
        if not (self.work / "setup.json").exists():
            shutil.unpack_archive(self.pack / "packages.zip", self.work / "packages")
            if self._start("setup", min(seconds, _SETUP_SECONDS)) != 0:
                print(f"The set-up failed, and no part was run. See {self.work / 'setup.log'}.")
                return False
        for number, name in enumerate(names or self._unfinished()):
            spent = sum(part["seconds"] for part in parts.values())
            left = deadline - time.monotonic()
            if not (names and PARTS[name]):  # a short part can be run again after a fix
                left = min(left, total_seconds - spent)
            # A call's first part always starts, or short calls would never get anywhere.
            if left <= 0 or (number and left < (PARTS[name] or _MIN_STUDY_SECONDS)):
                break
            self._run_part(name, min(left, PARTS[name] or left))
        for name, part in parts.items():
            print(f"{name}: {part['status']}, {part['seconds']:.0f} s", json.dumps(part["figures"]))
        failed = [name for name, part in parts.items() if part["status"] not in ("done", "paused")]
        if failed:
            print(f"Not passed: {', '.join(failed)}. Name a part to run it again.")
        if not (unfinished := ", ".join(self._unfinished())):
            print(f"No part is left. The results are in {self.path}.")
        elif sum(part["seconds"] for part in parts.values()) >= total_seconds:
            print(f"The time is used up. Raise --total-minutes for {unfinished}.")
        else:
            print(f"Run the same command again for {unfinished}.")
        return not failed

    def copy_to(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for path in [*self.work.glob("results.json"), *self.work.glob("*.log")]:
            if path.parent != folder.resolve():
                shutil.copy(path, folder)

    def _unfinished(self) -> list[str]:
        parts = self.results["parts"]
        return [name for name in PARTS if name not in parts or parts[name]["status"] == "paused"]

    def _run_part(self, name: str, limit: float) -> None:
        earlier, resumes = self.results["parts"].get(name, {}), PARTS[name] is None
        figures = self.work / f"{name}.json"  # the part adds to it as it goes
        if not (resumes and figures.exists()):
            write_json(figures, earlier.get("figures", {}) if resumes else {})
        started, status = time.monotonic(), "paused"
        try:
            code = self._start(name, limit)
            if code is not None:
                status = "failed" if code else "done"
            elif limit == PARTS[name]:  # more calls would not help
                status = "timed out"
        finally:
            self.results["parts"][name] = {
                "status": status,
                "seconds": earlier.get("seconds", 0) + time.monotonic() - started,
                "machine": read_json(self.work / "setup.json"),
                "figures": read_json(figures),
            }
            write_json(self.path, self.results)

    def _command(self, name: str) -> list[str]:
        scale = "rehearsal" if self.rehearse else "full"
        arguments = [name, scale, str(self.pack), str(self.work)]
        return [sys.executable, "-m", "benchmarks.gpu.parts", *arguments]

    def _start(self, name: str, limit: float) -> int | None:
        """The part's exit status, or None if it was stopped at the limit."""
        print(f"Running {name}, for at most {limit:.0f} s.", flush=True)
        paths = [ROOT / "src", ROOT, self.work / "packages"]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            "FIELDMARK_CACHE": str(self.work / "cache"),
        }
        log = self.work / f"{name}.log"
        with log.open("a") as file:
            process = subprocess.Popen(
                self._command(name),
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                process_group=0,  # so that its workers can be stopped with it
            )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(limit)
            code = process.returncode
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if code:
            print(*log.read_text(errors="replace").splitlines()[-30:], sep="\n")
        return code
