"""The full report's sections on what a model learnt: its features, prototypes and layers.

With a `device` of None, no model is run.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from fieldmark.analysis.features import layer_cka, pretrained_features, run_features, run_geometry
from fieldmark.errors import FieldmarkError, require
from fieldmark.evaluation import geometry
from fieldmark.evaluation.arrays import sample_rows
from fieldmark.evaluation.retrieval import neighbours, retrieval
from fieldmark.evaluation.tsne import tsne
from fieldmark.reporting import plots
from fieldmark.reporting.blocks import STRIP, Chart, Charts, Section, Sheet, Tile
from fieldmark.reporting.scored_run import ScoredRun
from fieldmark.reporting.tables import Table
from fieldmark.reporting.training_curves import has_epochs, nested, overlay
from fieldmark.runs.outputs import RunOutputs

PLOTTED_CLASSES = 20
MAX_ENCODED = 600  # the most that one analysis sends through a model
CKA_PHOTOS = 128
QUERIES = 2000
KS = (1, 3, 5)


def _features(run: ScoredRun, device: str | None) -> tuple[RunOutputs, Tensor]:
    """All the scored photos with their saved features, or else the first classes', encoded now."""
    outputs = run.predictions.outputs
    if (saved := outputs.features) is not None:
        return outputs, saved
    if device is None:
        raise FieldmarkError("The run saved no features. Leave --saved-only out.")
    outputs = outputs.take(outputs.labels.argsort(stable=True)[:MAX_ENCODED])
    return outputs, run_features(outputs, device)


def tsne_section(runs: Sequence[ScoredRun], device: str | None) -> Section:
    section = Section(
        "How the classes separate",
        f"t-SNE of the features of the first {PLOTTED_CLASSES} classes at most. A dot is a photo, "
        "and a numbered ring its class's prototype: their mean. Long distances mean little.",
    )
    by_classes: dict[tuple[str, ...], list[Chart]] = defaultdict(list)

    def plot(title: str, features: Tensor, outputs: RunOutputs) -> None:
        layout = tsne(features, outputs.labels, PLOTTED_CLASSES)
        name_of = dict(zip(outputs.labels.tolist(), outputs.names, strict=True))
        names = tuple(name_of[number] for number in layout.classes.tolist())
        draw = partial(plots.embedding, title, layout)
        by_classes[names].append(Chart(f"t-SNE of {title}", draw(), partial(draw, names)))

    with section.note_failure("every plot"):
        require("research", "t-SNE", "sklearn")
        backbones = set()
        for run in runs:
            with section.note_failure(run.name):
                outputs, features = _features(run, device)
                labels = outputs.labels
                rows = torch.isin(labels, labels.unique()[:PLOTTED_CLASSES]).nonzero()[:, 0]
                rows = rows[sample_rows(len(rows), MAX_ENCODED)]
                shown, backbone = outputs.take(rows), Path(run.metrics["backbone"]).name
                if device and backbone not in backbones:
                    with section.note_failure(f"the pretrained {backbone}"):
                        plot(f"pretrained {backbone}", pretrained_features(shown, device), shown)
                        backbones.add(backbone)
                plot(run.name, features[rows], shown)
    for names, drawn in by_classes.items():
        section.add(Charts(drawn, plots.class_key(names)))
    return section


