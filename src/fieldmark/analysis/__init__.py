"""The analyses behind `report` and `explain`, as functions that return numbers."""

from fieldmark.analysis.features import (
    layer_cka,
    pretrained_features,
    read_outputs,
    run_features,
    run_geometry,
)
from fieldmark.analysis.paired import paired_outputs
from fieldmark.evaluation.cka import cka
from fieldmark.evaluation.geometry import prototype_geometry
from fieldmark.evaluation.metrics import reliability
from fieldmark.evaluation.ranking import (
    hits,
    negative_transfer,
    per_class_accuracy,
    per_class_win_ratio,
    win_ratio,
)
from fieldmark.evaluation.retrieval import neighbours, retrieval
from fieldmark.evaluation.tsne import tsne
from fieldmark.interpret.cam import evidence

__all__ = [
    "cka",
    "evidence",
    "hits",
    "layer_cka",
    "negative_transfer",
    "neighbours",
    "paired_outputs",
    "per_class_accuracy",
    "per_class_win_ratio",
    "pretrained_features",
    "prototype_geometry",
    "read_outputs",
    "reliability",
    "retrieval",
    "run_features",
    "run_geometry",
    "tsne",
    "win_ratio",
]
