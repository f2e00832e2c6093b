"""Recognises how a data set is laid out, and reads it."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from os import PathLike
from pathlib import Path

from fieldmark.data.dataset import Dataset
from fieldmark.data.files import has_photos, subfolders
from fieldmark.data.layouts import catalogue, folders, label_files, lists, table
from fieldmark.data.layouts.derived import group_versions
from fieldmark.data.layouts.folder_names import unlikely_classes
from fieldmark.data.layouts.label_files import LabelFile
from fieldmark.data.layouts.notes import case_notes, placeholder_notes
from fieldmark.data.layouts.table_file import TableFile, open_table
from fieldmark.data.names import left_out_note
from fieldmark.errors import FieldmarkError, truncate_list

_Chosen = dict[str, str | None]  # the user's names for the image and label columns
_TO_LEAVE_OUT = {"table": "empty their label cells", "class folders": "move their folder away"}


def read_dataset(
    path: str | Path,
    image_column: str | None = None,
    label_column: str | None = None,
    *,
    images: str | PathLike[str] | None = None,
    class_level: str | None = None,
    groups_versions: bool = True,
) -> Dataset:
    """List the labelled photos in a folder or a table, sorted by path, without opening any.

    `images` is the folder of a table's photos. `class_level`, top or leaf, says that folders are
    the classes, and which. `groups_versions` keeps a photo with its augmented versions.
    """
    chosen = {"image": image_column, "label": label_column}
    try:
        folder = Path(images).expanduser().absolute() if images else None
        dataset = _read(Path(path).expanduser().absolute(), chosen, folder, class_level)
    except OSError as error:
        raise FieldmarkError(
            f"Cannot read {error.filename or path}: {error.strerror}. "
            "Check the path and its permissions."
        ) from error
    labels = _labels(dataset)
    dataset = replace(dataset, samples=tuple(sorted(dataset.samples, key=attrgetter("path"))))
    notes = case_notes(labels)
    if remedy := _TO_LEAVE_OUT.get(dataset.layout):  # a benchmark is read as it is published
        dataset = group_versions(dataset) if groups_versions else dataset
        notes += placeholder_notes(labels, remedy)
    return replace(dataset, notes=(*dataset.notes, *notes))


def _read(path: Path, chosen: _Chosen, images: Path | None, class_level: str | None) -> Dataset:
    _check_arguments(path, chosen, images, class_level)
    if not path.is_dir():
        if not any(chosen.values()) and (listed := _read_list(path, images)):
            return listed
        return table.read(
            [open_table(path, chosen)], path.parent, images, label_files.sibling_notes(path)
        )
    if not class_level and (file := table.find(path)):
        unread = [each for each in label_files.find(path, 1) if each.path != file]
        return table.read(
            [open_table(file, chosen)], path, images, label_files.unread_notes(unread)
        )
    if not (images or any(chosen.values())) and (benchmark := catalogue.read_folder(path)):
        if class_level:
            raise FieldmarkError(
                f"{path} is a benchmark, whose own files name the classes. Drop --class-level."
            )
        return benchmark
    if not (class_level or any(chosen.values())) and (file := lists.find(path)):
        return lists.read(file, images)
    files = list(label_files.find(path, 2))
    if not (images or any(chosen.values())):
        return _read_folders(path, files, chosen, class_level)
    if tables := label_files.choose(files, chosen):
        return _read_found(path, tables, files, images)
    cause = (
        f"{path} holds no labels.csv, nor one other table that fits, so image_column, label_column "
        "and --images do not apply. Give the table itself, or drop those settings."
    )
    raise FieldmarkError(" ".join([cause, *label_files.unread_notes(files)]))


def _check_arguments(
    path: Path, chosen: _Chosen, images: Path | None, class_level: str | None
) -> None:
    if not path.exists():
        raise FieldmarkError(f"{path} does not exist. Give a folder of photos or a table.")
    if images and not images.is_dir():
        raise FieldmarkError(f"{images} is not a folder. Give --images the folder of the photos.")
    if class_level not in (None, "top", "leaf"):
        raise FieldmarkError(f"--class-level must be top or leaf, not '{class_level}'.")
    if class_level and (images or any(chosen.values()) or not path.is_dir()):
        raise FieldmarkError(
            "--class-level is for class folders, not for a table. Drop it, or give the folder "
            "without --images and without names of columns."
        )


def _read_list(file: Path, images: Path | None) -> Dataset | None:
    benchmark = None if images else catalogue.read_list(file)
    return benchmark or (lists.read(file, images) if lists.is_list(file) else None)


def _read_folders(
    root: Path, files: Sequence[LabelFile], chosen: _Chosen, class_level: str | None
) -> Dataset:
    """Read class folders, unless they cannot be the whole truth and a label file says more."""
    try:
        dataset = folders.read(root, class_level)
    except FieldmarkError as error:
        if not class_level and (tables := label_files.choose(files, chosen)):
            return _read_found(root, tables, files)
        raise FieldmarkError(" ".join([str(error), *label_files.unread_notes(files)])) from error
    if not class_level and files and (listed := _overriding_tables(dataset, files, chosen)):
        return listed
    return replace(dataset, notes=(*label_files.unread_notes(files), *dataset.notes))


def _overriding_tables(
    dataset: Dataset, files: Sequence[LabelFile], chosen: _Chosen
) -> Dataset | None:
    """The tables' reading, if it has the classes or the splits that the folders lack."""
    root, labels = dataset.root, _labels(dataset)
    unlikely = unlikely_classes(labels)
    are_no_classes = len(unlikely) == len(labels)
    lacks_classes = are_no_classes or len(labels) == 1
    lacks_splits = not _holds_out(dataset) and any(f.split in ("val", "test") for f in files)
    tables = label_files.choose(files, chosen) if lacks_classes or lacks_splits else []
    if len(tables) > 1 or (tables and lacks_classes):
        try:
            listed = _read_found(root, tables, files)
        except FieldmarkError:
            if are_no_classes:
                raise
            return None
        adds_classes = len(_labels(listed)) > 1 and _labels(listed) != labels
        return listed if adds_classes or (lacks_splits and _holds_out(listed)) else None
    if are_no_classes and any(label_files.names_photos(file, dataset.samples) for file in files):
        raise FieldmarkError(
            f"{root}: the folders {truncate_list(unlikely)} do not sound like classes, and the "
            f"labels seem to be in a file. {' '.join(label_files.unread_notes(files))} If the "
            "folders are the classes, add --class-level top."
        )
    return None


def _read_found(
    root: Path, tables: Sequence[TableFile], files: Sequence[LabelFile], images: Path | None = None
) -> Dataset:
    """Read tables that the user did not name, and say which, and what that leaves out."""
    names = {file.path: file.name for file in files}
    read = [names.pop(each.file) + (f" as {each.split}" if each.split else "") for each in tables]
    unread = label_files.unread_notes([file for file in files if file.path in names])
    dataset = table.read(tables, root, images, [f"Read {', '.join(read)}.", *unread])
    used = {sample.path.partition("/")[0] for sample in dataset.samples}
    others = [] if images else [name for name in subfolders(root) if name not in used]
    unused = [name for name in others if has_photos(root / name)]
    notes = left_out_note(unused, "folder", "with no labelled photo")
    return replace(dataset, notes=(*dataset.notes, *notes))


def _labels(dataset: Dataset) -> set[str]:
    return {sample.label for sample in dataset.samples}


def _holds_out(dataset: Dataset) -> bool:
    return any(sample.split != "train" for sample in dataset.samples)
