"""Recognises how a data set is laid out, and reads it."""

from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from fieldmark.data.dataset import Dataset
from fieldmark.data.layouts import catalogue, folders, lists, table
from fieldmark.data.names import natural_key
from fieldmark.errors import FieldmarkError, truncate_list


def read_dataset(
    path: str | Path, image_column: str | None = None, label_column: str | None = None
) -> Dataset:
    """List the labelled photos in a folder or a table, sorted by path, without opening any."""
    try:
        dataset = _read(Path(path).expanduser().absolute(), image_column, label_column)
    except OSError as error:
        raise FieldmarkError(
            f"Cannot read {error.filename or path}: {error.strerror}. "
            "Check the path and its permissions."
        ) from error
    samples = tuple(sorted(dataset.samples, key=attrgetter("path")))
    return replace(dataset, samples=samples, notes=(*dataset.notes, *_case_notes(dataset)))


def _read(path: Path, image_column: str | None, label_column: str | None) -> Dataset:
    if not path.exists():
        raise FieldmarkError(f"{path} does not exist. Give a folder of photos or a table.")
    if not path.is_dir():
        listed = None if image_column or label_column else _read_list(path)
        return listed or table.read(path, image_column, label_column)
    if tables := table.find(path):
        dataset = table.read(tables[0], image_column, label_column)
        unread = [f"Read {tables[0].name}, not {other.name}." for other in tables[1:]]
        return replace(dataset, notes=(*unread, *dataset.notes))
    if image_column or label_column:
        raise FieldmarkError(
            f"{path} holds no labels.csv, so image_column and label_column do not apply. "
            "Give the table itself, or drop those settings."
        )
    if benchmark := catalogue.read_folder(path):
        return benchmark
    if file := lists.find(path):
        return lists.read(file)
    return folders.read(path)


def _read_list(file: Path) -> Dataset | None:
    return catalogue.read_list(file) or (lists.read(file) if lists.is_list(file) else None)


def _case_notes(dataset: Dataset) -> list[str]:
    spellings: dict[str, list[str]] = {}
    for label in sorted({sample.label for sample in dataset.samples}, key=natural_key):
        spellings.setdefault(label.casefold(), []).append(f"'{label}'")
    clashes = [" / ".join(labels) for labels in spellings.values() if len(labels) > 1]
    if not clashes:
        return []
    return [
        f"Labels that differ only in letter case are separate classes: {truncate_list(clashes)}."
    ]
