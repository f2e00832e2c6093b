"""Matches the paths typed in a table with the files on disk."""

import os
import posixpath
import re
from collections.abc import Container, Iterator
from pathlib import Path

from fieldmark.data.files import MAX_DEPTH, is_photo, listing, real
from fieldmark.data.names import normalise_label

_TRIED = 100  # paths, to choose how all should change


class _Folder:
    """One listing, searched the way Windows and macOS do: blind to case and to accents' form."""

    def __init__(self, path: Path) -> None:
        self.real = real(path)
        self.files: set[str] = set()
        self.folders: dict[str, list[str]] = {}  # by loose name
        for name, is_folder in listing(path):
            if is_folder:
                self.folders.setdefault(_loose(name), []).append(name)
            else:
                self.files.add(name)
        self._loosely: dict[str, list[str]] = {}

    def find(self, name: str) -> list[str]:
        if name in self.files:
            return [name]
        if not self._loosely:
            for file in sorted(self.files):
                self._loosely.setdefault(_loose(file), []).append(file)
                if is_photo(file):
                    self._loosely.setdefault(_loose(file.rpartition(".")[0]), []).append(file)
        if matches := self._loosely.get(_loose(name)):
            return [file for file in matches if file.rpartition(".")[0] == name] or matches
        return [name] if os.path.isfile(self.real + name) else []  # noqa: PTH113 - a hidden file


class Locator:
    """Lists each folder once, so that a long table needs no disk access for each row."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._spelled: dict[str, str | None] = {}
        self._folders: dict[str, _Folder] = {}
        # From a path's start, up to its last slash, to how that is spelled on disk.
        self._searched: dict[str, tuple[str, _Folder]] = {}

    def find(self, typed: str) -> list[str]:
        """The files that a path with forward slashes may mean, as they are spelled on disk."""
        start, slash, name = typed.rpartition("/")
        known = self._searched.get(start + slash)
        if known and name in known[1].files:  # most rows, and far quicker than posixpath
            return [known[0] + name]
        typed_parent, name = posixpath.split(posixpath.normpath(typed))
        parent = self._spell(typed_parent)
        if parent is None:
            return []
        prefix, folder = posixpath.join(parent, ""), self._listed(parent)
        self._searched[posixpath.join(typed_parent, "")] = self._searched[prefix] = prefix, folder
        return [prefix + file for file in folder.find(name)]

    def identity(self, found: str) -> str:
        """The same for two paths to one file."""
        start, slash, name = found.rpartition("/")
        return self._searched[start + slash][1].real + name

    def unlisted(self, identities: Container[str]) -> list[str]:
        """The other photos in the folders that were searched."""
        return sorted(
            prefix + name
            for prefix, folder in dict(self._searched.values()).items()
            for name in folder.files
            if folder.real + name not in identities and is_photo(name)
        )

    def _listed(self, folder: str) -> _Folder:
        if folder not in self._folders:
            self._folders[folder] = _Folder(self.root / folder)
        return self._folders[folder]

    def _spell(self, folder: str) -> str | None:
        if folder not in self._spelled:
            self._spelled[folder] = self._search(folder)
        return self._spelled[folder]

    def _search(self, folder: str) -> str | None:
        if os.path.isdir(self.root / folder):  # noqa: PTH112 - Path.is_dir raises on long names
            return folder
        typed_parent, name = posixpath.split(folder)
        parent = self._spell(typed_parent) if name and folder.count("/") < MAX_DEPTH else None
        if parent is None:
            return None
        matches = self._listed(parent).folders.get(_loose(name), [])
        return posixpath.join(parent, matches[0]) if len(matches) == 1 else None


def rebase(locator: Locator, paths: list[str]) -> tuple[list[str], list[str]]:
    """The paths and a note, where one change to all of them is what finds most files.

    That serves full paths from a Windows machine, and bare names of photos in one sub-folder.
    """
    if not paths or any(locator.find(path) for path in paths):
        return paths, []
    trial = Locator(locator.root)
    sample = paths[:: len(paths) // _TRIED + 1]
    fits = [
        (old, new)
        for old, new in _moves(locator.root, paths[0])
        if all(path.startswith(old) for path in paths)
        and sum(bool(trial.find(new + path[len(old) :])) for path in sample) > len(sample) / 2
    ]
    if len(fits) != 1:
        return paths, []
    old, new = fits[0]
    note = f"Read {old} as the table's folder." if old else f"Found the photos in {new}."
    return [new + path[len(old) :] for path in paths], [note]


def _moves(root: Path, path: str) -> Iterator[tuple[str, str]]:
    if re.match(r"[A-Za-z]:/|//", path):
        yield from ((path[: slash.end()], "") for slash in re.finditer("/+", path))
    else:
        for name, is_folder in listing(root):
            if is_folder and os.access(root / name, os.R_OK):
                yield "", f"{name}/"


def _loose(name: str) -> str:
    return normalise_label(name).casefold()
