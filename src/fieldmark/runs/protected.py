"""Outputs that replace only what fieldmark wrote and nobody has changed since.

Each is marked with its kind, such as "report", and its checksum. The mark ends the file where the
format has room for it. Otherwise it is a line of a hidden file in the same folder.
"""

import hashlib
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Literal

from fieldmark.errors import FieldmarkError
from fieldmark.progress import logger
from fieldmark.runs.files import atomic, move, unwritable

FORMAT = 1
CHECKSUMS = ".fieldmark-checksums"

_MARK = re.compile(rb"fieldmark \d+ ([^\n:]+): sha256 [0-9a-f]{64}")
_MARK_BYTES = 4096  # how far from the end a mark is looked for; a person may have typed below it
_COMMENTS = dict.fromkeys((".html", ".htm", ".svg"), b"<!-- %s -->\n") | {".toml": b"# %s\n"}
_INLINE = (*_COMMENTS, ".onnx")
# What shows that a file without a mark is from a release that made none.
_SIGNATURES = dict.fromkeys((".html", ".htm"), b'<meta name="generator" content="fieldmark ')
_SIGNATURES[".onnx"] = b"\n\tfieldmark\x12"  # the key of its metadata

# "unmarked" is from such a release, so whether it was edited cannot be told.
State = Literal["replaceable", "edited", "unmarked", "foreign"]


def check_replaceable(path: Path, kind: str, flag: str = "--out") -> None:
    """Refuse a path that holds anything but an unedited output of this kind."""
    _refuse(path, state_of(path, kind), kind, flag)


@contextmanager
def replacing(path: Path, kind: str, flag: str = "--out") -> Iterator[Path]:
    """As `atomic`, for a path that the user named with `flag`. Checks it before and after."""
    check_replaceable(path, kind, flag)
    with atomic(path) as partial:
        yield partial
        _mark(partial, path, kind)
        state = state_of(path, kind)
        _refuse(path, state, kind, flag)
        if state == "unmarked":
            _set_aside(path, state)


def write_output(path: Path, content: bytes, kind: str, flag: str = "--out") -> None:
    with replacing(path, kind, flag) as partial:
        partial.write_bytes(content)


def write_in_folder(path: Path, content: bytes, kind: str) -> Path:
    """Write a file whose name fieldmark chose, and return where it went.

    The user cannot give another name, so nothing is refused. An edited file stays, and the content
    goes beside it, as table.new.tex. A file with no mark is renamed to table.old.tex.
    """
    asked = path
    while (state := state_of(path, kind)) == "edited":
        path = path.with_stem(f"{path.stem}.new")
    with atomic(path) as partial:
        partial.write_bytes(content)
        _mark(partial, path, kind)
        if state != "replaceable" and not (path.is_file() and path.read_bytes() == content):
            _set_aside(path, state)
    if path != asked:
        logger.warning(f"Note: {asked} was edited, so it stays as it is. The new one is {path}.")
    return path


def keep_if_edited(path: Path, kind: str) -> None:
    """Before a file has to give way: rename it, unless it is an unedited output of this kind."""
    if (state := state_of(path, kind)) != "replaceable":
        _set_aside(path, state)


def keep_as_old(path: Path) -> None:
    """Rename a file that has to give way, whoever wrote it."""
    _set_aside(path, "unmarked")


def _set_aside(path: Path, state: State) -> None:
    word = "edited" if state == "edited" else "old"
    names = (path.with_stem(f"{path.stem}.{word}{f'-{n}' if n > 1 else ''}") for n in count(1))
    kept = next(name for name in names if not name.exists())
    move(path, kept)
    reason = "was edited" if state == "edited" else "may have been edited"
    logger.warning(f"Note: {path} {reason}, so it is kept as {kept.name}.")


def state_of(path: Path, kind: str) -> State:
    try:
        if not path.exists():
            return "replaceable"
        if not path.is_file():
            return "foreign"
        if not path.stat().st_size:
            return "replaceable"
        return (_inline_state if path.suffix.lower() in _INLINE else _listed_state)(path, kind)
    except OSError as error:
        raise unwritable(path, error) from error


def _refuse(path: Path, state: State, kind: str, flag: str) -> None:
    if state == "edited":
        raise FieldmarkError(
            f"{path} was changed after fieldmark wrote it. Give {flag} a new name, or delete it."
        )
    if state == "foreign":
        raise FieldmarkError(
            f"{path} exists, and is no {kind} of fieldmark's. Give {flag} a new name."
        )


def _inline_state(path: Path, kind: str) -> State:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        kinds = _MARK.findall(content[-_MARK_BYTES:])
        if not kinds:
            signature = _SIGNATURES.get(path.suffix.lower())
            return "unmarked" if signature and content.find(signature) >= 0 else "foreign"
        if kinds[-1] != kind.encode():
            return "foreign"
        length = len(_ending(path, kind, hashlib.sha256().hexdigest()))
        digest = hashlib.sha256(memoryview(content)[:-length]).hexdigest()
        return "replaceable" if content[-length:] == _ending(path, kind, digest) else "edited"


def _listed_state(path: Path, kind: str) -> State:
    lines = _listed(path)
    if _line(path, kind, "").removesuffix(b"\n") not in lines:
        return "foreign"
    return "replaceable" if _line(path, kind, _digest(path)) in lines else "edited"


def _mark(partial: Path, path: Path, kind: str) -> None:
    digest = _digest(partial)
    if path.suffix.lower() in _INLINE:
        with partial.open("ab") as output:
            output.write(_ending(path, kind, digest))
    elif (line := _line(path, kind, digest)) not in _listed(path):
        # Lines are only added, so a kill or a second writer never disowns a file that is there.
        common, own = _lists(path)
        try:
            file = common.open("a+b")
        except PermissionError:
            file = own.open("a+b")
        with file:
            file.write(line)


def _lists(path: Path) -> tuple[Path, Path]:
    """The folder's checksums, and this user's own for a folder where another user owns those."""
    user = os.getuid() if os.name == "posix" else os.environ.get("USERNAME")
    return path.with_name(CHECKSUMS), path.with_name(f"{CHECKSUMS}-{user}")


def _listed(path: Path) -> bytes:
    lines = b""
    for checksums in _lists(path):
        with suppress(FileNotFoundError, PermissionError):
            lines += checksums.read_bytes()
    return lines


def _line(path: Path, kind: str, digest: str) -> bytes:
    return f'"{path.name}" {_text(kind, digest)}\n'.encode(errors="backslashreplace")


def _ending(path: Path, kind: str, digest: str) -> bytes:
    text = _text(kind, digest).encode()
    if path.suffix.lower() != ".onnx":
        return _COMMENTS[path.suffix.lower()] % text
    # A field may be appended to a protocol buffer. ModelProto's 14th is `metadata_props`.
    return _protobuf_field(14, _protobuf_field(1, b"checksum") + _protobuf_field(2, text))


def _protobuf_field(number: int, value: bytes) -> bytes:
    assert len(value) < 128  # so that one byte holds its length
    return bytes([number << 3 | 2, len(value)]) + value


def _text(kind: str, digest: str) -> str:
    return f"fieldmark {FORMAT} {kind}: sha256 {digest}"


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
