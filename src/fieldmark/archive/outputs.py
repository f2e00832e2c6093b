"""Writing a job's answers where people use them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fieldmark import progress
from fieldmark.archive.photo_list import Entry, PhotoList
from fieldmark.archive.sidecars import Sidecars
from fieldmark.archive.sorting import REVIEW, UNDETECTED, SortedFolder, class_folders
from fieldmark.archive.summary import ArchiveSummary
from fieldmark.data.files import is_photo
from fieldmark.data.layouts.megadetector import open_detections, write_classifications
from fieldmark.data.names import pluralise
from fieldmark.errors import FieldmarkError
from fieldmark.inference.decision import DecisionRule
from fieldmark.inference.predictions import Prediction
from fieldmark.inference.spreadsheet import check_spreadsheet, spreadsheet, written_photos
from fieldmark.progress import logger
from fieldmark.runs.protected import check_replaceable, replacing

BOXES_KIND = "MegaDetector file"
_NOTHING = "No photo could be read."


def write_table(path: Path, photos: PhotoList, rule: DecisionRule, summary: ArchiveSummary) -> None:
    """Write a row for each photo or box, unless that would lose an earlier table's labels."""
    check_spreadsheet(path)
    if cause := _loses_labels(path, photos, summary.answers):
        raise _not_replaced(path, cause)
    applies = {
        "accepted": rule.max_error is not None,
        "box": photos.has_boxes,
        "group": summary.unit == "group",
        "fallback": rule.taxonomy is not None,
    }
    fields = [field for field in applies if applies[field]]
    with (
        spreadsheet(path, fields) as write,
        progress.bar("Writing the table", len(photos)) as advance,
    ):
        for entry in photos.answers():
            assert entry.result is not None
            write(entry.result, entry.reading and entry.reading.captured)
            advance(1)


def check_boxes(path: Path, source: Path | None) -> None:
    """Refuse, before the work, what `write_boxes` would refuse after it."""
    if source is None:
        raise FieldmarkError("--boxes-out adds classes to a MegaDetector file. Give it as --boxes.")
    check_replaceable(path, BOXES_KIND, "--boxes-out")
    open_detections(source)


def write_boxes(
    path: Path, source: Path, photos: PhotoList, classes: Sequence[str], summary: ArchiveSummary
) -> None:
    """Write the MegaDetector file `source` again, with our classes for its boxes."""
    if path.exists():
        folders = (error for absent, error in photos.absent() if not is_photo(absent.name))
        if cause := next(folders, None if summary.answers else _NOTHING):
            raise _not_replaced(path, cause)
    results = (
        (entry.photo, [(guess["label"], guess["confidence"]) for guess in entry.result.top])
        for entry in photos.answers()
        if isinstance(entry.result, Prediction) and entry.photo.box
    )
    with replacing(path, BOXES_KIND, "--boxes-out") as partial:
        write_classifications(source, partial, classes, results)


def sort_photos(folder: SortedFolder, photos: PhotoList, classes: Sequence[str]) -> None:
    names = class_folders(classes)

    def folder_of(entry: Entry, answer: Prediction) -> str:
        if entry.undetected:
            return UNDETECTED
        return names[answer.label] if _is_taken(answer) else REVIEW

    files = _by_file(photos, "Sorting")
    place_photos(folder, ((path, [folder_of(*a) for a in answers]) for path, answers in files))


def place_photos(folder: SortedFolder, files: Iterable[tuple[Path, Sequence[str]]]) -> None:
    """Put each file in its folders, and say which could not be."""
    left, failed = 0, 0
    for path, folders in files:
        try:
            left += not folder.place(path, list(dict.fromkeys(folders)))
        except OSError as error:  # the photo has gone since it was read
            logger.warning(f"Cannot sort {path}: {error.strerror}.")
            failed += 1
    if left:
        logger.info(
            f"Left alone in {folder.root}: {pluralise(left, 'photo')} that somebody put, moved, "
            "changed or deleted there."
        )
    if failed:
        raise FieldmarkError(f"{pluralise(failed, 'photo')} could not be sorted. Run again.")


def tag_photos(photos: PhotoList) -> None:
    def keywords_of(entry: Entry, answer: Prediction) -> list[str]:
        if entry.undetected:
            return [Path(UNDETECTED).name]
        if _is_taken(answer):
            return [answer.label]
        return [REVIEW, answer.fallback["label"]] if answer.fallback else [REVIEW]

    sidecars, failed = Sidecars(), 0
    for path, answers in _by_file(photos, "Writing sidecars"):
        try:
            sidecars.tag(path, [keyword for each in answers for keyword in keywords_of(*each)])
        except FieldmarkError as error:
            logger.warning(str(error))
            failed += 1
    if failed:
        raise FieldmarkError(f"{pluralise(failed, 'photo')} got no keywords; any others did.")


def _is_taken(answer: Prediction) -> bool:
    """Whether the label is used unseen. Without `max_error`, that of any known photo is."""
    return not answer.unknown if answer.accepted is None else answer.accepted


def _by_file(photos: PhotoList, task: str) -> Iterator[tuple[Path, list[tuple[Entry, Prediction]]]]:
    """Each file that has answers, with them."""
    with progress.bar(task, len(photos)) as advance:
        for entries in photos.answers_by_file():
            if answers := [(e, e.result) for e in entries if isinstance(e.result, Prediction)]:
                yield entries[0].photo.path, answers
            advance(len(entries))


def _loses_labels(table: Path, photos: PhotoList, answers: int) -> str | None:
    """The failure, if any, through which a new table would lack labels that this one has."""
    if answers and not any(photos.absent()):
        return None
    # Which photos a mistyped folder or a broken table stands for is unknown, so any may be lost.
    mistyped = {
        path: error
        for path, error in photos.absent()
        if not (is_photo(path.name) or os.path.isdir(path))  # noqa: PTH112 - never raises
    }
    has_labels = False
    for path, is_labelled in written_photos(table):
        has_labels |= is_labelled
        if not is_labelled:
            mistyped.pop(path, None)  # the table was made without it, too
        elif error := photos.why_absent(path):
            return error
    return next(iter(mistyped.values()), None if answers else _NOTHING) if has_labels else None


def _not_replaced(path: Path, cause: str) -> FieldmarkError:
    return FieldmarkError(
        f"{path} is left as it was, since this job failed. {cause} To do without the earlier "
        f"labels, delete {path.name} and run again; what was done is kept."
    )
