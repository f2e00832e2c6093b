"""What PHOTOS and `labels` say: which photos there are, people's labels, and what awaits review."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from fieldmark.archive.sorting import RECORD, REVIEW
from fieldmark.data.boxes import Box, PhotoRef
from fieldmark.data.files import walk
from fieldmark.data.layouts import read_dataset
from fieldmark.data.layouts.annotations import SPLIT
from fieldmark.data.layouts.columns import column_key, matching_columns
from fieldmark.data.layouts.in_memory import as_path, is_frame
from fieldmark.data.layouts.json_labels import MEGADETECTOR
from fieldmark.data.layouts.label_files import open_label_file
from fieldmark.data.layouts.notes import placeholder_notes
from fieldmark.data.layouts.photo_lists import SUFFIXES, listed_photos, open_photo_list
from fieldmark.data.layouts.stated_boxes import BadBox
from fieldmark.data.layouts.table import find as find_table
from fieldmark.data.layouts.table_file import TableFile
from fieldmark.data.names import normalise_label, split_in_name
from fieldmark.errors import FieldmarkError
from fieldmark.inference.sources import expand_photos
from fieldmark.labelling.classes import class_name
from fieldmark.labelling.files import Place, places_of
from fieldmark.progress import logger
from fieldmark.runs.files import user_path

MAX_PHOTOS = 1_000_000  # or boxes. Their features are held in memory.


class GivenRow(NamedTuple):
    """What a table says of a photo or box."""

    photo: PhotoRef
    label: str  # empty if it has none
    split: str | None = None
    sampling: str = ""
    typed: tuple[str, Box | None] | None = None  # the path and the box, if they are plain to read


@dataclass
class Given:
    """People's labels, and the photos whose guess a `predict` job did not accept."""

    rows: list[GivenRow] = field(default_factory=list)
    to_review: list[PhotoRef] = field(default_factory=list)


def as_sources(photos: Any) -> list[Path | PhotoRef]:
    """PHOTOS as paths, which can be listed again."""
    is_one = isinstance(photos, str | bytes) or is_frame(photos) or not isinstance(photos, Iterable)
    sources: list[Path | PhotoRef] = []
    for each in _limited([photos] if is_one else photos):
        if not (isinstance(each, str | PathLike | PhotoRef) or is_frame(each)):
            raise FieldmarkError(
                f"Only files can be labelled, not {type(each).__name__}. Give a folder, a table or "
                "paths."
            )
        sources.append(each if isinstance(each, PhotoRef) else user_path(as_path(each)))
    return sources


def list_photos(sources: list[Path | PhotoRef], boxes: str | None) -> list[Place]:
    """Each photo or box once. One that cannot be used has an `error`, unless that is so for all."""
    photos = _limited(expand_photos(sources, boxes=boxes))
    places = list({(p.path, p.photo.box, p.photo.error): p for p in places_of(photos)}.values())
    if not places:
        raise FieldmarkError("The list of photos is empty. Give a folder, a table or paths.")
    if all(place.photo.error or not place.status for place in places):
        raise FieldmarkError(
            places[0].photo.error
            or f"{places[0].photo.path} does not exist. Give a folder of photos or a table."
        )
    return places


def tables(sources: list[Path | PhotoRef]) -> list[Path]:
    paths = (source for source in sources if isinstance(source, Path))
    return [path for path in paths if path.suffix.lower() in SUFFIXES and path.is_file()]


def is_for_review(place: Place) -> bool:
    return REVIEW in place.path and REVIEW in Path(place.path).parts


def read_given(sources: list[Path | PhotoRef], labels: Any, use_boxes: bool) -> Given:
    """Read the tables among the photos, and then `labels`, which is DATA in any layout."""
    given, folders = Given(), [each for each in sources if isinstance(each, Path) and each.is_dir()]
    for source in tables(sources):
        try:
            table = _open(source, use_boxes)
        except FieldmarkError:  # a table of photos needs no labels
            if matching_columns(open_photo_list(source).header, "label", None):
                raise
        else:
            _read_table(table, given)
    if labels is not None:
        path = user_path(as_path(list(labels.items()) if isinstance(labels, Mapping) else labels))
        if not path.exists():
            raise FieldmarkError(f"{path} does not exist. Give --labels a table or class folders.")
        if not path.is_dir() or (file := find_table(path)):
            table = _open(file if path.is_dir() and file else path, use_boxes)
            _read_table(table, given, folders)
            _log(table.notes)
        else:
            _read_folder(path, use_boxes, given)
    names = {row.label for row in given.rows} - {""}
    _log(placeholder_notes(names, "empty their label cells"))
    return given


