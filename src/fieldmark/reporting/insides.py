"""The full report's sections on what a model learned: its features, layers and evidence."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from fieldmark.errors import FieldmarkError, require
from fieldmark.evaluation import geometry
from fieldmark.evaluation.arrays import sample_rows
from fieldmark.evaluation.retrieval import neighbours, retrieval
from fieldmark.evaluation.tsne import tsne
from fieldmark.progress import logger
from fieldmark.reporting import charts, curves
from fieldmark.reporting.features import layer_cka, pretrained_features, run_features, run_geometry
from fieldmark.reporting.looking import evidence_section
from fieldmark.reporting.scored_run import ScoredRun
from fieldmark.reporting.sections import STRIP, Chart, Charts, Note, Section, Sheet, Table, Tile
from fieldmark.runs.outputs import RunOutputs

PLOTTED_CLASSES = 20
ENCODED_PHOTOS = 600  # the most that one analysis sends through a model
CKA_PHOTOS = 128
QUERIES = 2000
KS = (1, 3, 5)


def sections(runs: Sequence[ScoredRun], device: str | None) -> Iterator[Section]:
    """With no `device`, no model is run."""
    if runs[0].split:
        logger.info("Analysing features.")
        spaces = [_Space(run, device) for run in runs]
        yield _embedding(spaces, device)
        yield _retrieval(spaces)
    logger.info("Measuring prototypes.")
    yield _geometry(runs, device)
    if runs[0].split and device:
        logger.info("Comparing layers.")
        yield _layers(runs, device)
        logger.info("Mapping the evidence.")
        yield evidence_section(runs, device)


class _Space:
    """A run's scored photos and their features: all if they were saved, else the first classes'."""

    def __init__(self, run: ScoredRun, device: str | None) -> None:
        self.run, self._device = run, device
        self._is_saved = run.outputs.features is not None
        self.outputs = run.outputs
        if not self._is_saved:
            self.outputs = self.outputs.take(
                self.outputs.labels.argsort(stable=True)[:ENCODED_PHOTOS]
            )

    def features(self) -> Tensor:
        """Saved ones are read anew, so that only one large run's are in memory at a time."""
        return run_features(self.outputs) if self._is_saved else self._computed

    @cached_property
    def _computed(self) -> Tensor:
        if self._device is None:
            raise FieldmarkError("The run saved no features. Leave --saved-only out.")
        return run_features(self.outputs, self._device)


def _embedding(spaces: Sequence[_Space], device: str | None) -> Section:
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
        draw = partial(charts.embedding, title, layout)
        by_classes[names].append(Chart(f"t-SNE of {title}", draw(), partial(draw, names)))

    with section.trying("every plot"):
        require("research", "t-SNE", "sklearn")
        backbones = set()
        for space in spaces:
            labels = space.outputs.labels
            rows = torch.isin(labels, labels.unique()[:PLOTTED_CLASSES]).nonzero()[:, 0]
            rows = rows[sample_rows(len(rows), ENCODED_PHOTOS)]
            shown, backbone = space.outputs.take(rows), Path(space.run.metrics["backbone"]).name
            if device and backbone not in backbones:
                with section.trying(f"the pretrained {backbone}"):
                    plot(f"pretrained {backbone}", pretrained_features(shown, device), shown)
                    backbones.add(backbone)
            with section.trying(space.run.name):
                plot(space.run.name, space.features()[rows], shown)
    for names, drawn in by_classes.items():
        section.add(Charts(drawn, charts.class_key(names)))
    return section


