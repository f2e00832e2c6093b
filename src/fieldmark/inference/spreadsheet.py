"""Predictions as a CSV file that is safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fieldmark.errors import FieldmarkError
from fieldmark.inference.predictions import Failure, Prediction
from fieldmark.runs.files import atomic

COLUMNS = ("path", "label", "confidence", "unknown", "candidates", "error")
# Where a formula could begin. A spreadsheet that splits at semicolons or tabs sees no quotes in
# mid-line, so there a new cell or row starts inside ours. Full-width signs count in East Asia.
_FORMULA = re.compile(r'(?:^|(?<=[;\t\r\n]))(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])|^(?=[\t\r])')


@contextmanager
def spreadsheet(path: Path) -> Iterator[Callable[[Prediction | Failure], None]]:
    """Yield the function that writes a row. The file appears when all rows are in."""
    _check_replaceable(path)
    with (
        atomic(path) as partial,
        # Excel reads UTF-8 only after a byte order mark.
        partial.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(COLUMNS)
        yield lambda result: writer.writerow(_row(result))


def _check_replaceable(path: Path) -> None:
    """An earlier list of predictions may be replaced; a label table or a photo may not."""
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(200).replace(b'"', b"")
        if not start or ",".join(COLUMNS).encode() in start:
            return
    raise FieldmarkError(f"{path} exists and is not a list of predictions. Give --csv a new name.")


def _row(result: Prediction | Failure) -> list[str | float]:
    cells: list[str | float]
    if isinstance(result, Failure):
        cells = [result.path or "", "", "", "", "", result.error]
    else:
        unknown, candidates = str(result.unknown).lower(), " | ".join(result.candidates)
        confidence = round(result.confidence, 6)
        cells = [result.path or "", result.label, confidence, unknown, candidates, ""]
    return [escape_formula(cell) if isinstance(cell, str) else cell for cell in cells]


def escape_formula(cell: str) -> str:
    """The cell with an apostrophe wherever a spreadsheet would start a formula."""
    return _FORMULA.sub("'", cell)
