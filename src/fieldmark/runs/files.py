"""Writes that a kill cannot leave half done, and the version that every stored format carries."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fieldmark.errors import FieldmarkError

_RETRY_SECONDS = (0.1, 0.2, 0.4, 0.8, 1.6)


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
    partial, is_kept = path.with_name(f".{path.name}.partial"), False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        try:
            _retry_while_locked(lambda: partial.replace(path))
        except PermissionError as error:
            if not path.is_file():
                raise
            is_kept = True
            raise FieldmarkError(
                f"Cannot replace {path}: {_in_use(error)} The new content is in {partial}."
            ) from error
    except OSError as error:
        raise unwritable(path, error) from error
    finally:
        if not is_kept:
            with suppress(OSError):
                partial.unlink()


def remove(path: Path) -> None:
    """Delete a file, if it is there."""
    try:
        _retry_while_locked(lambda: path.unlink(missing_ok=True))
    except PermissionError as error:
        raise FieldmarkError(f"Cannot remove {path}: {_in_use(error)}") from error


def _retry_while_locked(action: Callable[[], object]) -> None:
    """Windows refuses to replace or delete an open file, and virus scanners open every new one."""
    for seconds in _RETRY_SECONDS:
        with suppress(PermissionError):
            action()
            return
        time.sleep(seconds)
    action()


def _in_use(error: PermissionError) -> str:
    return (
        f"{error.strerror or error}. If another program has it open, close it there; otherwise "
        "check its permissions. Then run again."
    )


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