def _retrieval(spaces: Sequence[_Space]) -> Section:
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
    asked = _example_queries(spaces[0], 3 if len(spaces) == 1 else 2)
    for space in spaces:
        with section.trying(space.run.name):
            features, outputs = space.features(), space.outputs
            scores = retrieval(features, outputs.labels, KS, QUERIES)
            cells = [f"{scores[f'{measure}@{k}']:.3f}" for measure, k in columns]
            rows.append([space.run.name, *cells, f"{len(features):,}"])
            for number, path in enumerate(asked):
                if path in outputs.paths:
                    title = space.run.name * (len(spaces) > 1)
                    strips.append((number, title, _found(outputs, features, path)))
    if rows:
        header = [f"{measures[measure]}@{k}" for measure, k in columns]
        section.add(Table(["Run", *header, "Photos"], rows))
        strips.sort(key=lambda strip: strip[0])
        section.add(Sheet("Retrieval", [(title, tiles) for _, title, tiles in strips]))
    return section


def _example_queries(space: _Space, count: int) -> list[str]:
    paths = space.outputs.paths
    return [paths[row] for row in sample_rows(len(paths), count).tolist()]


def _found(outputs: RunOutputs, features: Tensor, path: str) -> list[Tile]:
    query = outputs.paths.index(path)
    cosines, rows = neighbours(features, [query], STRIP - 1)
    tiles = [Tile.of(outputs.photo(query), f"Query\n{outputs.names[query]}")]
    for cosine, row in zip(cosines[0].tolist(), rows[0].tolist(), strict=True):
        is_same = outputs.names[row] == outputs.names[query]
        caption = f"Cosine {cosine:.2f}\n{'the same class' if is_same else outputs.names[row]}"
        tiles.append(Tile.of(outputs.photo(row), caption, "good" if is_same else "bad"))
    return tiles


def _geometry(runs: Sequence[ScoredRun], device: str | None) -> Section:
    section = Section(
        "Prototype geometry",
        "A prototype is the mean of a class's features. A low spread means tight classes that lie "
        "far apart; a long way from training to validation prototypes means overfitting.",
    )
    rows = []
    for run in runs if device else ():
        with section.trying(run.name):
            found = run_geometry(run.run, ENCODED_PHOTOS, str(device))
            cells = (f"{found[key]:.3f}" if key in found else "n/a" for key in geometry.TITLES)
            rows.append([run.name, *cells])
    if rows:
        section.add(Table(["Finished model", *geometry.TITLES.values()], rows))
    for run in runs if rows else ():
        if any(row["stage"] == "final" and "loss" in row for row in run.history):
            section.add(
                Note(
                    f"{run.name} was last tuned on its validation photos too, which draws them in."
                )
            )
    drawn = []
    for key, title in geometry.TITLES.items():
        series = {
            run.name: curves.line(run.kept_history, curves.nested("geometry", key)) for run in runs
        }
        if any(series.values()):
            drawn.append(Chart(title, charts.lines(title, series, legend=len(runs) > 1)))
    if drawn:
        section.add(Charts(drawn))
    elif any(curves.has_epochs(run.kept_history) for run in runs):
        section.add(Note("To see these drift epoch by epoch, train with --set geometry=true."))
    return section


def _layers(runs: Sequence[ScoredRun], device: str) -> Section:
    section = Section(
        "Which layers changed",
        f"Linear CKA between the blocks of two models, on {CKA_PHOTOS} photos at most. It is 1 "
        "where they hold the same information, so a dimmer diagonal shows where training acted.",
    )
    pairs = [*((run, None) for run in runs), *((run, runs[0]) for run in runs[1:])]
    drawn, diagonals = [], {}
    for run, other in pairs:
        against = other.name if other else "the pretrained model"
        with section.trying(f"{run.name} against {against}"):
            matrix = layer_cka(run.run, other.run if other else None, CKA_PHOTOS, device)
            figure = charts.similarity(matrix, run.name, against)
            drawn.append(Chart(f"CKA of {run.name} with {against}", figure))
            if other is None:
                diagonals[run.name] = list(
                    enumerate(matrix.diagonal().round(decimals=4).tolist(), 1)
                )
    if diagonals:
        title = "CKA with the same pretrained block"
        series = {run.name: diagonals.get(run.name, []) for run in runs}
        drawn.append(Chart(title, charts.lines(title, series, across="Block", legend=True)))
    if drawn:
        section.add(Charts(drawn))
    return section
