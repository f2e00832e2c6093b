"""One run, as `benchmarks.peers.tuned` hands it over. Nothing in this package imports fieldmark."""

import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import timm
import torch
from torch import nn

MIN_BLOCKS, MIN_EPOCHS = 2, 5


class Job:
    """The photos, the backbone and the clock, which starts here.

    Attributes:
        train, val, test: Tables with the columns `image` and `label`. The first two are shuffled,
            so that their leading rows are a fair sample.
        inputs: The `size`, `mean`, `std` and `interpolation` that the weights expect.
    """

    def __init__(self, folder: Path) -> None:
        self._started = time.perf_counter()
        self.folder = folder
        settings = json.loads((folder / "job.json").read_text())
        self.seconds, self.seed, self.bf16 = (settings[key] for key in ("seconds", "seed", "bf16"))
        photos = pd.read_csv(folder / "photos.csv")
        train, val, self.test = (
            photos.loc[photos.split == split, ["image", "label"]].reset_index(drop=True)
            for split in ("train", "val", "test")
        )
        self.train, self.val = (
            rows.sample(frac=1, random_state=self.seed, ignore_index=True) for rows in (train, val)
        )
        self.labelled = pd.concat([self.train, self.val], ignore_index=True)
        self.classes = self.labelled.label.nunique()
        self._backbone = torch.load(folder / "backbone.pt", mmap=True)
        self.inputs = self._backbone["inputs"]

    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def left(self) -> float:
        return self.seconds - self.elapsed()

    def create_backbone(self) -> nn.Module:
        """The pretrained model, without a classifier. It fails unless it gives our features."""
        saved = self._backbone
        model = timm.create_model(
            saved["architecture"], num_classes=0, weight_init="skip", **saved["arguments"]
        )
        model.load_state_dict(saved["weights"])
        if model.attn_pool is not None:  # an older timm does not pass `act_layer` on to it
            model.attn_pool.mlp.act = model.blocks[0].mlp.act
        image, feature = saved["example"]
        with torch.no_grad():
            torch.testing.assert_close(model.eval()(image), feature, atol=1e-3, rtol=1e-3)
        return model

    def finish(self, predict: Callable[[], Iterable[int]], chosen: dict[str, Any]) -> None:
        """Stop the clock, then have the test photos predicted."""
        outcome = {"training_seconds": self.elapsed(), "chosen": chosen}
        outcome["predicted"] = [int(label) for label in predict()]
        (self.folder / "outcome.json").write_text(json.dumps(outcome))


def training_cost(blocks: int, depth: int) -> float:
    """A step on the top `blocks`, in forward passes. Going back through a block takes two."""
    return 1 + 2 * blocks / depth


def affordable_blocks(depth: int, max_cost: float) -> int:
    """The most top blocks whose `training_cost` is within this, or else the fewest allowed."""
    for blocks in range(depth, MIN_BLOCKS, -1):
        if training_cost(blocks, depth) <= max_cost:
            return blocks
    return min(MIN_BLOCKS, depth)
