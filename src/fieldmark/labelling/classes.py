"""A labelling's classes, replayed from their history of additions, new names and merges."""

import re
from collections import Counter

from fieldmark.archive.database import Database
from fieldmark.data.names import normalise_label
from fieldmark.errors import FieldmarkError

MAX_NAME = 1000  # characters
_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
_HISTORY = """
SELECT step, class, name, merged_into, undone_by FROM class_changes JOIN steps ON step = id
ORDER BY class_changes.rowid
"""
_IS_USED = """
SELECT 1 FROM answers JOIN steps ON step = id WHERE code = ? AND undone_by IS NULL LIMIT 1
"""


def class_name(name: object) -> str:
    """The name as a table's reader would give it back."""
    if not isinstance(name, str):
        raise FieldmarkError(f"A class name is text, not {type(name).__name__}: {name!r:.60}.")
    if len(name) > MAX_NAME:
        raise FieldmarkError(f"'{name[:40]}...' is longer than {MAX_NAME:,} characters. Cut it.")
    if not (clean := normalise_label(name)) or _NOT_TEXT.search(clean):
        raise FieldmarkError(f"{name!a} is blank or holds control characters. Type another name.")
    return clean


class Classes:
    """The classes at one moment. Each keeps its id, from 1, whatever it is called."""

    def __init__(self, database: Database) -> None:
        self.names: dict[int, str] = {}
        self.former: dict[
            str, tuple[int, int]
        ] = {}  # by name: its class, and the step that ended it
        self._merged: dict[int, int] = {}
        history = database.read(_HISTORY)
        self.last_id: int = max((row[1] for row in history), default=0)
        changed = {each for row in history if row[4] is None for each in (row[1], row[3])}
        added = set()
        for step, number, name, target, undone_by in history:
            if number not in added:
                added.add(number)
                # A class outlives the undoing of its first step if a later one needs it.
                if number in changed or database.read(_IS_USED, number):
                    self.names[number] = name
            elif undone_by is not None:
                if target is None:
                    self.former[name] = number, undone_by
            else:
                self.former[self.names[number]] = number, step
                self.names[number] = name
                if target is not None:
                    self._merged[number] = target
        for number in self._merged:
            del self.names[number]
        self.ids = {name: number for number, name in self.names.items()}
        if len(self.ids) < len(self.names):
            name = Counter(self.names.values()).most_common(1)[0][0]
            raise FieldmarkError(f"That would make two classes called '{name}'. Rename one first.")

    def follow(self, number: int) -> int:
        """The class that this one is now part of."""
        while number in self._merged:
            number = self._merged[number]
        return number

    def find(self, name: str, since: int | None = None) -> int | None:
        """The class that the name meant to someone who last looked at the step `since`."""
        number, step = self.former.get(name, (0, 0))
        if since is not None and step > since and self.follow(number) in self.names:
            return self.follow(number)
        return self.ids.get(name)

    def find_given(self, name: str) -> int | None:
        """The class that a name in a table, a list or a model means, which may be outdated."""
        return self.ids.get(name) or self.find(name, since=0)
