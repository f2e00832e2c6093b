"""The analyses behind `report` and `explain`, as functions that return numbers."""

from fieldmark.evaluation.cka import cka
from fieldmark.evaluation.geometry import prototype_geometry
from fieldmark.evaluation.ranking import (
    hits,
    negative_transfer,
    per_class_accuracy,
    per_class_win_ratio,
    win_ratio,
)
from fieldmark.evaluation.reliability import reliability
from fieldmark.evaluation.retrieval import neighbours, retrieval
from fieldmark.evaluation.tsne import tsne
from fieldmark.reporting.evidence import evidence
from fieldmark.reporting.features import layer_cka, pretrained_features, run_features, run_geometry
from fieldmark.reporting.paired import paired_outputs, read_outputs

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
