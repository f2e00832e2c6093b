"""Under torchrun: train each case, and save the whole of this rank's method afterwards."""

import json
import os
import sys
from pathlib import Path

import torch

import fieldmark
from fieldmark.training.assembly import Assembly

folder = Path(sys.argv[1])
fit = Assembly.fit


def recording(self):
    result = fit(self)
    torch.save(self.method.state_dict(), folder / f"{case}-{os.environ['RANK']}.pt")
    return result


Assembly.fit = recording
for case, settings in json.loads((folder / "cases.json").read_text()).items():
    fieldmark.train(out=folder / case, quiet=True, **settings)
