"""What the benchmarks share: fresh processes, and the files that keep their figures."""

import json
import multiprocessing
import os
import platform
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from fieldmark.models.devices import has_bf16

FOLDER = Path(__file__).parent / "results"


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Apart from other measurements, whose allocator settings and peak memory would linger."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fieldmark.training.api"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def save(name: str, figures: dict[str, Any]) -> None:
    machine = {
        "processor": platform.machine(),
        "cores": os.cpu_count(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "native_bf16": has_bf16(torch.device("cpu")),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": torch.__version__,
    }
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
    text = json.dumps({"machine": machine, **rounded}, indent=1)
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{name}.json").write_text(text + "\n")
    print(text)
