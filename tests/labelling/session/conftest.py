import logging
from functools import cache

import numpy as np
import pytest

import fieldmark
from fieldmark.labelling import pretrained, session
from tests.photo_sets import COLOURS, write_photo

_open_encoder = cache(pretrained.open_encoder)


@pytest.fixture
def heap(tmp_path):
    """Four photos of each colour in one folder, named as red0.png."""
    rng = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        for number in range(4):
            write_photo(tmp_path / "heap" / f"{name}{number}.png", colour, rng)
    return tmp_path / "heap"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def start(heap, out, tiny, monkeypatch):
    """Opens a labelling of the heap with a tiny backbone, after closing the one before."""
    monkeypatch.setattr(pretrained, "open_encoder", _open_encoder)
    monkeypatch.setattr(session, "_WRITE_DELAY", 0.01)
    opened = []

    def start(photos=heap, folder=out, **options):
        while opened:
            opened.pop().close()
        if "model" not in options:
            names = ("backbone", "architecture", "size", "device")
            options = {name: tiny["cnn"][name] for name in names} | options
        opened.append(fieldmark.Labelling(photos, folder, **options))
        return opened[0]

    yield start
    while opened:
        opened.pop().close()


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fieldmark"), "handlers", [caplog.handler])
    return caplog