def retrieval_section(runs: Sequence[ScoredRun], device: str | None) -> Section:
    section = Section(
        "Retrieval",
        f"Each photo, of {QUERIES:,} at most, looks for its nearest neighbours by the cosine of "
        "their features. Precision@K is the share of the first K that are of its class; mAP@K also "
        "rewards finding those first; the hit rate counts queries with any. "
        "At K = 1 all three agree.",
    )
    measures = {"map": "mAP", "precision": "Precision", "hit_rate": "Hit rate"}
    columns = [(measure, k) for measure in measures for k in KS if k > 1 or measure == "map"]
    rows, strips = [], []
    asked: list[str] = []  # the example queries, the same for every run
    for run in runs:
        with section.note_failure(run.name):
            outputs, features = _features(run, device)
            examples = sample_rows(len(features), 3 if len(runs) == 1 else 2)
            asked = asked or outputs.take(examples).paths
            scores = retrieval(features, outputs.labels, KS, QUERIES)
            cells = [f"{scores[f'{measure}@{k}']:.3f}" for measure, k in columns]
            rows.append([run.name, *cells, f"{len(features):,}"])
            for number, path in enumerate(asked):
                if path in outputs.paths:
                    title = run.name if len(runs) > 1 else ""
                    strips.append((number, title, _neighbour_tiles(outputs, features, path)))
    if rows:
        header = [f"{measures[measure]}@{k}" for measure, k in columns]
        section.add(Table(["Run", *header, "Photos"], rows))
        strips.sort(key=lambda strip: strip[0])
        section.add(Sheet("Retrieval", [(title, tiles) for _, title, tiles in strips]))
    return section


def _neighbour_tiles(outputs: RunOutputs, features: Tensor, path: str) -> list[Tile]:
    query = outputs.paths.index(path)
    cosines, rows = neighbours(features, [query], STRIP - 1)
    tiles = [Tile.of(outputs.photo(query), f"Query\n{outputs.names[query]}")]
    for cosine, row in zip(cosines[0].tolist(), rows[0].tolist(), strict=True):
        is_same = outputs.names[row] == outputs.names[query]
        caption = f"Cosine {cosine:.2f}\n{'the same class' if is_same else outputs.names[row]}"
        tiles.append(Tile.of(outputs.photo(row), caption, "good" if is_same else "bad"))
    return tiles


def geometry_section(runs: Sequence[ScoredRun], device: str | None) -> Section:
    section = Section(
        "Prototype geometry",
        "A prototype is the mean of a class's features. A low spread means tight classes that lie "
        "far apart; a long way from training to validation prototypes means overfitting.",
    )
    rows = []
    for run in runs if device else ():
        with section.note_failure(run.name):
            found = run_geometry(run.run, MAX_ENCODED, str(device))
            cells = (f"{found[key]:.3f}" if key in found else "n/a" for key in geometry.TITLES)
            rows.append([run.name, *cells])
    if rows:
        section.add(Table(["Finished model", *geometry.TITLES.values()], rows))
    for run in runs if rows else ():
        if any(row["stage"] == "final" and "loss" in row for row in run.history):
            section.add(
                f"{run.name} was last tuned on its validation photos too, which draws them in."
            )
    panels = [(title, nested("geometry", key), "") for key, title in geometry.TITLES.items()]
    if drawn := overlay(runs, panels):
        section.add(Charts(drawn))
    elif any(has_epochs(run.kept_history) for run in runs):
        section.add("To see these drift epoch by epoch, train with --set geometry=true.")
    return section


def cka_section(runs: Sequence[ScoredRun], device: str) -> Section:
    section = Section(
        "Which layers changed",
        f"Linear CKA between the blocks of two models, on {CKA_PHOTOS} photos at most. It is 1 "
        "where they hold the same information, so a dimmer diagonal shows where training acted.",
    )
    pairs = [*((run, None) for run in runs), *((run, runs[0]) for run in runs[1:])]
    drawn, diagonals = [], {}
    for run, other in pairs:
        against = other.name if other else "the pretrained model"
        with section.note_failure(f"{run.name} against {against}"):
            matrix = layer_cka(run.run, other.run if other else None, CKA_PHOTOS, device)
            figure = plots.similarity(matrix, run.name, against)
            drawn.append(Chart(f"CKA of {run.name} with {against}", figure))
            if other is None:
                diagonal = matrix.diagonal().round(decimals=4).tolist()
                diagonals[run.name] = list(enumerate(diagonal, 1))
    if diagonals:
        title = "CKA with the same pretrained block"
        series = {run.name: diagonals.get(run.name, []) for run in runs}
        drawn.append(Chart(title, plots.lines(title, series, across="Block", legend=True)))
    if drawn:
        section.add(Charts(drawn))
    return section
