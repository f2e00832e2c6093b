"""Small drawn sets, and helpers for whole runs on them."""

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.optim.swa_utils import update_bn

from tests.support import SOURCE_CLASSES

COLOURS = {"blue": (40, 60, 200), "green": (50, 190, 60), "red": (200, 50, 40)}


def write_photo(path, colour, rng):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.array(colour) + rng.integers(-35, 35, (40, 48, 3))
    Image.fromarray(pixels.astype(np.uint8)).save(path)


def write_set(folder, train=7, test=3, strays=0):
    """Three colours with noise. `train` is a count for each class, or one for all.

    The first `strays` training photos of each class are grey, so that no model gets all right.
    """
    rng = np.random.default_rng(0)
    counts = train if isinstance(train, tuple) else (train,) * len(COLOURS)
    for (name, colour), count in zip(COLOURS.items(), counts, strict=True):
        for split, photos in (("train", count), ("test", test)):
            for number in range(photos):
                shown = (120, 120, 120) if split == "train" and number < strays else colour
                write_photo(folder / split / name / f"{number}.png", shown, rng)
    return folder


def fit_statistics(settings, folder):
    """Give a random CNN batch norm statistics that suit the photos, as pre-training would."""
    model = timm.create_model(settings["architecture"], num_classes=SOURCE_CLASSES)
    model.load_state_dict(load_file(settings["backbone"]))
    pixels = np.stack([Image.open(p).resize((32, 32)) for p in sorted(folder.glob("train/*/*"))])
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    update_bn([((torch.from_numpy(pixels) / 255 - mean) / std).permute(0, 3, 1, 2)], model)
    save_file(model.state_dict(), settings["backbone"])


def weights_of(run):
    """Without the prototypes, which are features, and so are rounded where those were cached."""
    return {name: each for name, each in load_file(run.model_path).items() if name != "prototypes"}


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
