"""Sorts a labelling's photos: by people's labels, then an audit's guesses, then the model's."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from fieldmark import progress
from fieldmark.archive.outputs import place_photos
from fieldmark.archive.sorting import REVIEW, UNDETECTED, SortedFolder, class_folders
from fieldmark.data.boxes import Box, PhotoRef
from fieldmark.data.names import pluralise
from fieldmark.errors import FieldmarkError
from fieldmark.inference.model import load
from fieldmark.inference.spreadsheet import COLUMNS, KIND, Cell, table_writer
from fieldmark.labelling.audit_results import percent_up
from fieldmark.labelling.finishing import trained_run
from fieldmark.labelling.learner import NONE
from fieldmark.labelling.session import Rest, Session
from fieldmark.progress import logger
from fieldmark.runs.protected import keep_if_edited

SORTED, PREDICTIONS = "sorted", "predictions.csv"
NONE_OF_THESE = f"{REVIEW}/_none_of_these"
DEFAULT_MAX_ERROR = 0.05
_POLL_SECONDS = 0.2


@dataclass(frozen=True, kw_only=True)
class LabellingSummary:
    """Where `Labelling.sort` put the photos. A group counts once, and so do exact copies.

    Attributes:
        folder: The folder of class folders.
        labelled: Those sorted by a person's label.
        audited: Those sorted by a guess that an audit covers.
        error: At most this share of those guesses is wrong, at the audit's confidence; or None.
        predicted: Those that the trained model accepted. No audit has measured their error.
        none: Those answered with "none of these", which are in `_review/_none_of_these`.
        to_review: The others, which are in `_review`.
        unreadable: The photos that could not be read, and were not sorted.
        max_error: The error that was asked for.

    Example:
        >>> summary = labelling.sort(max_error=0.02)
        >>> summary.audited, summary.error, summary.to_review
    """

    folder: Path
    labelled: int
    audited: int
    error: float | None
    predicted: int
    none: int
    to_review: int
    unreadable: int
    max_error: float

    def __str__(self) -> str:
        lines = [f"Sorted into {self.folder}:", f"{self.labelled:,} by people's labels."]
        if self.error is not None:
            lines.append(
                f"{self.audited:,} by audited guesses. With 90% confidence, at most "
                f"{percent_up(self.error)} of those are wrong."
            )
        if self.predicted:
            lines.append(
                f"{self.predicted:,} by the trained model, whose threshold was set for "
                f"{100 * self.max_error:g}% wrong on held-out photos. No audit has measured these."
            )
        if self.none:
            lines.append(f"{self.none:,} of none of the classes, in {NONE_OF_THESE}.")
        lines.append(f"{self.to_review:,} to review, in {REVIEW}.")
        if self.unreadable:
            lines.append(f"{pluralise(self.unreadable, 'photo')} could not be read.")
        return "\n  ".join(lines)


class _Verdict(NamedTuple):
    """An item's label, and what speaks for it."""

    basis: Literal["labelled", "none", "audited", "predicted", "to_review"]
    label: str = ""
    confidence: float | None = None


class _Unit(NamedTuple):
    """An item as it was when the sort began."""

    photos: tuple[PhotoRef, ...]
    copies: tuple[PhotoRef, ...]
    group: str | None


def sort_labelling(
    session: Session, out: Path | None, link: bool, max_error: float | None
) -> LabellingSummary:
    """Write predictions.csv and the folders. Answers that come meanwhile wait for the next sort."""
    out = out or session.out / SORTED
    if out.is_file() or session.out.resolve().is_relative_to(out.resolve()):
        raise FieldmarkError(f"{out} is a file, or holds the labels. Sort into another folder.")
    session.relist()
    session.check_apart(out, "`out`")
    _wait_for_encoding(session)
    rest = session.rest()
    with session.lock:
        items, history, last = session.items, session.store.history, session.audits.result()
        max_error = max_error or (last and last.max_error) or DEFAULT_MAX_ERROR
        units = {n: _Unit(each.photos, each.copies, each.group) for n, each in items.by_id.items()}
        guesses, audit = session.audits.accepted(max_error)
        verdicts, unreadable = _verdicts(session, rest, guesses), dict(items.unreadable)
    if audit is None:
        logger.warning(f"Note: no audit shows an error of at most {100 * max_error:g}%.")

    with closing(SortedFolder(out, link)) as folder:
        left = {n: units[n].photos for n, each in verdicts.items() if each.basis == "to_review"}
        if left and (run := trained_run(session)):
            for number, name, confidence in _accepted_by(run[0], left, max_error, session.device):
                if (code := history.find(name, since=run[1])) is not None:
                    verdicts[number] = _Verdict("predicted", history.names[code], confidence)
        _write_table(session.out / PREDICTIONS, units, verdicts, unreadable)
        with session.lock:
            session.store.set_aside(n for n, each in verdicts.items() if each.basis == "to_review")
        place_photos(folder, _folders(units, verdicts, [*history.ids]))

    counts = Counter(verdict.basis for verdict in verdicts.values())
    summary = LabellingSummary(
        folder=out,
        labelled=counts["labelled"],
        audited=counts["audited"],
        error=None if audit is None else audit.error,
        predicted=counts["predicted"],
        none=counts["none"],
        to_review=counts["to_review"],
        unreadable=len(unreadable),
        max_error=max_error,
    )
    logger.info(str(summary))
    return summary


