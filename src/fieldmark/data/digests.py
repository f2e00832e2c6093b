"""Digests of files' content, by which photos, weights and runs are recognised."""

import hashlib
import json
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

from fieldmark.data.dataset import CHOSEN, Sample

UNREADABLE = "unreadable"  # in place of a digest; whoever opens the file says why


class FileDigest:
    """A file's SHA-256, and a way to tell that the file has not changed since."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._status = file_status(path)
        self.hex = UNREADABLE
        try:
            if self._status is not None:
                with path.open("rb") as file:
                    self.hex = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:
            self._status = None

    def is_current(self) -> bool:
        return self._status is not None and self._status == file_status(self.path)


def digest_of_splits(splits: Iterable[Iterable[Sample]], digests: Mapping[str, str]) -> str:
    """Changes with any photo, box, label or split, but not with the folder's place."""
    digest = hashlib.sha256()
    for samples in splits:
        for sample in samples:
            fields = sample.key, sample.label, sample.split, sample.group
            digest.update(ascii((fields, digests[sample.path])).encode())
            if sample.sampling == CHOSEN:
                digest.update(CHOSEN.encode())
        digest.update(b"\n")
    return digest.hexdigest()


def json_digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def file_status(path: Path) -> tuple[int, ...] | None:
    """Numbers that change with the file. None unless it is regular: reading a pipe would block."""
    try:
        found = path.stat()
    except (OSError, ValueError):
        return None
    is_file = stat.S_ISREG(found.st_mode)
    return (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns) if is_file else None
