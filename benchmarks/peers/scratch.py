"""The peers' environment, and the measurements made in it so far."""

import json
import os
import subprocess
import sys
import sysconfig
import time
import venv
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Scratch:
    folder: Path
    timm: Path
    device: str

    @property
    def python(self) -> Path:
        return self.folder / "env/bin/python"

    def install(self) -> None:
        env = self.folder / "env"
        if (env / "installed").exists():
            return
        venv.create(env)
        packages = Path(sysconfig.get_path("purelib", vars={"base": env}))
        ours = sysconfig.get_path("purelib")  # one torch for all
        (packages / "ours.pth").write_text(f"import site; site.addsitedir({ours!r})")
        self.run(self.python, "-m", "pip", "install", "--quiet", "pandas", "pyyaml")
        (env / "installed").touch()

    def run(self, *command: object, **variables: str) -> tuple[float, str]:
        """Wall seconds, and all that it printed."""
        started = time.perf_counter()
        done = subprocess.run(
            [str(word) for word in command],
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if done.returncode:
            sys.exit(f"{command} failed:\n{done.stdout[-3000:]}")
        return time.perf_counter() - started, done.stdout

    def timm_script(self, name: str, *arguments: object) -> tuple[float, str]:
        launcher = Path(__file__).with_name("timm_launcher.py")
        return self.run(self.python, launcher, self.timm / name, *arguments)

    def fieldmark(self, *arguments: object) -> tuple[float, str]:
        return self.run(sys.executable, "-m", "fieldmark", *arguments, "--device", self.device)

    def once(self, name: str, measure: Callable[[], Any]) -> Any:
        path = self.folder / f"{name}-{self.device}.json"
        if not path.exists():
            path.write_text(json.dumps(measure()))
            print(name, path.read_text(), flush=True)
        return json.loads(path.read_text())
