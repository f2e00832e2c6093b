"""A folder for each class, with or without train/, val/ and test/ above them."""

from pathlib import Path

from fieldmark.data.dataset import Dataset, Sample, Split
from fieldmark.data.files import Skipped, is_photo, listing, real_prefix, walk
from fieldmark.data.names import left_out_note, normalise_label, pluralise, split_named
from fieldmark.errors import FieldmarkError, truncate_list

_SKIPPED_BECAUSE = {
    "unlabelled photo": "outside the class folders",
    "folder": "with no photos",
    "file": "without a photo's extension",
    "link": "to a folder that is read anyway",
}


def read(root: Path) -> Dataset:
    skipped = Skipped(list)
    classes, notes = _class_folders(root, skipped)
    real_folders = _real_prefixes(classes)
    # An empty top-level folder is a class without photos, unless it stands beside split folders.
    has_splits = any(folder.parent != root for folder in classes)
    empty = [] if has_splits else [folder.name for folder in skipped["folder"]]
    samples: list[Sample] = []
    for folder, split in classes.items():
        prefix = folder.relative_to(root).as_posix()
        if names := list(walk(folder, skipped, real_folders)):
            _refuse_splits_inside(folder, names)
            label = _label(folder)
            samples += (Sample(f"{prefix}/{name}", label, split) for name in names)
        else:
            skipped["folder"].append(folder)
            empty.append(prefix)
    for noun, why in _SKIPPED_BECAUSE.items():
        notes += left_out_note(sorted(str(p.relative_to(root)) for p in skipped[noun]), noun, why)
    if not samples:
        raise FieldmarkError(
            f"{root} has no class folders with photos in them. Put each class's photos in a "
            f"folder of its own, or list them in a table and give that. {' '.join(notes)}".strip()
        )
    return Dataset("class folders", root, tuple(samples), tuple(notes), empty=tuple(empty))


def _class_folders(root: Path, skipped: Skipped) -> tuple[dict[Path, Split], list[str]]:
    """Each class folder with its split, and notes on how the top level was understood."""
    filled: list[Path] = []
    for folder in _subfolders(root, skipped):
        (filled if any(walk(folder)) else skipped["folder"]).append(folder)
    named = {folder: split for folder in filled if (split := split_named(folder.name))}
    others = [folder.name for folder in filled if folder not in named]
    if _are_splits(named, others):
        classes = {sub: named[folder] for folder in named for sub in _subfolders(folder, skipped)}
        return classes, left_out_note(others, "folder", "beside the splits", limit=5)

    notes = []
    for folder, split in named.items():
        # With only one other folder, as in control/ and test/, test/ must be a class.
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


def _are_splits(named: dict[Path, Split], others: list[str]) -> bool:
    """Whether the folders with a split's name are splits: a class may be called train, too."""
    inner = {folder: Skipped(list) for folder in named}
    classes = {
        folder: {sub.name for sub in _subfolders(folder, inner[folder]) if any(walk(sub))}
        for folder in named
    }
    nested = [folder for folder in named if classes[folder]]
    if not others:
        return bool(nested) or len(named) > 1
    if len(nested) > 1 or (len(named) > 1 and any(named[folder] == "train" for folder in nested)):
        return True
    for folder in nested:
        only_folders = len(classes[folder]) > 1 and not inner[folder]["unlabelled photo"]
        if only_folders or classes[folder].intersection(others):
            raise FieldmarkError(
                f"{folder} could be a split or a class: it holds only folders, but stands beside "
                f"{truncate_list(others)}. Put all the training classes "
                "in one folder called train, and keep only val and test beside it."
            )
    return False


def _subfolders(parent: Path, skipped: Skipped) -> list[Path]:
    found = []
    for name, is_folder in listing(parent):
        path = parent / name
        if not is_folder:
            skipped["unlabelled photo" if is_photo(name) else "file"].append(path)
        elif path.is_symlink() and real_prefix(parent).startswith(real_prefix(path)):
            skipped["link"].append(path)
        else:
            found.append(path)
    return found


def _real_prefixes(folders: dict[Path, Split]) -> list[str]:
    """The folders' real paths, which must differ."""
    first: dict[str, Path] = {}
    for folder in folders:
        twin = first.setdefault(real_prefix(folder), folder)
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
