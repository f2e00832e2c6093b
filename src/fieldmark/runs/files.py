"""Writes that a kill cannot leave half done, and the version that every stored format carries."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fieldmark.errors import FieldmarkError


def user_path(path: str | os.PathLike[str]) -> Path:
    # Unlike Path.expanduser, this leaves a name such as "~draft" as it is.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def check_outside(out: Path, data: Path, flag: str = "--out") -> None:
    """Refuse to write into the user's data."""
    if data.is_dir() and out.resolve().is_relative_to(data.resolve()):
        raise FieldmarkError(
            f"{out} lies inside the data folder {data}, which fieldmark never writes to. "
            f"Give {flag} a place outside it."
        )


@contextmanager
def locked(lock_file: Path, user: str) -> Iterator[None]:
    """Hold a folder for one process. `user` says what the other would be: a training, a study."""
    lock = FileLock(lock_file, timeout=0)
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise FieldmarkError(
            f"Another {user} is using {lock_file.parent}. Wait for it, or give --out another "
            "folder."
        ) from None
    except OSError as error:
        raise unwritable(lock_file.parent, error) from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path to write; it replaces `path` once it is whole and on disk. Makes its folder."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        raise unwritable(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def unwritable(path: Path, error: OSError) -> FieldmarkError:
    return FieldmarkError(
        f"Cannot write {path}: {error.strerror or error}. Make room or choose another place, "
        "then run again."
    )


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, json.dumps(content, indent=1).encode() + b"\n")


def check_format(path: Path, found: object, newest: int) -> None:
    if type(found) is not int or found < 1:
        raise FieldmarkError(f"{path} has no valid format version: it says {found!r}.")
    if found > newest:
        raise FieldmarkError(
            f"{path} has format {found}, and this fieldmark reads up to {newest}. "
            "Upgrade fieldmark."
        )
