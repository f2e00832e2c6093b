"""What the benchmarks share: fresh processes, and the files that keep their figures."""

import json
import multiprocessing
import os
import platform
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

from fieldmark.models.devices import has_bf16

FOLDER = Path(__file__).parent / "results"


@contextmanager
def empty_store() -> Iterator[None]:
    """Time work as a first command would do it: no feature is stored yet."""
    with TemporaryDirectory() as folder, patch.dict(os.environ, FIELDMARK_CACHE=folder):
        yield


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Apart from other measurements, whose allocator settings and peak memory would linger."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fieldmark.training.api"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_with_empty_store, function, *arguments).result()


def _with_empty_store(function: Callable[..., Any], *arguments: Any) -> Any:
    with empty_store():
        return function(*arguments)


def save(name: str, figures: dict[str, Any], *, quiet: bool = False) -> None:
    machine = {
        "processor": platform.machine(),
        "cores": os.cpu_count(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "native_bf16": has_bf16(torch.device("cpu")),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": torch.__version__,
    }
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
    describe = ["git", "describe", "--always"]
    commit = subprocess.run(describe, cwd=FOLDER.parent, capture_output=True, text=True).stdout
    text = json.dumps({"machine": machine, "commit": commit.strip(), **rounded}, indent=1)
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{name}.json").write_text(text + "\n")
    if not quiet:
        print(text)
