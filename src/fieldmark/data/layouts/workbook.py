"""Reads the cells of an xlsx file as the text that a spreadsheet program shows."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import iterparse

from fieldmark.data.layouts.text import MAX_BYTES, MAX_LINES, check_limit
from fieldmark.errors import FieldmarkError

MAX_CELLS = 20_000_000  # in a workbook, counting the empty ones left of a filled one


class ErrorCell(str):
    """The empty text of a cell that shows an error such as #N/A."""


@dataclass
class Worksheet:
    """A sheet's non-empty rows by line number, and its ranges of merged cells."""

    rows: dict[int, list[str]]
    merged: list[tuple[int, int, int, int, str]]  # top, bottom, left, right (from 0), "B2:B9"

    def fill_merged(self, file: Path, header_line: int, columns: Collection[int]) -> None:
        """Copy each merged cell's value into all its rows, in `columns` below the header."""
        filled_to = dict.fromkeys(columns, 0)
        for top, bottom, left, right, name in sorted(m for m in self.merged if m[0] > header_line):
            first = self.rows.get(top, [])
            value = first[left] if left < len(first) else ""
            for column in (each for each in columns if left <= each <= right):
                if (value and column != left) or top <= filled_to[column]:
                    raise FieldmarkError(
                        f"{file}: the merged cells {name} run into another column or merged cell, "
                        "so it is unclear what they say. Unmerge them, and fill in each cell."
                    )
                filled_to[column] = bottom
                for cells in filter(None, map(self.rows.get, range(top, bottom + 1))):
                    cells += [""] * (column + 1 - len(cells))
                    cells[column] = value


def read_workbook(file: Path) -> dict[str, Worksheet]:
    """Return the visible sheets by name."""
    with file.open("rb") as stream:
        try:
            return _read_sheets(file, stream)
        except (FieldmarkError, MemoryError):
            raise
        except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
            raise FieldmarkError(
                f"{file} is not a readable workbook ({error}). "
                "Save it again as xlsx without a password, or as CSV UTF-8."
            ) from error


def _read_sheets(file: Path, stream: IO[bytes]) -> dict[str, Worksheet]:
    from openpyxl.cell.read_only import EMPTY_CELL
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.worksheet.cell_range import CellRange

    reader = ExcelReader(stream, read_only=True, data_only=True)
    unpacked = sum(member.file_size for member in reader.archive.infolist())
    check_limit(file, unpacked, MAX_BYTES, "bytes when unpacked")
    reader.read()
    members = {sheet.name: link.target for sheet, link in reader.parser.find_sheets()}
    sheets = {}
    cell_count = merged_count = 0
    for source in (each for each in reader.wb.worksheets if each.sheet_state == "visible"):
        sheet = sheets[source.title] = Worksheet({}, [])
        source.reset_dimensions()  # some programs record a wrong size
        for line, row in enumerate(source.iter_rows(), start=1):
            cell_count += len(row) or 1
            check_limit(file, cell_count, MAX_CELLS, "cells")
            if any(cells := ["" if cell is EMPTY_CELL else _cell_text(cell) for cell in row]):
                sheet.rows[line] = cells
        # openpyxl lists merged cells only when it holds a whole workbook in memory.
        for _, element in iterparse(reader.archive.open(members[source.title])):
            if element.tag.endswith("mergeCell"):
                merged_count += 1
                check_limit(file, merged_count, MAX_LINES, "merged cells")
                left, top, right, bottom = CellRange(name := element.attrib["ref"]).bounds
                sheet.merged.append((top, bottom, left - 1, right - 1, name))
            element.clear()
    return sheets


def _cell_text(cell: Any) -> str:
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
