"""Our RegSL beside that of NEU-StatsML-Research/Regularized-Self-Labeling."""

import runpy
import sys
from collections import OrderedDict
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks.agreement.compare import Errors, Reference, compare
from benchmarks.agreement.inputs import build, pooled_backbone, reference_parts
from fieldmark.algorithms.regsl import RegSL

MARKER = "utils/constraint.py"
RADIUS, GROWTH, HEAD_RADIUS = 1e-3, 2.0, 1.0  # so small that the first step meets the limits

_code: dict[str, Any] = {}


def load(checkout: Path) -> None:
    with patch.dict(sys.modules, model=ModuleType("model")):  # it imports that, and never uses it
        _code.update(runpy.run_path(str(checkout / MARKER)))


def regsl() -> Errors:
    """Their constraints, with the radius that their trainer gives to each stage of a ResNet."""
    method, batches = build(RegSL, 32, 8, radius=RADIUS, growth=GROWTH, head_radius=HEAD_RADIUS)
    net = method.net
    backbone, head = pooled_backbone(net.backbone), deepcopy(net.head)
    model = nn.Sequential(OrderedDict(backbone=backbone, pred_head=head)).train()
    constraint, start = _code["FrobeniusConstraint"], deepcopy(model.state_dict())
    constraints = [
        constraint(nn.Sequential, RADIUS * GROWTH**power, start, including_key=f"layer{stage}")
        for stage, power in enumerate((0, 0, 1, 2), start=1)
    ]
    constraints.append(constraint(nn.Sequential, HEAD_RADIUS, including_key="pred_head"))

    def after_step() -> None:
        for each in constraints:
            each(model)

    reference = Reference(
        terms=lambda batch: {"ce": cross_entropy(model(batch.images), batch.labels)},
        after_step=after_step,
        **reference_parts(net, backbone, head),
    )
    return compare(method, reference, batches)


METHODS: dict[str, Callable[[], Errors]] = {"regsl": regsl}
DIFFERENCES: dict[str, Callable[[], Errors]] = {}
