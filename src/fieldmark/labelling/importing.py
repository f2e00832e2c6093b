"""Takes in the labels of a table: one that was given at the start, or labels.csv after an edit."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from fieldmark.data.boxes import Box, PhotoRef
from fieldmark.data.digests import json_digest
from fieldmark.data.names import pluralise
from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.labelling.files import Place, places_of
from fieldmark.labelling.learner import UNLABELLED
from fieldmark.labelling.photos import KnownPhotos
from fieldmark.labelling.sources import GivenRow
from fieldmark.labelling.store import GIVEN, Store
from fieldmark.progress import logger

_Row = tuple[GivenRow, Place]


def take_given(
    store: Store, photos: KnownPhotos, rows: Sequence[GivenRow], listed: Sequence[Place]
) -> None:
    """Store the labels that are new in the table, unless a person has answered here since."""
    grouped = {place.path for place in listed if place.photo.group}
    wanted = [
        (row, place)
        for row, place in zip(rows, places_of(row.photo for row in rows), strict=True)
        if row.label
        or row.split in ("val", "test")
        or (row.photo.group and place.path not in grouped)
    ]
    usable = _usable(photos, wanted, listed)
    keys = [json_digest([p.path, p.photo.box, r.label, r.split, r.photo.group]) for r, p in usable]
    # A row that was read before does not speak of another photo that has been given its path since.
    seen = set(store.database.setting("given rows", ()))
    fresh = [
        (row, place)
        for (row, place), key in zip(usable, keys, strict=True)
        if key not in seen or not photos.id_of(place)
    ]
    matched, before = _match(photos, _by_id(photos, fresh)), store.given()
    errors = [row.photo.error for row in rows if row.label and row.photo.error]
    if errors and not (before or any(row.label for row in matched.values())):
        raise FieldmarkError(f"None of the given labels can be used. {errors[0]}")
    taken, overruled = {}, []
    for number, row in matched.items():
        step, name = before.get(number, (0, ""))
        answer = store.answers.get(number)
        if row.label in ("", name):
            continue
        if not (answer and answer.is_decided and answer.step != step):
            taken[number] = row
        elif store.history.find_given(row.label) != store.code(number):
            overruled.append(str(row.photo))
    _note(overruled, "given label", "gave way to the answers stored here")
    if taken:
        labels = {number: row.label for number, row in taken.items()}
        sampling = {number: row.sampling for number, row in taken.items()}
        store.answer(labels, GIVEN, store.history.find_given, sampling=sampling)
    read = (key for (_, p), key in zip(usable, keys, strict=True) if photos.id_of(p))
    store.database.remember("given rows", sorted(read))


def take_edits(
    store: Store,
    photos: KnownPhotos,
    rows: Sequence[GivenRow],
    written: int,
    ids: Mapping[tuple[str, Box | None], int | None],
    file: Path,
) -> None:
    """Store what a person changed in labels.csv, as one step.

    `written` is the step at which the file was last written. A spreadsheet may have held an older
    version, whose unchanged rows must not take back the answers given since. `ids` has the photo
    that each path and box then stood for, which may have moved since.
    """
    find, known = store.history.find_given, defaultdict(list)
    for row in rows:
        path, box = row.typed or ("", None)
        known[ids.get((os.path.normpath(path), box)) or 0].append(row)
    others = known.pop(0, [])
    pairs = list(zip(others, places_of(row.photo for row in others), strict=True))
    by_id = _by_id(photos, _usable(photos, pairs, ()))
    for number, same in known.items():
        by_id[number] += same
    for number, same in by_id.items():  # of a photo's copies, the row that was changed counts
        by_id[number] = [row for row in same if find(row.label) != store.code(number)] or same
    matched = _match(photos, by_id)
    agreeing = (
        store.answers[number].step
        for number, row in matched.items()
        if find(row.label) == store.code(number)
    )
    base = max(agreeing, default=0)  # the version is at least this new
    changes: dict[int, str | int] = {}
    outdated = []
    for number, row in matched.items():
        code, changed = store.code(number), store.changed.get(number, 0)
        is_same = find(row.label) == code if row.label else code < 0
        if is_same or (not find(row.label) and _is_respelt(store.classes.get(code), row.label)):
            continue
        is_old = changed > base and find(row.label) in store.earlier_codes(number)
        if is_old or changed > written:
            outdated.append(f"{row.photo} ({row.label})")
        else:
            changes[number] = row.label or UNLABELLED
    _note(outdated, "row", "gave way to newer answers")
    if changes:
        sampling = {number: matched[number].sampling for number in changes}
        store.answer(changes, f"edit of {file.name}", find, sampling=sampling)
    logger.warning(
        f"Note: took {pluralise(len(changes), 'change')} from {file}. To remove a label there, "
        "empty its cell and keep its row."
    )


def _is_respelt(name: str | None, cell: str) -> bool:
    """Whether a spreadsheet took the name for a value, as it saves 007 as 7 and true as TRUE."""
    if cell in ("TRUE", "FALSE"):
        return cell == str(name).upper()
    try:
        return name is not None and float(name) == float(cell.replace(",", "."))
    except ValueError:
        return False


def _usable(photos: KnownPhotos, rows: Sequence[_Row], listed: Sequence[Place]) -> list[_Row]:
    """The rows that name a file, once for each box that they stand for. Hashes the files."""
    _note([row.photo.error for row, _ in rows if row.photo.error], "row", "cannot be used")
    boxes = defaultdict(list)
    for place in listed:
        boxes[place.path].append(place.photo.box)
    usable = []
    for row, place in rows:
        if row.photo.error:
            continue
        if row.photo.box or None in boxes.get(place.path, [None]):
            usable.append((row, place))
        else:  # as in training, each box takes its photo's label
            usable += (
                (row, place._replace(photo=PhotoRef(place.photo.path, box)))
                for box in boxes[place.path]
            )
    photos.digests.read((place for _, place in usable), "Reading labelled photos")
    return usable


def _by_id(photos: KnownPhotos, rows: Sequence[_Row]) -> dict[int, list[GivenRow]]:
    photos.register(place for _, place in rows)
    by_id = defaultdict(list)
    for row, place in rows:
        by_id[photos.id_of(place) or 0].append(row)
    _note([str(row.photo) for row in by_id.pop(0, ())], "photo", "cannot be opened")
    return by_id


def _match(photos: KnownPhotos, by_id: Mapping[int, list[GivenRow]]) -> dict[int, GivenRow]:
    """Each photo's one row. Remembers the splits and groups."""
    matched, records, conflicts = {}, {}, []
    for number, same in by_id.items():
        record, splits = photos.records[number], {row.split for row in same}
        split = next((each for each in ("test", "val", "train") if each in splits), record.split)
        records[number] = record._replace(split=split, group=same[0].photo.group or record.group)
        if len(labels := {row.label for row in same} - {""}) > 1:
            conflicts.append(f"{same[0].photo} ({' or '.join(sorted(labels))})")
        else:
            matched[number] = max(same, key=lambda row: row.label)
    photos.update(records)
    _note(conflicts, "photo", "got two labels, perhaps as copies, and neither is taken")
    return matched


def _note(items: Sequence[str], noun: str, what: str) -> None:
    if items:
        listed = truncate_list(items, 3, "\n  ")
        logger.warning(f"Note: {pluralise(len(items), noun)} {what}:\n  {listed}")
