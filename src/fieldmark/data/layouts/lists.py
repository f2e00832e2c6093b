"""Text files with a `path label` line for each photo."""

import re
from collections.abc import Iterator
from pathlib import Path

from fieldmark.data.dataset import Dataset, Sample, Split
from fieldmark.data.files import is_photo
from fieldmark.data.layouts.text import check_text, read_lines
from fieldmark.data.names import SPLIT_NAMES, normalise_label, pluralise
from fieldmark.errors import FieldmarkError, truncate_list

_USUAL = ("image_list/train_100.txt", "image_list/train.txt", "train.txt")
_NAME = re.compile(rf"(.*[_-])?({'|'.join(SPLIT_NAMES)})([_-]\d+)?\.txt", re.IGNORECASE)
_REMEDY = "Write a photo's path, a space and a label without spaces on each line."


def find(folder: Path) -> Path | None:
    return next((folder / name for name in _USUAL if is_list(folder / name)), None)


def is_list(file: Path) -> bool:
    """Whether the first line is a photo and a label, where a table would have its header."""
    if file.suffix.lower() != ".txt" or not file.is_file():
        return False
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        first = lines.read(10_000).strip().partition("\n")[0].rsplit(maxsplit=1)
    return len(first) == 2 and is_photo(first[0])


def read_entries(file: Path, remedy: str = _REMEDY) -> Iterator[tuple[int, str, str]]:
    """Each line's number, path and label. A path may hold spaces."""
    check_text(file)
    for number, line in enumerate(read_lines(file), start=1):
        if not (fields := line.strip().rsplit(maxsplit=1)):
            continue
        if len(fields) < 2 or not is_photo(fields[0]):
            raise FieldmarkError(f"{file}, line {number}: expected a photo and a label. {remedy}")
        yield number, fields[0].replace("\\", "/").removeprefix("./"), normalise_label(fields[1])


def read(file: Path, images: Path | None = None) -> Dataset:
    lists = _with_siblings(file)
    found: dict[str, tuple[Sample, str]] = {}
    for each, split in lists.items():
        for number, path, label in read_entries(each):
            sample, place = Sample(path, label, split), f"{each.name} line {number}"
            first, first_place = found.setdefault(path, (sample, place))
            if first != sample:
                raise FieldmarkError(
                    f"{file.parent}: {path} has two labels or two splits, in {first_place} and "
                    f"{place}. Keep one line for each photo."
                )
    absent = {
        root: [
            f"{path} ({place})" for path, (_, place) in found.items() if not (root / path).is_file()
        ]
        for root in ([images] if images else [file.parent, file.parent.parent])
    }
    root = min(absent, key=lambda root: len(absent[root]))
    if absent[root]:
        raise FieldmarkError(
            f"{root} lacks {pluralise(len(absent[root]), 'listed photo')}: "
            f"{truncate_list(absent[root], 3)}. Paths are relative to the list's folder or the one "
            "above it. Give another folder with --images DIR, correct them, or delete the lines."
        )
    note = f"Read {', '.join(f'{each.name} as {split}' for each, split in lists.items())}."
    return Dataset("list", root, tuple(sample for sample, _ in found.values()), (note,))


def _with_siblings(file: Path) -> dict[Path, Split]:
    """The list's split and, for a training list, the validation and test lists beside it."""
    match = _NAME.fullmatch(file.name)
    lists = {file: SPLIT_NAMES[match[2].lower()] if match else "train"}
    if match and lists[file] == "train":
        prefix = (match[1] or "").lower()
        wanted = {f"{prefix}{n}.txt": split for n, split in SPLIT_NAMES.items() if split != "train"}
        siblings = sorted(file.parent.iterdir())
        lists |= {each: wanted[name] for each in siblings if (name := each.name.lower()) in wanted}
    return lists