def read_rows(file: Path) -> list[GivenRow]:
    given = Given()
    _read_table(_open(file, use_boxes=True), given)
    return given.rows


def _open(file: Path, use_boxes: bool) -> TableFile:
    try:
        return open_label_file(file.absolute(), {"image": None, "label": None}, use_boxes=use_boxes)
    except OSError as error:
        raise FieldmarkError(
            f"Cannot read {file}: {error.strerror}. Check its permissions."
        ) from error


def _photos_of(table: TableFile, folders: Sequence[Path]) -> list[PhotoRef]:
    """Each row's photo: where `train` finds it, or if that finds none, in the only folder."""
    if len(folders) == 1:
        for images in (None, *folders):
            with suppress(FieldmarkError):
                photos = list(listed_photos(table, images))
                if not all(photo.error for photo in photos):
                    return photos
    return list(listed_photos(table, None))


def _read_table(table: TableFile, given: Given, folders: Sequence[Path] = ()) -> None:
    rows = _limited(table.annotations())
    pairs = list(zip(rows, _photos_of(table, folders) if rows else (), strict=True))
    if table.is_predictions or table.layout == MEGADETECTOR:
        _log([f"Any labels in {table.file.name} are a model's guesses, so they are not taken."])
        accepted = _accepted(table)
        given.to_review += (p for row, p in pairs if accepted.get(row.line) == "false")
        return
    known = {normalise_label(cell): split for cell, split in table.split_values.items()}
    for row, photo in pairs:
        split = known.get(row.split) or (split_in_name(row.split) if row.split else None)
        where = f"{table.file}, {table.unit} {row.line}"
        if row.label and row.split and not split:
            raise FieldmarkError(f"{where} ('{row.split}'): {SPLIT.cause}. {SPLIT.remedy}")
        try:
            label = class_name(row.label) if row.label else ""
        except FieldmarkError as error:
            raise FieldmarkError(f"{where}: {error}") from error
        typed = None
        if not (row.fault or (row.box and row.box.needs_header)):
            with suppress(BadBox):
                typed = row.image, row.box.in_pixels(None) if row.box else None
        given.rows.append(GivenRow(photo, label, split, row.sampling, typed))


def _accepted(table: TableFile) -> dict[int, str]:
    """The cells of that column by line, in lower case."""
    keys = [column_key(each) for each in table.header]
    if "accepted" not in keys:
        return {}
    column = keys.index("accepted")
    return {line: cells[column].lower() for line, cells in table.rows() if column < len(cells)}


def _read_folder(folder: Path, use_boxes: bool, given: Given) -> None:
    if folder.name == REVIEW or (folder / RECORD).exists() or (folder / REVIEW).is_dir():
        review = folder if folder.name == REVIEW else folder / REVIEW
        _log([f"The folders in {folder} are a model's guesses, so they are not taken as labels."])
        if review.is_dir():
            given.to_review += (PhotoRef(review / name) for name in walk(review))
        return
    dataset = read_dataset(folder, boxes=None if use_boxes else "off", groups_versions=False)
    _log(dataset.notes)
    has_splits = any(sample.split != "train" for sample in dataset.samples)
    for sample in _limited(dataset.samples):
        # The reader groups a photo's boxes, which need not share a label.
        photo = PhotoRef(
            dataset.root / sample.path, sample.box, None if sample.box else sample.group
        )
        given.rows.append(
            GivenRow(photo, class_name(sample.label), sample.split if has_splits else None)
        )


def _limited(photos: Iterable[Any]) -> list[Any]:
    if len(first := list(islice(photos, MAX_PHOTOS + 1))) > MAX_PHOTOS:
        raise FieldmarkError(
            f"There are more than {MAX_PHOTOS:,} photos or boxes, which is the limit for "
            "labelling. Label a part of them, and sort the rest with predict."
        )
    return first


def _log(notes: Iterable[str]) -> None:
    for note in notes:
        logger.warning(f"Note: {note}")
