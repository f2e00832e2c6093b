"""A folder for each class, with or without train/, val/ and test/ above them."""

from dataclasses import dataclass, field
from pathlib import Path

from fieldmark.data.dataset import Dataset, Sample, Split
from fieldmark.data.files import Skipped, is_photo, listing, real, walk
from fieldmark.data.names import normalise_label, pluralise, split_named
from fieldmark.errors import FieldmarkError, truncate_list


@dataclass
class _LeftOut(Skipped):
    loose: list[str] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)

    def notes(self, root: Path) -> list[str]:
        kinds = [
            (self.loose, "unlabelled photo", "outside the class folders"),
            (self.empty, "folder", "with no photos"),
            (self.files, "file", "without a photo's extension"),
            (self.links, "link", "to a folder that is read anyway"),
        ]
        return [
            f"Left out {pluralise(len(paths), noun)} {why}: {_some_under(root, paths)}."
            for paths, noun, why in kinds
            if paths
        ]


def read(root: Path) -> Dataset:
    left_out = _LeftOut()
    classes, notes = _class_folders(root, left_out)
    fences = _distinct(list(classes))
    samples: list[Sample] = []
    if any(folder.parent != root for folder in classes):  # beside splits, a folder is no class
        hollow = []
    else:
        hollow = [Path(folder).name for folder in left_out.empty]
    for folder, split in classes.items():
        names = list(walk(folder, left_out, fences))
        prefix = folder.relative_to(root).as_posix()
        if not names:
            left_out.empty.append(str(folder))
            hollow.append(prefix)
            continue
        _refuse_splits_inside(folder, names)
        label = _label(folder)
        samples += (Sample(f"{prefix}/{name}", label, split) for name in names)
    notes += left_out.notes(root)
    if not samples:
        raise FieldmarkError(
            f"{root} has no class folders with photos in them. Put each class's photos in a "
            f"folder of its own, or list them in a table and give that. {' '.join(notes)}".strip()
        )
    return Dataset("class folders", root, tuple(samples), tuple(notes), empty=tuple(hollow))


def _class_folders(root: Path, left_out: _LeftOut) -> tuple[dict[Path, Split], list[str]]:
    """Each class folder with its split, and notes on how the top level was understood."""
    top = {folder: _has_photos(folder) for folder in _subfolders(root, left_out)}
    filled = [folder for folder, has_photos in top.items() if has_photos]
    left_out.empty += (str(folder) for folder, has_photos in top.items() if not has_photos)
    named = {folder: split for folder in filled if (split := split_named(folder.name))}
    others = [folder for folder in filled if folder not in named]
    notes = []

    if _are_splits(named, others):
        if others:
            notes.append(
                f"Left out {pluralise(len(others), 'folder')} beside the splits: "
                f"{truncate_list([folder.name for folder in others])}."
            )
        return {
            folder: split
            for parent, split in named.items()
            for folder in _subfolders(parent, left_out)
        }, notes

    for folder, split in named.items():
        # Beside one other folder, as in control/ and test/, it can only be meant as a class.
        if split == "test" and len(filled) > 2:
            filled.remove(folder)
            notes.append(
                f"Left out {folder.name}/ as "
                f"{pluralise(len(list(walk(folder))), 'unlabelled photo')}. If it is a class, move "
                "all the class folders into a folder called train."
            )
        else:
            notes.append(f"Read {folder.name}/ as a class, not as a split.")
    return dict.fromkeys(filled, "train"), notes


def _are_splits(named: dict[Path, Split], others: list[Path]) -> bool:
    """Whether the folders with a split's name are splits: a class may be called train, too."""
    inner = {folder: _LeftOut() for folder in named}
    classes = {
        folder: [sub for sub in _subfolders(folder, inner[folder]) if _has_photos(sub)]
        for folder in named
    }
    nested = [folder for folder in named if classes[folder]]
    if not others:
        return bool(nested) or len(named) > 1
    if len(nested) > 1 or (len(named) > 1 and any(named[folder] == "train" for folder in nested)):
        return True
    for folder in nested:
        repeats_a_class = {sub.name for sub in classes[folder]} & {other.name for other in others}
        if repeats_a_class or (len(classes[folder]) > 1 and not inner[folder].loose):
            raise FieldmarkError(
                f"{folder} could be a split or a class: it holds only folders, but stands beside "
                f"{truncate_list([other.name for other in others])}. Put all the training classes "
                "in one folder called train, and keep only val and test beside it."
            )
    return False


def _subfolders(parent: Path, left_out: _LeftOut) -> list[Path]:
    found = []
    for name, is_folder in listing(parent):
        path = parent / name
        if not is_folder:
            (left_out.loose if is_photo(name) else left_out.files).append(str(path))
        elif path.is_symlink() and real(parent).startswith(real(path)):
            left_out.links.append(str(path))
        else:
            found.append(path)
    return found


def _has_photos(folder: Path) -> bool:
    return any(walk(folder))


def _distinct(folders: list[Path]) -> list[str]:
    """The folders' real paths, which must differ."""
    first: dict[str, Path] = {}
    for folder in folders:
        twin = first.setdefault(real(folder), folder)
        if twin != folder:
            raise FieldmarkError(
                f"{twin} and {folder} are links to one folder, so its photos would have two "
                "labels or two splits. Remove one of them."
            )
    return list(first)


def _refuse_splits_inside(folder: Path, names: list[str]) -> None:
    """Reading such a folder as one class would train on its test photos."""
    inside = {split_named(name.partition("/")[0]) for name in names} - {None}
    if len(inside) > 1:
        raise FieldmarkError(
            f"{folder} stands where a class should, but holds split folders. If it is the data "
            "set, give that folder. Otherwise put the splits above the classes: train/CLASS/."
        )


def _label(folder: Path) -> str:
    label = normalise_label(folder.name)
    if not label or any("\ud800" <= letter <= "\udfff" for letter in label):
        raise FieldmarkError(
            f"The name of the class folder {str(folder)!r} is blank or not UTF-8. Rename it."
        )
    return label


def _some_under(root: Path, paths: list[str]) -> str:
    start = len(str(root / "x")) - 1
    return truncate_list(sorted(path[start:] for path in paths), 3)
