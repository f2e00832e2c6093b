"""Under torchrun: train each case, and save the whole of this rank's method afterwards."""

import json
import os
import sys
from pathlib import Path

import torch

import fieldmark
from fieldmark.training.trainer import Trainer

folder = Path(sys.argv[1])
fit = Trainer.fit


def recording(self, *stage):
    result = fit(self, *stage)
    torch.save(self.method.state_dict(), folder / f"{case}-{os.environ['RANK']}.pt")
    return result


Trainer.fit = recording
for case, settings in json.loads((folder / "cases.json").read_text()).items():
    fieldmark.train(out=folder / case, quiet=True, **settings)