def _verdicts(session: Session, rest: Rest, audited: dict[int, int]) -> dict[int, _Verdict]:
    """For each item, before the trained model is asked. The caller holds the lock."""
    names, ids, waiting = session.store.classes, session.items.ids, session.audits.waiting()
    suggested = {
        number: _Verdict("to_review", names[guess], confidence)
        for number, guess, confidence in zip(*(each.tolist() for each in rest), strict=True)
        if guess in names and number not in waiting
    }

    def verdict(number: int, code: int) -> _Verdict:
        if code > 0:
            return _Verdict("labelled", names[code])
        if code == NONE:
            return _Verdict("none")
        if number in audited:
            return _Verdict("audited", names[audited[number]])
        return suggested.get(number, _Verdict("to_review"))

    codes = session.store.codes(ids).tolist()
    return {n: verdict(n, code) for n, code in zip(ids.tolist(), codes, strict=True)}


def _wait_for_encoding(session: Session) -> None:
    encoding, done = session.encoding, 0
    with progress.bar("Encoding", len(session.items)) as advance:
        while not encoding.is_done:
            session.wait(timeout=_POLL_SECONDS)
            before, done = done, len(encoding.row_of)
            advance(done - before)


def _accepted_by(
    run: Path, items: dict[int, tuple[PhotoRef, ...]], max_error: float, device: str
) -> Iterator[tuple[int, str, float]]:
    """Each item that the model accepts, with its label and confidence."""
    model = load(run, device=device, max_error=max_error)
    if model.rule.threshold == math.inf:
        logger.warning(
            f"Note: the trained model sorts nothing, since its held-out photos do not show an "
            f"error of at most {100 * max_error:g}%. Only photos that were not chosen can, such as "
            "those of an audit without a goal."
        )
        return
    photos = (photo for each in items.values() for photo in each)
    outputs = model.outputs(photos)
    with progress.bar("Labelling with the model", len(items)) as advance:
        for number, own in items.items():
            scores = [
                model.bundle.scores(*result, photo.undetected)
                for photo, (_, result) in zip(own, islice(outputs, len(own)), strict=True)
                if not isinstance(result, FieldmarkError)
            ]
            if scores and (answer := model.rule.answer(scores, top=1)).accepted:
                yield number, answer.label, answer.confidence
            advance(1)


def _write_table(
    path: Path, units: dict[int, _Unit], verdicts: dict[int, _Verdict], unreadable: dict[str, str]
) -> None:
    """With the columns of `predict --csv`, by which other commands know it to hold guesses."""
    rows: list[dict[str, Cell]] = [{"path": p, "error": why} for p, why in unreadable.items()]
    for number, unit in units.items():
        basis, label, confidence = verdicts[number]
        cells: dict[str, Cell] = {
            "label": label,
            "confidence": "" if confidence is None else round(confidence, 6),
            "unknown": str(basis == "none").lower(),
            "accepted": str(basis != "to_review").lower(),
            "source": "person" if basis in ("labelled", "none") else "model",
            "audited": str(basis == "audited").lower(),
            "group": unit.group or "",
        }
        for photo in (*unit.photos, *unit.copies):
            corners = dict(zip(Box._fields, photo.box or (), strict=False))
            rows.append({"path": str(photo.path), **cells, **corners})
    optional = [
        name for name in (*Box._fields, "group") if any(row.get(name, "") != "" for row in rows)
    ]
    columns = (*COLUMNS, "accepted", "source", "audited", *optional)
    keep_if_edited(path, KIND)
    with table_writer(path, KIND) as write:
        write(columns)
        for row in sorted(rows, key=lambda row: str(row["path"])):
            write([row.get(name, "") for name in columns])


def _folders(
    units: dict[int, _Unit], verdicts: dict[int, _Verdict], classes: Sequence[str]
) -> Iterator[tuple[Path, list[str]]]:
    """Each file with its folders: one for each of its boxes."""
    names, files = class_folders(classes), defaultdict(list)
    for number, unit in units.items():
        basis, label, _ = verdicts[number]
        if basis == "to_review":
            folder = UNDETECTED if all(photo.undetected for photo in unit.photos) else REVIEW
        else:
            folder = NONE_OF_THESE if basis == "none" else names[label]
        for photo in (*unit.photos, *unit.copies):
            files[photo.path].append(folder)
    with progress.bar("Sorting", len(files)) as advance:
        for path in sorted(files):
            yield path, files[path]
            advance(1)
