"""The cells of a CSV, TSV or xlsx file, as the text that was typed."""

import csv
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from fieldmark.data.layouts.merges import Merge, read_merges
from fieldmark.errors import FieldmarkError

Row = tuple[int, list[str]]  # line number, cells

MAX_BYTES = 500_000_000  # of a workbook, unpacked
MAX_LINES = 3_000_000
MAX_CHARACTERS = 100_000  # in a line
MAX_CELLS = 20_000_000  # in a workbook, with the empty ones left of a filled one


class ErrorCell(str):
    """The empty text of a cell that shows an error such as #N/A."""


def read_text(file: Path, remedy: str) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise FieldmarkError(f"{file} is not UTF-8 text. {remedy}") from error


def check_text(file: Path) -> None:
    """Refuse a file that is too large or not UTF-8, without keeping any of it."""
    _at_most(file, file.stat().st_size, MAX_BYTES, "bytes")
    try:
        with file.open(encoding="utf-8-sig") as stream:
            lines = iter(partial(stream.readline, MAX_CHARACTERS + 1), "")
            for number, line in enumerate(lines, start=1):
                _at_most(file, number, MAX_LINES, "lines")
                _at_most(file, len(line), MAX_CHARACTERS, "characters in one line")
    except UnicodeDecodeError as error:
        raise FieldmarkError(
            f"{file} is not UTF-8 text. Save it as 'CSV UTF-8' or as xlsx."
        ) from error


def text_rows(file: Path, delimiter: str) -> Iterator[Row]:
    """The rows that are not empty, of a file that passed `check_text`."""
    line = 1
    try:
        with file.open(encoding="utf-8-sig") as stream:
            # Strict, or an unclosed quote would swallow the rows after it.
            reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
            for raw in reader:
                cells = [cell.strip() for cell in raw]
                if any(cells):
                    yield line, cells
                line = reader.line_num + 1
    except csv.Error as error:
        raise FieldmarkError(
            f"{file}, line {line}: the quotes do not match ({error}). "
            "A quoted cell must end with a quote, right before the separator."
        ) from error


def workbook_rows(file: Path) -> tuple[dict[str, list[Row]], dict[str, list[Merge]]]:
    """For each visible sheet, the rows that are not empty, and the merged cells."""
    from openpyxl import load_workbook
    from openpyxl.cell.read_only import EMPTY_CELL

    sheets: dict[str, list[Row]] = {}
    merges: dict[str, list[Merge]] = {}
    cells = merged = 0
    with file.open("rb") as stream:
        try:
            unpacked = sum(member.file_size for member in ZipFile(stream).infolist())
            _at_most(file, unpacked, MAX_BYTES, "bytes when unpacked")
            for sheet in load_workbook(stream, read_only=True, data_only=True).worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # some programs record a wrong size
                    rows = sheets[sheet.title] = []
                    for line, row in enumerate(sheet.iter_rows(), start=1):
                        cells += len(row) or 1
                        _at_most(file, cells, MAX_CELLS, "cells")
                        shown = ["" if cell is EMPTY_CELL else _shown(cell) for cell in row]
                        if any(shown):
                            rows.append((line, shown))
                    merges[sheet.title] = []
                    with sheet._get_source() as source:
                        for merge in read_merges(source):
                            merged += 1
                            _at_most(file, merged, MAX_LINES, "merged cells")
                            merges[sheet.title].append(merge)
        except (FieldmarkError, MemoryError):
            raise
        except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
            raise FieldmarkError(
                f"{file} is not a readable workbook ({error}). "
                "Save it again as xlsx without a password, or as CSV UTF-8."
            ) from error
    return sheets, merges


def _at_most(file: Path, count: int, most: int, what: str) -> None:
    if count > most:
        raise FieldmarkError(
            f"{file} has more than {most:,} {what}, which is the limit for a table. Keep only the "
            "rows and columns that are needed."
        )


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return ErrorCell()
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and re.fullmatch(r"0+(\.0+)?", cell.number_format):
        decimals = len(cell.number_format.partition(".")[2])
        if round(value, decimals) == value:  # 007 and 1.0 are stored as 7 and 1, with a format
            return f"{value:0{len(cell.number_format)}.{decimals}f}"
    return str(value).strip()
