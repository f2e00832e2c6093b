"""The cells of a CSV, TSV or xlsx file, as the text that was typed."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fieldmark.errors import FieldmarkError

Row = tuple[int, list[str]]  # line number, cells


def read_text(file: Path, remedy: str) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise FieldmarkError(f"{file} is not UTF-8 text. {remedy}") from error


def text_rows(file: Path, text: str, delimiter: str) -> Iterator[Row]:
    """The rows that are not empty."""
    # Strict, or an unclosed quote would swallow the rows after it.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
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


def workbook_rows(file: Path) -> dict[str, list[Row]]:
    """The rows that are not empty, for each visible sheet."""
    from openpyxl import load_workbook

    sheets = {}
    with file.open("rb") as stream:
        try:
            for sheet in load_workbook(stream, read_only=True, data_only=True).worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # some programs record a wrong size
                    rows = ([_shown(cell) for cell in row] for row in sheet.iter_rows())
                    sheets[sheet.title] = [row for row in enumerate(rows, start=1) if any(row[1])]
        except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
            raise FieldmarkError(
                f"{file} is not a readable workbook ({error}). "
                "Save it again as xlsx without a password, or as CSV UTF-8."
            ) from error
    return sheets


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # an error such as #N/A is no label
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and re.fullmatch(r"0+(\.0+)?", cell.number_format):
        decimals = len(cell.number_format.partition(".")[2])
        if round(value, decimals) == value:  # 007 and 1.0 are stored as 7 and 1, with a format
            return f"{value:0{len(cell.number_format)}.{decimals}f}"
    return str(value).strip()
