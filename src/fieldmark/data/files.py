"""Finding photos, and the cache folder, on disk."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from fieldmark.errors import FieldmarkError

PHOTO_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".avif", ".heic", ".heif", ".hif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm"),
)
MAX_DEPTH = 64  # folders within folders
UNPACKED = "unpacked-photos"  # the folder of photos that came in memory or inside a table
SORTED_RECORD = ".fieldmark-sorted"  # in a folder that a sort has filled
_JUNK = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "icon\r", "@eadir", "$recycle.bin"}
_JUNK |= {"system volume information", "lost+found"}

# Paths that were passed over, by kind. `walk` adds "file" (no photo) and "link" (read elsewhere).
Skipped = defaultdict[str, list[Path]]


class FolderError(FieldmarkError):
    """A folder's photos cannot be listed."""

    folder: Path


class UnreadableFolder(FolderError):
    """The operating system does not list a folder."""


def cache_folder() -> Path:
    """Where stored features and unpacked data sets lie."""
    if folder := os.environ.get("FIELDMARK_CACHE"):
        # Unlike Path.expanduser, this leaves a name such as "~draft" as it is.
        return Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111
    from platformdirs import user_cache_path

    return user_cache_path("fieldmark", appauthor=False).absolute()


def unpacked_folder() -> Path:
    """Where tables and photos lie that came in memory or in a Parquet file, and not to a run."""
    return cache_folder() / "tables"


def is_photo(name: str) -> bool:
    return name.lower().endswith(PHOTO_SUFFIXES)


def listing(folder: str | Path) -> list[tuple[str, bool]]:
    """Each entry's name and whether it is a folder, sorted, without operating-system junk."""
    try:
        with os.scandir(folder) as entries:
            return sorted(
                (entry.name, _is_folder(entry))
                for entry in entries
                if not entry.name.startswith(".") and entry.name.lower() not in _JUNK
            )
    except OSError as error:
        unreadable = UnreadableFolder(
            f"Cannot list {folder}: {error.strerror}. Make it readable, or move it away."
        )
        unreadable.folder = Path(folder)
        raise unreadable from error


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that points at itself
        return False


def subfolders(folder: Path) -> list[str]:
    return [name for name, is_folder in listing(folder) if is_folder]


def real_prefix(folder: str | Path) -> str:
    """A folder's path with links resolved and a final separator, for use with startswith."""
    return os.path.realpath(folder).rstrip(os.sep) + os.sep


def walk(
    folder: Path,
    skipped: Skipped | None = None,
    others: Sequence[str] = (),
    on_error: Callable[[FolderError], object] | None = None,
) -> Iterator[str]:
    """The photos under a folder, relative to it, in sorted order.

    Links are followed, except to a folder that was seen already, or that lies inside or around
    `folder` or one of `others` (the `real_prefix` of each folder that is walked separately).
    With `on_error`, a folder that cannot be listed is reported to it, and the walk goes on.
    """
    skipped = Skipped(list) if skipped is None else skipped
    top = real_prefix(folder)
    seen = set()

    def entries(here: Path, prefix: str) -> list[tuple[str, bool]]:
        try:
            if prefix.count("/") > MAX_DEPTH:
                too_deep = FolderError(
                    f"{folder / prefix.partition('/')[0]} has folders nested more than "
                    f"{MAX_DEPTH} deep. Move the photos further up."
                )
                too_deep.folder = here
                raise too_deep
            return listing(here)
        except FolderError as error:
            if on_error is None:
                raise
            on_error(error)
            return []

    def descend(here: Path, prefix: str) -> Iterator[str]:
        for name, is_folder in entries(here, prefix):
            if is_folder:
                target = real_prefix(here / name)
                if target in seen or ((here / name).is_symlink() and overlaps(target, here)):
                    skipped["link"].append(here / name)
                else:
                    seen.add(target)
                    yield from descend(here / name, f"{prefix}{name}/")
            elif is_photo(name):
                yield prefix + name
            else:
                skipped["file"].append(here / name)

    def overlaps(target: str, here: Path) -> bool:
        return real_prefix(here).startswith(target) or any(
            target.startswith(other) or other.startswith(target) for other in (top, *others)
        )

    return descend(folder, "")


def has_photos(folder: Path) -> bool:
    """Whether a photo can be found in or below a folder."""
    return any(walk(folder, on_error=lambda _: None))


def find_photos(
    paths: Iterable[str | Path], errors: list[FolderError] | None = None
) -> Iterator[Path]:
    """Each path in turn: a folder's photos in sorted order, anything else as it is.

    With `errors`, a folder that cannot be listed is added to them, and the search goes on.
    """
    for path in map(Path, paths):
        if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on long names
            yield path
            continue
        found, earlier = False, len(errors or ())
        for name in walk(path, on_error=None if errors is None else errors.append):
            found = True
            yield path / name
        if not found and len(errors or ()) == earlier:
            raise FieldmarkError(
                f"{path} holds no photos (files that end in .jpg, .png, .heic and the like). "
                "Give a folder of photos, or name the files themselves."
            )
