"""What the tests of release 0.1.0 share with the script that recorded it.

This folder pins the release: it uses only the public surface, allows additions, and must pass
unchanged in every later version.
"""

import inspect
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_pre_hook

import fieldmark

HERE = Path(__file__).parent

# Every setting here is part of a stored run's identity.
TINY = {
    "architecture": "test_vit",
    "size": 32,
    "batch_size": 8,
    "device": "cpu",
    "precision": "fp32",
    "report": False,
}
TUNING = "protoreg-lp blocks=1 cached_views=2 epochs=3 select=last"
BLIND_PROBE = "probe blocks=0 eval_crop=0.1"  # sees only the photos' grey centres, so it loses
BLIND_TUNING = "protoreg-lp blocks=1 cached_views=1 epochs=2 eval_crop=0.1"
RUNS = {
    "single": {"method": "protoreg", "blocks": 1, "epochs": 3, "aggr_weight": 3, "seed": 1},
    "single-stopped": {"method": "protoreg-lp", "blocks": 1, "epochs": 3, "select": "last"},
    "own-stopped": {"method": "own_method.py:Everything", "blocks": 1, "epochs": 3, "weight": 2},
    "auto-kept": {"steps": [BLIND_PROBE, TUNING]},
    "auto-dropped": {"steps": ["probe blocks=1 cached_views=1", BLIND_TUNING]},
    "auto-stopped": {"steps": [BLIND_PROBE, TUNING], "use_validation": False},
    "auto-by-clock-stopped": {"budget": "1h", "blocks": 1, "cached_views": 2, "epochs": 2},
}
STUDY = {"blocks": 1, "cached_views": 1, "epochs": 2, "quiet": True}


def unpack(name, folder):
    shutil.unpack_archive(HERE / f"{name}.zip", folder)
    return folder


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def tiny(inputs):
    return TINY | {"backbone": str(inputs / "tiny-vit.safetensors")}


def train(name, inputs, out, **more):
    settings = tiny(inputs) | RUNS[name] | more
    if ".py:" in settings.get("method", ""):
        settings["method"] = str(inputs / settings["method"])
    return fieldmark.train(inputs / "photos", out, quiet=True, **settings)


def compare(inputs, out, **more):
    methods = {
        "auto": {"steps": ["probe blocks=1 cached_views=1"]},
        "own": {"method": f"{inputs / 'own_method.py'}:Plain"},
        "ce": {},
        "protoreg": {"sep_weight": 0},
    }
    settings = {"seeds": 2, "trials": 2, "shots": [8], "tests": [inputs / "other"]}
    settings |= tiny(inputs) | STUDY | more
    return fieldmark.compare(inputs / "photos", out, methods=methods, **settings)


def tune(inputs, out, **more):
    settings = {"method": "protoreg", "trials": 3} | tiny(inputs) | STUDY | more
    return fieldmark.tune(inputs / "photos", out, **settings)


def predictions(model, photos):
    """Each photo's fields, with `top` as a mapping, since rounding can reorder near ties."""
    return [
        {
            "top": {guess["label"]: guess["confidence"] for guess in each.top},
            "unknown": each.unknown,
            "candidates": sorted(each.candidates),
        }
        for each in fieldmark.load(model, device="cpu").predict(photos)
    ]


@contextmanager
def optimiser_steps(stop_at=None):
    """List the steps of every PyTorch optimiser; stop as by Ctrl-C before step `stop_at`."""
    steps = []

    def count(optimiser, *_):
        if len(steps) == stop_at:
            raise KeyboardInterrupt
        if type(optimiser).__name__ != "LBFGS":  # which solves heads, and is not training
            steps.append(type(optimiser).__name__)

    with register_optimizer_step_pre_hook(count):
        yield steps


def parameters(function):
    """[name, kind, the default's repr or None] for each parameter."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def key_paths(content, path=""):
    """Every key's path in a JSON value, and the type of each leaf that is not null."""
    found = {path} if path else set()
    if isinstance(content, dict):
        return found.union(*(key_paths(value, f"{path}.{key}") for key, value in content.items()))
    if isinstance(content, list):
        return found.union(*(key_paths(item, f"{path}[]") for item in content))
    kinds = {bool: "boolean", int: "number", float: "number", str: "string"}
    return found if content is None else found | {f"{path}: {kinds[type(content)]}"}


def run_python(*arguments, cwd):
    """Run Python on the fieldmark that this process imported."""
    paths = [str(Path(fieldmark.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment = {"FIELDMARK_CACHE": str(cwd / "cache"), **os.environ}
    environment |= {"OMP_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900
    )


def use_commands(folder):
    """What use_commands.py saw, in a process of its own."""
    done = run_python(HERE / "use_commands.py", cwd=unpack("inputs", folder))
    assert done.returncode == 0, done.stderr
    return read_json(folder / "seen.json")
