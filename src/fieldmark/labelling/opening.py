"""Opens a labelling's folder, and takes in the classes and labels that were given."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from threading import RLock
from typing import Any

from fieldmark.data.boxes import Box, PhotoRef
from fieldmark.data.class_list import match_labels, read_classes
from fieldmark.data.layouts.notes import case_notes
from fieldmark.data.names import describe_classes, pluralise
from fieldmark.errors import FieldmarkError
from fieldmark.labelling import table
from fieldmark.labelling.classes import class_name
from fieldmark.labelling.database import FILE, LabelDatabase
from fieldmark.labelling.files import Place, places_of
from fieldmark.labelling.importing import take_edits, take_given
from fieldmark.labelling.photos import KnownPhotos
from fieldmark.labelling.pretrained import Pretrained
from fieldmark.labelling.session import Listing, Session
from fieldmark.labelling.sources import (
    GivenRow,
    as_sources,
    list_photos,
    read_given,
    read_rows,
    tables,
)
from fieldmark.labelling.store import GIVEN, Store
from fieldmark.progress import logger
from fieldmark.runs.files import check_outside, user_path
from fieldmark.runs.protected import keep_as_old


def open_session(
    photos: Any,
    out: Path,
    *,
    classes: Any,
    labels: Any,
    encoder: Mapping[str, Any],
    boxes: str | PathLike[str] | None,
    by: str | None,
    device: str,
    seed: int,
) -> Session:
    """All that can be refused is read before the first label is stored."""
    if by not in (None, "photo", "group"):
        raise FieldmarkError(f"by must be 'photo' or 'group', not {by!r}.")
    if type(seed) is not int or not 0 <= seed < 2**32:
        raise FieldmarkError(f"seed must be a whole number from 0 to {2**32 - 1:,}, not {seed!r}.")
    sources = [_absolute(source) for source in as_sources(photos)]
    if isinstance(labels, str | PathLike) and _is_own(user_path(labels), out):
        labels = None  # it is read in any case
    _check_apart(out, sources, labels)
    descriptions = {class_name(name): text for name, text in read_classes(classes).items()}

    with _opened(out) as database:
        lock, store = RLock(), Store(database)
        by = by or database.setting("by")
        if boxes not in (None, "", "auto", "off"):
            boxes = user_path(boxes).absolute()
        box_file = str(boxes) if boxes else database.setting("boxes")
        listed = list_photos(sources, box_file)
        given = read_given(sources, labels, use_boxes=box_file != "off")
        # Labels that no step accounts for are a person's own, or have outlived their database.
        own = out / table.FILE
        inherited = read_rows(own) if not store.step and own.is_file() else []
        pretrained = Pretrained(
            encoder, database.setting("encoder", {}), bool(descriptions), device
        )

        known = KnownPhotos(database, lock, [each.parent.resolve() for each in tables(sources)])
        if inherited:
            take_edits(store, known, inherited, 0, {}, own)
        if given.rows:
            # First, so that an edited photo does not pass for a new one that the table may label.
            known.find([n for n, answer in store.answers.items() if answer.is_decided], listed)
            take_given(store, known, given.rows, listed)
        descriptions = _add_classes(store, pretrained, descriptions)
        pretrained.read_names(descriptions)
        with database.transaction():
            database.remember("by", by)
            database.remember("boxes", box_file)
            database.remember("descriptions", descriptions)
            database.remember("encoder", {k: v for k, v in pretrained.options.items() if v})
        listing = Listing(sources, box_file, by, _review_keys(known, given.to_review, listed))
        session = Session(lock, store, known, pretrained, listing, seed, device)
        if inherited:
            keep_as_old(own)
        session.start(listed)
        _describe(session, listed)
        _hint(sources, given.rows, listed)
        return session


def _absolute(source: Path | PhotoRef) -> Path | PhotoRef:
    if isinstance(source, PhotoRef):
        return replace(source, path=source.path.absolute())
    return source.absolute()


def _is_own(path: Path, out: Path) -> bool:
    return path.resolve() in (out.resolve(), out.resolve() / table.FILE) and path.exists()


def _check_apart(out: Path, sources: list[Path | PhotoRef], labels: Any) -> None:
    for source in [*sources, labels]:
        if isinstance(source, str | PathLike):
            check_outside(out, path := user_path(source))
            if path.name == table.FILE and _is_own(path, out):
                raise FieldmarkError(
                    f"{path} is where the labels are written, so it cannot list the photos too. "
                    "Give their folder, or give --out another one."
                )


@contextmanager
def _opened(out: Path) -> Iterator[LabelDatabase]:
    """After a failure, close the database, and remove it and its folders if they are new."""
    database, is_new = None, False
    made = [folder for folder in (out, *out.parents) if not folder.is_dir()]
    try:
        database = LabelDatabase(out)
        is_new = database.setting("id") is None
        yield database
    except BaseException:
        if database:
            database.close()
        with suppress(OSError):
            if is_new or not (out / FILE).stat().st_size:
                (out / FILE).unlink()
        with suppress(OSError):
            for folder in made:
                folder.rmdir()
        raise


def _add_classes(store: Store, pretrained: Pretrained, listed: Mapping[str, str]) -> dict[str, str]:
    """Add the model's classes and those listed, and return all descriptions given so far."""
    history = store.history
    of_model = [class_name(name) for name in pretrained.model.classes] if pretrained.model else []
    listed = match_labels(listed, {*history.ids, *history.former, *of_model})
    if new := [name for name in (*of_model, *listed) if history.find_given(name) is None]:
        store.add_classes(new, GIVEN)
    return {**store.database.setting("descriptions", {}), **listed}


def _review_keys(
    photos: KnownPhotos, to_review: list[PhotoRef], listed: list[Place]
) -> set[tuple[str, Box | None]]:
    """A listed photo is known by its path. Any other, such as a sorted copy, by its content."""
    paths, places = {place.path for place in listed}, places_of(to_review)
    others = [place for place in places if place.path not in paths]
    photos.digests.read(others, "Reading the photos for review")
    return {(photos.digests.get(place) or place.path, place.photo.box) for place in places}


def _hint(sources: list[Path | PhotoRef], rows: list[GivenRow], listed: list[Place]) -> None:
    """Name the argument that was probably meant."""
    for source in sources if not rows else ():
        if isinstance(source, Path) and (file := source / table.FILE).is_file():
            logger.warning(f"Note: {file} is not read. To start from it, give it as --labels.")
    if any(row.photo.box for row in rows) and not any(place.photo.box for place in listed):
        logger.warning(
            "Note: the labels are of boxes, but the photos are asked about whole. To label boxes "
            "only, give their file as --boxes too."
        )


def _describe(session: Session, listed: list[Place]) -> None:
    with session.lock:
        items, names = session.items, list(session.store.classes.values())
        total, labelled = len(items), int((session.store.codes(items.ids) > 0).sum())
        is_grouped = any(name for name, _ in items.pending.values())
        is_grouped |= any(item.group for item in items.by_id.values())
    noun = "group" if is_grouped else "box" if any(p.photo.box for p in listed) else "photo"
    options = session.encoding.options
    source = options.get("backbone") or options["model"] or "the model"
    logger.info(f"Found {pluralise(total, noun)}, {labelled:,} labelled. Encoding with {source}.")
    if names:
        logger.info(describe_classes(names))
    for note in case_notes(set(names)):
        logger.warning(f"Note: {note}")
