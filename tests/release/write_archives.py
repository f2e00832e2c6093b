"""How this folder's archives and surface.json were made.

Run it against a release's checkout only, never against later code: the files are evidence of what
that release wrote. They are never rewritten, and the script leaves alone any that exists.

    PYTHONPATH=RELEASE/src python -m tests.release.write_archives
"""

import dataclasses
import inspect
import json
import shutil
import tomllib
import zipfile
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
import typer
from PIL import Image
from safetensors.torch import save_file

import fieldmark
from fieldmark import analysis
from tests.release import common
from tests.release.common import HERE

# The row of the history after which each stopped run was stopped.
STOPS = {
    "single-stopped": ("tuning", 1),
    "own-stopped": ("tuning", 1),
    "auto-stopped": ("step-2", 1),
    "auto-by-clock-stopped": ("step-2", 1),
}
NOT_SETTINGS = ("format", "options", "data", "backbone")  # the last two are temporary paths


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def draw(path, colour, rng):
    """A noisy colour round a grey centre."""
    pixels = rng.normal(colour, 6, (24, 24, 3)).round(-1)
    pixels[7:17, 7:17] = rng.integers(100, 140)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)


def write_inputs(folder):
    rng = np.random.default_rng(0)
    sets = {"photos/train": 10, "photos/test": 6, "other": 2, "flawed": 5}
    for number, name in enumerate("abc"):
        for place, count in sets.items():
            for photo in range(count):
                colour = rng.normal(100 + 70 * np.eye(3)[number], 20)
                if place == "photos/train" and (name, photo) == ("a", 0):
                    colour = (100, 170, 100)  # a wrong label, or auto would stop at its probe
                draw(folder / place / name / f"{photo}.png", colour, rng)
    for photo in range(4):
        draw(folder / "new" / "d" / f"{photo}.png", rng.normal((220, 220, 40), 15), rng)
    (folder / "flawed" / "a" / "damaged.png").write_bytes(b"no photo")

    cub = shutil.copytree(folder / "photos" / "train", folder / "sets/CUB_200_2011/images").parent
    paths = sorted(cub.glob("images/*/*"))
    lists = {
        "classes": list("abc"),
        "images": [f"{path.parent.name}/{path.name}" for path in paths],
        "image_class_labels": ["abc".index(path.parent.name) + 1 for path in paths],
        "train_test_split": [int(path.stem < "8") for path in paths],
    }
    for name, values in lists.items():
        lines = (f"{number} {value}\n" for number, value in enumerate(values, 1))
        (cub / f"{name}.txt").write_text("".join(lines))

    torch.manual_seed(0)
    weights = timm.create_model("test_vit", num_classes=10, img_size=32).state_dict()
    coarse = {name: (each * 32).round() / 32 + 0.0 for name, each in weights.items()}  # zips small
    save_file(coarse, folder / "tiny-vit.safetensors")
    shutil.copy(HERE / "own_method.py", folder)


def write_run(name, inputs, folder):
    rows, is_stopped = [], name in STOPS
    run = common.train(name, inputs, folder / "run", on_epoch=rows.append)
    expected = {
        "metrics": run.metrics,
        "predictions": common.predictions(run, inputs / "photos" / "test"),
        "epochs": rows,
    }
    if is_stopped:
        shutil.rmtree(run.folder)
        before = []

        def stop(row):
            before.append(row)
            if (row["stage"], row["epoch"]) == STOPS[name]:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            common.train(name, inputs, run.folder, on_epoch=stop)
        assert not (run.folder / "metrics.json").exists()
        expected["epochs_before_stop"] = len(before)
    elif name.startswith("auto"):
        assert bool(run.metrics["kept_epoch"]) == (name == "auto-kept")
    write_json(folder / "expected.json", expected)


