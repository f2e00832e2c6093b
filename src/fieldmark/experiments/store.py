"""A study's folder. Work is filed under a digest of all that decides its result."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.experiments.reproduction.plan import plan_names
from fieldmark.runs.files import check_format, unwritable, write_bytes, write_json

FORMAT = 1
MARK = "study.json"

# What `compare`, `tune` and `reproduce` would replace in a folder that is not theirs.
_NAMES = ("cells", "trials", "runs", "work", "failures", "splits", "config.toml", "report.html")
_PATTERNS = ("table.*", "plot.*", "results.*", "trials.*", "cells.*")
_PLAN_SUFFIXES = (".md", ".tex", ".csv", ".json")


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        if self.path.exists() and not self.path.is_dir():
            raise FieldmarkError(f"{path} is a file. Give --out a folder.")
        if self.read(MARK) is None:
            tables = (plan + suffix for plan in plan_names() for suffix in _PLAN_SUFFIXES)
            found = [name for name in (*_NAMES, *tables) if (self.path / name).exists()]
            found += [each.name for pattern in _PATTERNS for each in self.path.glob(pattern)]
            if found:
                raise FieldmarkError(
                    f"{path} is not a fieldmark study, and a study could replace its "
                    f"{truncate_list(found)}. Give --out another folder."
                )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        lock = FileLock(self.place(".study.lock"), timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise FieldmarkError(
                f"Another study is using {self.path}. Wait for it, or give --out another folder."
            ) from None
        try:
            self.write(MARK, {})
            yield
        finally:
            lock.release()

    def read(self, name: str) -> dict[str, Any] | None:
        path = self.path / name
        try:
            content: dict[str, Any] = json.loads(path.read_bytes())
            version = content.pop("format")
        except FileNotFoundError:
            return None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise FieldmarkError(
                f"{path} is damaged or not fieldmark's. Delete it, and that part is done again."
            ) from error
        check_format(path, version, FORMAT)
        return content

    def write(self, name: str, content: Mapping[str, Any]) -> None:
        write_json(self.place(name), {"format": FORMAT, **content})

    def write_text(self, name: str, text: str) -> None:
        # Excel reads UTF-8 only after a byte order mark.
        encoding = "utf-8-sig" if name.endswith(".csv") else "utf-8"
        write_bytes(self.place(name), text.encode(encoding, errors="backslashreplace"))

    def place(self, name: str) -> Path:
        """The path, with its folder made."""
        path = self.path / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise unwritable(path, error) from error
        return path


def filed_as(words: str, identity: object) -> str:
    """A file name that people can read and that no other work has."""
    readable = re.sub(r"[^a-z0-9]+", "-", words.lower())[:40].strip("-")
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return f"{readable}-{digest[:12]}"
