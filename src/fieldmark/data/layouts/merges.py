"""A workbook's merged cells, which show one value over several rows or columns."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import IO, NamedTuple
from xml.parsers.expat import ParserCreate

from fieldmark.errors import FieldmarkError


class Merge(NamedTuple):
    top: int  # line numbers
    bottom: int
    left: int  # indices into a row's cells
    right: int
    name: str  # such as B2:B9


def read_merges(sheet_xml: IO[bytes]) -> Iterator[Merge]:
    """openpyxl gives these only for a workbook that it holds in memory whole."""
    from openpyxl.worksheet.cell_range import CellRange

    names: list[str] = []

    def start(tag: str, attributes: dict[str, str]) -> None:
        if tag.endswith("mergeCell"):
            names.append(attributes["ref"])

    parser = ParserCreate()
    parser.StartElementHandler = start
    for chunk in iter(partial(sheet_xml.read, 2**16), b""):
        parser.Parse(chunk)
        for name in names:
            left, top, right, bottom = CellRange(name).bounds
            yield Merge(top, bottom, left - 1, right - 1, name)
        names.clear()


def fill_merged(
    file: Path, rows: Sequence[tuple[int, list[str]]], merges: Iterable[Merge], used: Sequence[int]
) -> None:
    """Give each of the rows the value that it shows in the used columns."""
    line_of = itemgetter(0)
    filled_to = dict.fromkeys(used, 0)
    for top, bottom, left, right, name in sorted(merges):
        first, end = bisect_left(rows, top, key=line_of), bisect_right(rows, bottom, key=line_of)
        if first == end:
            continue
        line, cells = rows[first]
        value = cells[left] if line == top and left < len(cells) else ""
        for column in (each for each in used if left <= each <= right):
            if (value and column != left) or top <= filled_to[column]:
                raise FieldmarkError(
                    f"{file}: the merged cells {name} run into another column or merged cell, so "
                    "it is unclear what they say. Unmerge them, and fill in each cell."
                )
            filled_to[column] = bottom
            for _, covered in rows[first:end]:
                covered += [""] * (column + 1 - len(covered))
                covered[column] = value
