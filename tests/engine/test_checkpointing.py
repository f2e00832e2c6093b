"""Large checkpoints are written by the clock."""

import itertools
from types import SimpleNamespace

import pytest
import torch

import fieldmark
from fieldmark.engine import checkpointing
from fieldmark.runs.checkpoints import CheckpointFiles


@pytest.mark.parametrize(
    ("megabytes", "expected"), [(30, [1, 2, 3, 4, 5, 6, 7]), (100, [3, 6, 7]), (900, [7])]
)
def test_the_larger_the_state_the_fewer_are_written(megabytes, expected, monkeypatch):
    written, state = [], {"epoch": 0, "weights": [torch.empty(megabytes * 250_000, device="meta")]}
    monkeypatch.setattr(checkpointing, "monotonic", lambda: 4 * state["epoch"])
    files = SimpleNamespace(save=lambda stage, saved: written.append(saved["epoch"]))
    checkpointer = checkpointing.Checkpointer(files, "tuning", lambda: state)
    for state["epoch"] in range(1, 8):
        checkpointer.after_epoch()
    checkpointer.flush()
    checkpointer.flush()
    assert written == expected


def test_a_stage_is_saved_at_its_end_and_when_a_callback_stops_it(
    photos, tiny, tmp_path, monkeypatch
):
    settings = tiny["vit"] | {"method": "ce", "epochs": 4, "select": "last"}
    whole = fieldmark.train(photos, tmp_path / "whole", **settings)
    written, save, epochs = [], CheckpointFiles.save, itertools.count(1)

    def recording(self, stage, state):
        written.append(state["outcome"]["epochs"])
        save(self, stage, state)

    def stop_at_the_second(row):
        if next(epochs) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(CheckpointFiles, "save", recording)
    monkeypatch.setattr(checkpointing, "_ALWAYS_BYTES", 0)
    monkeypatch.setattr(checkpointing, "_BYTES_PER_SECOND", 0)
    with pytest.raises(KeyboardInterrupt):
        fieldmark.train(photos, tmp_path / "run", on_epoch=stop_at_the_second, **settings)
    resumed = fieldmark.train(photos, tmp_path / "run", **settings)
    assert written == [2, 4]
    assert resumed.model_path.read_bytes() == whole.model_path.read_bytes()