def write_study(name, inputs, folder):
    run = common.tune if name == "tune" else common.compare
    with common.optimiser_steps() as steps:
        expected = {"results": run(inputs, folder / "study")}
    if name == "compare-stopped":
        shutil.rmtree(folder / "study")
        # A cell takes six steps, so this stops in the second epoch of the last cell but one.
        with suppress(KeyboardInterrupt), common.optimiser_steps(stop_at=len(steps) - 7):
            run(inputs, folder / "study")
        assert list(folder.rglob("checkpoint-*"))
        expected["left"] = run(inputs, folder / "study", dry_run=True)
        with TemporaryDirectory() as copy, common.optimiser_steps() as steps:
            run(inputs, shutil.copytree(folder / "study", Path(copy, "study")))
        expected["steps_left"] = len(steps)
        records = [common.read_json(path) for path in folder.glob("study/cells/*.json")]
        expected["seconds"] = [record["seconds"] for record in records]
    write_json(folder / "expected.json", expected)


def write_added(name, inputs, folder):
    with TemporaryDirectory() as other:
        run = common.unpack("single", Path(other)) / "run"
        model = fieldmark.add(run, inputs / "new", folder / "added.safetensors", quiet=True)
    photos = [inputs / "photos" / "test", inputs / "new"]
    write_json(folder / "expected.json", {"predictions": common.predictions(model, photos)})


def pack(name, folder):
    with zipfile.ZipFile(HERE / f"{name}.zip", "x", zipfile.ZIP_DEFLATED, compresslevel=9) as file:
        for path in sorted(folder.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                file.write(path, path.relative_to(folder))


def signatures():
    """The parameters of each public function, class and method; None for any other member."""
    found = {}
    for module in (fieldmark, analysis):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            # Users cannot call Model, whose arguments are of private types.
            is_called = name not in ("Model", "FieldmarkError")
            found[path] = common.parameters(value) if is_called else None
            for member in vars(value) if inspect.isclass(value) else ():
                is_field = member in getattr(value, "__dataclass_fields__", ())
                if not is_field and (member[0] != "_" or member in ("__call__", "__fspath__")):
                    each = getattr(value, member)
                    is_method = inspect.isroutine(each)
                    found[f"{path}.{member}"] = common.parameters(each) if is_method else None
    return found


def flags():
    """Each command's flags; one that takes a value ends in "="."""
    from fieldmark.cli.main import app

    return {
        name: [
            flag if option.is_flag else f"{flag}="
            for option in command.params
            for flag in (*option.opts, *option.secondary_opts)
            if flag.startswith("-")
        ]
        for name, command in typer.main.get_command(app).commands.items()
    }


def keys(content):
    """Without the items of `notes`, since there need be none."""
    return sorted(path for path in common.key_paths(content) if ".notes[]" not in path)


def surface(folder):
    seen = common.use_commands(folder)
    assert all(seen["files"].values()), seen["files"]
    config = tomllib.loads((folder / "run" / "config.toml").read_text())
    classes = (getattr(fieldmark, name) for name in fieldmark.__all__)
    return {
        "signatures": signatures(),
        "fields": {
            each.__name__: [field.name for field in dataclasses.fields(each)]
            for each in classes
            if dataclasses.is_dataclass(each)
        },
        "settings": {key: value for key, value in config.items() if key not in NOT_SETTINGS},
        "options": {
            method["name"]: {key: about["default"] for key, about in method["options"].items()}
            for method in fieldmark.methods()
        },
        "flags": flags(),
        "status": seen["status"],
        "files": list(seen["files"]),
        "json": {name: keys(each) for name, each in seen["json"].items()},
        "csv": seen["csv"],
        "onnx": seen["onnx"],
        "plans": [plan["name"] for plan in seen["json"]["reproduce --list"][0]],
    }


def main():
    torch.set_num_threads(1)
    writers = dict.fromkeys(common.RUNS, write_run) | {"added": write_added}
    writers |= dict.fromkeys(("compare", "compare-stopped", "tune"), write_study)
    with TemporaryDirectory() as temporary:
        root = Path(temporary)
        if not (HERE / "inputs.zip").exists():
            write_inputs(root / "drawn")
            pack("inputs", root / "drawn")
        inputs = common.unpack("inputs", root / "inputs")
        for name, write in writers.items():
            if not (HERE / f"{name}.zip").exists():
                (root / name).mkdir()
                write(name, inputs, root / name)
                pack(name, root / name)
        if not (HERE / "surface.json").exists():
            write_json(HERE / "surface.json", surface(root / "commands"))


if __name__ == "__main__":
    main()
