"""DATA from a notebook, written as a table, so that a run can resume and name its photos."""

import csv
import hashlib
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from os import PathLike
from pathlib import Path
from typing import Any

from fieldmark.data.boxes import Box, PhotoRef
from fieldmark.data.files import unpacked_folder
from fieldmark.data.layouts.columns import RELATIVE_TO, SAMPLING
from fieldmark.data.layouts.formulas import escape_formula
from fieldmark.data.layouts.records import Record, Unpacker, as_cells, with_class_names, write_once
from fieldmark.data.photos import is_in_memory
from fieldmark.errors import FieldmarkError
from fieldmark.progress import logger

# A path, a DataFrame, (photo, label) pairs, a torchvision or Hugging Face data set, or a list of
# those. A DataFrame iterates, so pandas need not be imported to say this.
Data = str | PathLike[str] | Iterable[Any]

_FORMS = (
    "DATA is a path, a DataFrame with the columns image and label, (photo, label) pairs, or a "
    "list of those."
)


def as_path(data: Data, folder: Path | None = None, **layout: Any) -> Path:
    """DATA as a path. What is not one yet is written into `folder`, by default in the cache.

    Equal data gives the same table. Of several sources, each is read with `layout`, which are
    arguments of `read_dataset`.
    """
    if isinstance(data, str | PathLike):
        return Path(data)
    folder = (folder or unpacked_folder()).absolute()
    unpacker = Unpacker(folder)
    records = _merged(data, folder, layout) if is_several(data) else _records(data)
    header, rows = as_cells(records, unpacker)
    if not rows:
        raise FieldmarkError(f"The data holds no photos. {_FORMS}")
    if RELATIVE_TO not in header:
        header.append(RELATIVE_TO)
        for row in rows:
            row.append("." if any(map(unpacker.holds, row)) else str(Path.cwd()))
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerows(map(escape_formula, row) for row in (header, *rows))
    content = text.getvalue().encode(errors="backslashreplace")
    table = folder / f"table-{hashlib.sha256(content).hexdigest()[:12]}.csv"
    write_once(table, content)
    return table


def is_several(data: Any) -> bool:
    """Whether DATA is a list of sources, and not a list of rows."""
    return isinstance(data, list | tuple) and bool(data) and not any(map(_is_row, data))


def is_frame(data: Any) -> bool:
    return hasattr(data, "itertuples")


def _is_row(item: Any) -> bool:
    if isinstance(item, list | tuple) and len(item) == 2:
        return isinstance(item[0], str | PathLike | PhotoRef) or is_in_memory(item[0])
    return isinstance(item, Mapping) or is_in_memory(item)


def _records(data: Any) -> Iterator[Record]:
    if is_frame(data):
        if not data.columns.is_unique:
            raise FieldmarkError("Two columns of the DataFrame have one name. Rename one.")
        filled = data.astype(object).where(data.notna(), None)
        for values in filled.itertuples(index=False, name=None):
            record = dict(zip(data.columns, values, strict=True))
            if "box" in record and {"candidates", "embedding"} & record.keys():  # a frame of ours
                corners = record.pop("box")
                record.update(zip_longest(Box._fields, () if corners is None else corners))
            yield record
        return
    if isinstance(data, Mapping) or is_in_memory(data):
        raise FieldmarkError(f"{_FORMS} It is not {type(data).__name__}.")
    items, classes = _items(data)
    features = getattr(data, "features", None) or {}  # of a Hugging Face data set
    names = {key: each.names for key, each in features.items() if hasattr(each, "names")}
    for number, item in enumerate(items):
        if isinstance(item, Mapping):
            yield with_class_names(item, names)
        elif isinstance(item, list | tuple) and _is_row(item):
            yield with_class_names(_pair(number, *item), {"label": classes} if classes else {})
        else:
            raise FieldmarkError(f"Item {number} is no (photo, label) pair. {_FORMS}")


def _items(data: Any) -> tuple[Iterable[Any], Sequence[str]]:
    """The items, and the names of a torchvision data set's class numbers."""
    if hasattr(data, "indices") and hasattr(data, "dataset"):  # torch's Subset
        items, classes = _items(data.dataset)
        whole = items if isinstance(items, Sequence) else data.dataset
        return [whole[int(index)] for index in data.indices], classes
    classes = getattr(data, "classes", ())
    if classes and hasattr(data, "samples"):  # ImageFolder: its files, without its transforms
        return data.samples, classes
    if isinstance(data, Iterable):
        return data, classes
    if hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        return map(data.__getitem__, range(len(data))), classes
    raise FieldmarkError(f"{_FORMS} It is not {type(data).__name__}.")


def _pair(number: int, photo: Any, label: Any) -> Record:
    label = label.item() if getattr(label, "ndim", None) == 0 else label
    if isinstance(label, Iterable) and not isinstance(label, str):
        raise FieldmarkError(f"The label of pair {number} is not one name or number. Give one.")
    if isinstance(photo, PhotoRef):
        return {"image": photo.path, "label": label, **_optional(photo.group, photo.box)}
    return {"image": photo, "label": label}


def _optional(group: str | None, box: Box | None) -> Record:
    return ({"group": group} if group else {}) | (box._asdict() if box else {})


def _merged(sources: Any, folder: Path, layout: Mapping[str, Any]) -> Iterator[Record]:
    from fieldmark.data.layouts import read_dataset  # which calls `as_path`

    datasets = []
    for number, source in enumerate(sources, start=1):
        path = as_path(source, folder).expanduser()
        if path.is_dir() and folder.resolve().is_relative_to(path.resolve()):
            raise FieldmarkError(
                f"{folder.parent} lies inside the data folder {path}, which fieldmark never writes "
                "to. Give `out` a place outside it."
            )
        unsuited = ("image_column", "label_column", "images") if path.is_dir() else ("class_level",)
        options = {key: value for key, value in layout.items() if key not in unsuited}
        datasets.append(dataset := read_dataset(path, **options))
        logger.info(f"Source {number}: {dataset.layout}, {len(dataset.samples):,} photos.")
        for note in dataset.notes:
            logger.warning(f"Note on source {number}: {note}")
    splits = [{sample.split for sample in each.samples} for each in datasets]
    if 0 < sum("val" in each for each in splits) < len(splits):
        logger.warning("Note: only the sources with a validation split supply validation photos.")
    has_splits = set().union(*splits) != {"train"}
    for dataset in datasets:
        root = "." if dataset.root == folder else dataset.root
        for sample in dataset.samples:
            row = {"image": sample.path, "label": sample.label, RELATIVE_TO: root}
            row |= {"split": sample.split} if has_splits else {}
            row |= {SAMPLING: sample.sampling} if sample.sampling else {}
            yield {**row, **_optional(sample.group, sample.box)}
