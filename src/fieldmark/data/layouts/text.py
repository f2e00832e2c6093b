"""Reads the lines of a text file and the rows of a CSV file, within limits on their size."""

import csv
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from fieldmark.errors import FieldmarkError

NumberedRow = tuple[int, list[str]]  # line number, cells

MAX_BYTES = 500_000_000
MAX_LINES = 3_000_000
MAX_CHARACTERS = 100_000  # in a line


def check_limit(file: Path, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise FieldmarkError(
            f"{file} has more than {limit:,} {unit}, which is the limit for a table. Keep only the "
            "rows and columns that are needed."
        )


def read_lines(
    file: Path, remedy: str = "Save it as 'CSV UTF-8' or as xlsx.", encoding: str = "utf-8-sig"
) -> Iterator[str]:
    """Yield the lines of a text file. `remedy` ends the error for any other encoding."""
    check_limit(file, file.stat().st_size, MAX_BYTES, "bytes")
    try:
        with file.open(encoding=encoding) as stream:
            lines = iter(partial(stream.readline, MAX_CHARACTERS + 1), "")
            for number, line in enumerate(lines, start=1):
                check_limit(file, number, MAX_LINES, "lines")
                check_limit(file, len(line), MAX_CHARACTERS, "characters in one line")
                yield line
    except UnicodeDecodeError as error:
        raise FieldmarkError(f"{file} is not UTF-8 text. {remedy}") from error


def check_text(file: Path) -> None:
    """Refuse a file that is too large or not UTF-8, before its rows fill the memory."""
    for _ in read_lines(file):
        pass


def read_csv(
    file: Path, delimiter: str = ",", encoding: str = "utf-8-sig"
) -> Iterator[NumberedRow]:
    """Yield the rows that are not empty, each with the line on which it starts."""
    lines = read_lines(file, encoding=encoding)
    # Strict, or an unclosed quote would swallow the rows after it.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise FieldmarkError(
            f"{file}, line {line}: the quotes do not match ({error}). "
            "A quoted cell must end with a quote, right before the separator."
        ) from error
