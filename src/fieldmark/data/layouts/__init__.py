"""Recognises how a data set is laid out, and reads it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from os import PathLike
from pathlib import Path

from fieldmark.data.dataset import Dataset
from fieldmark.data.duplicates import group_boxes
from fieldmark.data.files import SORTED_RECORD, has_photos, subfolders
from fieldmark.data.layouts import catalogue, folders, label_files, lists, table, yolo
from fieldmark.data.layouts.derived import group_versions
from fieldmark.data.layouts.folder_names import unlikely_classes
from fieldmark.data.layouts.in_memory import Data, as_path, is_several
from fieldmark.data.layouts.label_files import LabelFile
from fieldmark.data.layouts.notes import case_notes, placeholder_notes
from fieldmark.data.layouts.photo_lists import box_notes, with_boxes_from
from fieldmark.data.layouts.table_file import TableFile, open_table
from fieldmark.data.names import left_out_note
from fieldmark.errors import FieldmarkError, truncate_list

__all__ = ["Data", "read_dataset"]

_Chosen = dict[str, str | None]  # the user's names for the image and label columns
_TO_LEAVE_OUT = {
    "table": "empty their label cells",
    "class folders": "move their folder away",
    "Label Studio": "delete their choices",
    **dict.fromkeys(("COCO", "YOLO", "FiftyOne", "MegaDetector"), "delete their entries"),
}


def read_dataset(
    path: Data,
    image_column: str | None = None,
    label_column: str | None = None,
    *,
    images: str | PathLike[str] | None = None,
    class_level: str | None = None,
    boxes: str | PathLike[str] | None = None,
    groups_versions: bool = True,
) -> Dataset:
    """List DATA's labelled photos, sorted by path. Only those with boxes are opened.

    `images` is the folder of a table's photos. `class_level`, top or leaf, says that folders are
    the classes, and which. `boxes` is "auto" for DATA's own, "off", or a file of boxes.
    `groups_versions` keeps a photo with its augmented versions.
    """
    if is_several(path):
        layout = {"image_column": image_column, "label_column": label_column, "images": images}
        return read_dataset(as_path(path, None, class_level=class_level, boxes=boxes, **layout))
    chosen, path = {"image": image_column, "label": label_column}, as_path(path)
    try:
        folder = Path(images).expanduser().absolute() if images else None
        use_boxes = boxes in (None, "auto")
        dataset = _read(path.expanduser().absolute(), chosen, folder, class_level, use_boxes)
    except OSError as error:
        raise FieldmarkError(
            f"Cannot read {error.filename or path}: {error.strerror}. "
            "Check the path and its permissions."
        ) from error
    if boxes and boxes not in ("auto", "off"):
        dataset = with_boxes_from(dataset, Path(boxes).expanduser())
    labels, has_boxes = _labels(dataset), any(sample.box for sample in dataset.samples)
    order = attrgetter("path", "key") if has_boxes else attrgetter("path")
    dataset = replace(dataset, samples=tuple(sorted(dataset.samples, key=order)))
    notes = case_notes(labels)
    if dataset.layout == "class folders" and (dataset.root / SORTED_RECORD).exists():
        notes.append(
            "A sort filled these folders, so any of a model's guesses that nobody has checked "
            "count as labels here. A labelling's labels.csv has people's labels alone."
        )
    if remedy := _TO_LEAVE_OUT.get(dataset.layout):  # a benchmark is read as it is published
        dataset = group_versions(dataset) if groups_versions else dataset
        notes += placeholder_notes(labels, remedy)
    if has_boxes:
        dataset = replace(dataset, samples=group_boxes(dataset.samples))
        notes += box_notes(dataset.samples)
    return replace(dataset, notes=(*dataset.notes, *notes))


def _read(
    path: Path, chosen: _Chosen, images: Path | None, class_level: str | None, use_boxes: bool
) -> Dataset:
    _check_arguments(path, chosen, images, class_level)
    if not path.is_dir():
        if not any(chosen.values()) and (listed := _read_list(path, images)):
            return listed
        opened = label_files.open_label_file(path, chosen, use_boxes=use_boxes)
        is_alone = opened.layout == yolo.LAYOUT or opened.is_labelling
        notes = [] if is_alone else label_files.sibling_notes(path)
        return table.read([opened], path.parent, images, notes)
    if not class_level and (file := table.find(path)):
        notes = label_files.unread_notes([f for f in label_files.find(path, 1) if f.path != file])
        try:
            opened = open_table(file, chosen, use_boxes=use_boxes)
        except FieldmarkError as error:  # it may only give the names of numbered folders
            if sum(has_photos(path / name) for name in subfolders(path)) < 2:
                raise
            hint = "If the folders are the classes, add --class-level top."
            raise FieldmarkError(f"{error} {hint}") from error
        return table.read([opened], path, images, [] if opened.is_labelling else notes)
    if not (images or any(chosen.values())) and (benchmark := catalogue.read_folder(path)):
        if class_level:
            raise FieldmarkError(
                f"{path} is a benchmark, whose own files name the classes. Drop --class-level."
            )
        return benchmark
    if not (class_level or any(chosen.values())) and (file := lists.find(path)):
        return lists.read(file, images)
    found = _Found(path, list(label_files.find(path, 2)), chosen, use_boxes)
    if not (images or any(chosen.values())):
        return _read_folders(found, class_level)
    if tables := found.choose():
        return found.read(tables, images)
    cause = (
        f"{path} holds no labels.csv, nor one other table that fits, so image_column, label_column "
        "and --images do not apply. Give the table itself, or drop those settings."
    )
    raise FieldmarkError(" ".join([cause, *label_files.unread_notes(found.files)]))


@dataclass(frozen=True)
class _Found:
    """The label files in a folder, none of which the user named."""

    root: Path
    files: Sequence[LabelFile]
    chosen: _Chosen
    use_boxes: bool

    def choose(self) -> list[TableFile]:
        return label_files.choose(self.root, self.files, self.chosen, self.use_boxes)

    def read(self, tables: Sequence[TableFile], images: Path | None = None) -> Dataset:
        """Read these, and say which they are, and what that leaves out."""
        root, paths = self.root, {each.file for each in tables}
        read = [
            each.file.relative_to(root).as_posix() + (f" as {each.split}" if each.split else "")
            for each in tables
        ]
        unread = [file for file in self.files if file.path not in paths]
        if tables[0].layout == yolo.LAYOUT:
            unread = [file for file in unread if file.path.suffix.lower() != ".txt"]
        notes = [f"Read {truncate_list(read, 8)}.", *label_files.unread_notes(unread)]
        dataset = table.read(tables, root, images, notes)
        used = {sample.path.partition("/")[0] for sample in dataset.samples}
        others = [name for name in subfolders(root) if name not in used and dataset.root == root]
        unused = [name for name in others if has_photos(root / name)]
        notes = left_out_note(unused, "folder", "with no labelled photo")
        return replace(dataset, notes=(*dataset.notes, *notes))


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


def _read_folders(found: _Found, class_level: str | None) -> Dataset:
    """Read class folders, unless they cannot be the whole truth and a label file says more."""
    files = found.files
    try:
        dataset = folders.read(found.root, class_level)
    except FieldmarkError as error:
        if not class_level and (tables := found.choose()):
            return found.read(tables)
        raise FieldmarkError(" ".join([str(error), *label_files.unread_notes(files)])) from error
    if not class_level and files and (listed := _overriding_tables(dataset, found)):
        return listed
    return replace(dataset, notes=(*label_files.unread_notes(files), *dataset.notes))


def _overriding_tables(dataset: Dataset, found: _Found) -> Dataset | None:
    """The tables' reading, if it has the classes or the splits that the folders lack."""
    root, files, labels = dataset.root, found.files, _labels(dataset)
    unlikely = unlikely_classes(labels)
    are_no_classes = len(unlikely) == len(labels)
    lacks_classes = are_no_classes or len(labels) == 1
    lacks_splits = not _holds_out(dataset) and any(f.split in ("val", "test") for f in files)
    tables = found.choose() if lacks_classes or lacks_splits else []
    if len(tables) > 1 or (tables and lacks_classes):
        try:
            listed = found.read(tables)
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


def _labels(dataset: Dataset) -> set[str]:
    return {sample.label for sample in dataset.samples}


def _holds_out(dataset: Dataset) -> bool:
    return any(sample.split != "train" for sample in dataset.samples)
