"""A benchmark's CSV file, whose columns are known."""

from collections.abc import Iterator
from pathlib import Path

from fieldmark.data.layouts.sheets import check_text, text_rows
from fieldmark.errors import FieldmarkError, truncate_list


def records(file: Path, columns: tuple[str, ...], remedy: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and its cells in these columns."""
    check_text(file)
    rows = text_rows(file, ",")
    _, header = next(rows, (1, list[str]()))
    if absent := [column for column in columns if column not in header]:
        raise FieldmarkError(f"{file} lacks the column {truncate_list(absent, 8)}. {remedy}")
    places = [header.index(column) for column in columns]
    for line, cells in rows:
        if len(cells) != len(header) or not all(cells[place] for place in places):
            raise FieldmarkError(f"{file}, line {line}: cells are missing or surplus. {remedy}")
        yield line, [cells[place] for place in places]
