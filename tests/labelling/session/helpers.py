"""What the tests of `Labelling` share."""

import csv
import time
from pathlib import Path

from fieldmark.data.layouts import read_dataset


def colour(photo):
    return Path(getattr(photo, "path", photo)).stem.rstrip("0123456789")


def truth(folder, pattern):
    return {path: colour(path) for path in sorted(folder.glob(pattern))}


def names(suggestions):
    return sorted(Path(each.path).name for each in suggestions)


def written(data):
    """The label of each file's name, as training reads it."""
    return {Path(sample.path).name: sample.label for sample in read_dataset(data).samples}


def rows(table):
    with table.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_table(path, *lines):
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def eventually(condition):
    """Wait for the background, and return the condition's first true value."""
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value
