"""Why a model gave a photo its label."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import cosine_similarity

from fieldmark import progress
from fieldmark.algorithms.concept_tuning_rare import RareOptions
from fieldmark.data.names import pluralise
from fieldmark.data.photos import UnreadablePhoto, decode
from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.evaluation.arrays import sample_rows
from fieldmark.inference.model import Model, Photo, expand_photos, load
from fieldmark.options import field_names, parse_options
from fieldmark.progress import logger
from fieldmark.reporting import concepts
from fieldmark.reporting.evidence import evidence
from fieldmark.reporting.explanation import Concepts, Explanation, Neighbour
from fieldmark.reporting.explanation_page import check_page_path, write_explanations
from fieldmark.runs.files import user_path
from fieldmark.runs.folder import MODEL, SPLIT
from fieldmark.runs.run import Run

MAX_PHOTOS = 100
_NEIGHBOURS = 3  # a class
_MAX_SEARCHED = 200  # training photos a class


def explain(
    model: Model | str | PathLike[str],
    photos: Photo | Iterable[Photo],
    *,
    out: str | PathLike[str] | None = None,
    device: str = "auto",
    quiet: bool = False,
) -> list[Explanation]:
    """Explain files, folders, PIL images or arrays, and with `out` write one HTML page.

    Given a run folder rather than a loaded model, this adds the nearest training photos.
    """
    page = None if out is None else check_page_path(user_path(out))
    sources = list(islice(expand_photos(photos), MAX_PHOTOS + 1))
    if not 1 <= len(sources) <= MAX_PHOTOS:
        raise FieldmarkError(
            f"explain takes 1 to {MAX_PHOTOS} photos at a time. Name the ones that matter; "
            "`fieldmark predict` labels any number."
        )
    folder = None if isinstance(model, Model) else _run_of(user_path(model))
    model = model if isinstance(model, Model) else load(model, device=device)
    with progress.quiet_logging(quiet):
        decoded = _decoded(model, sources)
        training, options = _TrainingPhotos(model, folder), _patch_options(model, folder)
        explanations = []
        with progress.bar("Explaining", len(decoded)) as advance:
            for path, photo in decoded:
                explanations.append(_explain(model, path, photo, training, options))
                advance(1)
        notes = training.notes()
        for note in notes:
            logger.warning(f"Note: {note}")
    if page:
        write_explanations(page, explanations, [*notes, *model.notes])
    return explanations


class _TrainingPhotos:
    """A run's training photos. A class is encoded when it is first asked for."""

    def __init__(self, model: Model, folder: Path | None) -> None:
        self.model = model
        self.paths = Run(folder).split.by_class("train") if folder else {}
        self.encoded: dict[str, dict[Path, Tensor]] = {}
        self.unreadable: list[Path] = []

    def nearest(self, photo: Image.Image, labels: Iterable[str]) -> dict[str, list[Neighbour]]:
        labels = [label for label in labels if label in self.paths]
        if not labels:
            return {}
        features, nearest = torch.from_numpy(self.model.embed(photo)[0]), {}
        for label in labels:
            if label not in self.encoded:
                self.encoded[label] = self._encode(self.paths[label])
            found = [
                Neighbour(path, cosine_similarity(features, other, 0).item())
                for path, other in self.encoded[label].items()
            ]
            if found:
                nearest[label] = sorted(found, key=lambda each: -each.cosine)[:_NEIGHBOURS]
        return nearest

    def notes(self) -> list[str]:
        if not self.paths:
            return ["Give the run folder as the model to see the nearest training photos too."]
        notes = []
        if self.unreadable:
            notes.append(
                f"The search for the nearest left out {pluralise(len(self.unreadable), 'photo')} "
                f"of training that moved or cannot be read: {truncate_list(self.unreadable, 2)}."
            )
        if large := [each for each in self.encoded if len(self.paths[each]) > _MAX_SEARCHED]:
            notes.append(
                f"Only {_MAX_SEARCHED} photos each were searched for {truncate_list(large)}."
            )
        return notes

    def _encode(self, paths: list[Path]) -> dict[Path, Tensor]:
        paths = [paths[row] for row in sample_rows(len(paths), _MAX_SEARCHED).tolist()]
        encoded = {}
        for path, (_, result) in zip(paths, self.model.outputs(paths), strict=True):
            if isinstance(result, FieldmarkError):
                self.unreadable.append(path)
            else:
                encoded[path] = result.features.clone()
        return encoded


def _explain(
    model: Model,
    path: str | None,
    photo: Image.Image,
    training: _TrainingPhotos,
    options: RareOptions | None,
) -> Explanation:
    prediction = replace(model.predict(photo)[0], path=path)
    first, second = (guess["label"] for guess in prediction.top[:2])
    nearest = training.nearest(photo, (first, second))
    return Explanation(
        prediction=prediction,
        runner_up=second,
        evidence=evidence(model, photo, first),
        for_first=evidence(model, photo, first, against=second),
        for_runner_up=evidence(model, photo, second, against=first),
        nearest=nearest,
        concepts=_concepts(model, photo, first, nearest.get(first), options) if options else None,
    )


def _concepts(
    model: Model,
    photo: Image.Image,
    label: str,
    nearest: list[Neighbour] | None,
    options: RareOptions,
) -> Concepts:
    own = concepts.rare_patches(model, photo, label, options)
    partner = concepts.rare_patches(model, nearest[0].path, label, options) if nearest else None
    return Concepts(
        patches=own,
        attention=concepts.position_attention(model, photo),
        partner=partner,
        matches=concepts.match_patches(own, partner, options) if partner else [],
    )


def _decoded(model: Model, sources: list[Any]) -> list[tuple[str | None, Image.Image]]:
    """Every photo that cannot be read is named before the slow part starts."""
    decoded, problems = [], []
    for source in sources:
        if isinstance(source, FieldmarkError):
            problems.append(source)
            continue
        try:
            photo = decode(source, model.bundle.preprocessing.decode_side)
            decoded.append((str(source) if isinstance(source, Path) else None, photo))
        except UnreadablePhoto as error:
            problems.append(error)
    if problems:
        raise FieldmarkError(truncate_list(problems, 10, "\n"))
    return decoded


def _run_of(model: Path) -> Path | None:
    folder = model.parent if model.name == MODEL else model
    return folder if (folder / SPLIT).is_file() else None


def _patch_options(model: Model, folder: Path | None) -> RareOptions | None:
    if not concepts.is_concept_tuning(model):
        return None
    used = Run(folder).config.get("options", {}) if folder else {}
    return parse_options(
        RareOptions, {name: used[name] for name in field_names(RareOptions) if name in used}
    )
