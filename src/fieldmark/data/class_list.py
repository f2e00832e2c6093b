"""The file that `--classes` names, and class names as words for a text encoder."""

import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, pairwise
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from fieldmark.data.layouts.columns import column_key, matching_columns
from fieldmark.data.layouts.table_file import first_rows
from fieldmark.data.layouts.text import NumberedRow, read_csv, read_lines
from fieldmark.data.layouts.workbook import ErrorCell, read_workbook
from fieldmark.data.names import normalise_label
from fieldmark.data.splits import MAX_CLASSES
from fieldmark.errors import FieldmarkError, truncate_list

_DELIMITERS = ",;\t|"
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
# Text too, but their syntax would be read as class names.
_MARKUP_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".xml", ".html", ".rtf")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")
_HEADING = re.compile(r"#+ .*|.*:|[=-]{3,}")  # "# Birds", "Birds:", or the rule below a title
_TITLE_WORD = re.compile(r"\b(list|checklist|classes|labels|categories)\b", re.IGNORECASE)
_FORMATS = "Give UTF-8 text with a class name on each line, or a CSV, TSV or xlsx table."
_ADD_HEADER = "Add a header row that names the columns 'label' and 'description'"


class _Entry(NamedTuple):
    """What one line says, before it is normalised."""

    line: int
    label: str
    description: str = ""


def read_class_list(path: Path) -> dict[str, str]:
    """Read text with a class name on each line, or a table with `label` and `description`.

    Returns:
        Each label's description, or the label itself where it has none, in the file's order.

    Raises:
        FieldmarkError: If the file is unreadable or ambiguous, or lists no class or too many.

    Example:
        >>> read_class_list(Path("classes.csv"))
        {'BLJA': 'Blue jay', 'rook': 'rook'}
    """
    path = path.expanduser()
    suffix = path.suffix.lower()
    try:
        if not path.exists():
            raise FieldmarkError(f"{path} does not exist. Check the path of the class list.")
        if path.is_dir():
            raise FieldmarkError(f"{path} is a folder. {_FORMATS}")
        if not path.is_file() or suffix in _MARKUP_SUFFIXES:
            raise FieldmarkError(f"{path} is not a plain text file. {_FORMATS}")
        read = _read_workbook if suffix in (".xlsx", ".xlsm") else _read_text
        return _collect(path, read(path))
    except OSError as error:
        raise FieldmarkError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from error


def readable_name(label: str) -> str:
    """A label as words, without an index that only orders the classes.

    Example:
        >>> readable_name("001.Black_footed_Albatross"), readable_name("50_cent")
        ('Black footed Albatross', '50 cent')
    """
    # "1.8T" and "0.5 litre" keep their numbers, because no letter follows the dot.
    name = re.sub(r"^\s*(0\d+[._-]|\d+\.)[\s_-]*(?=[^\W\d_])", "", label)
    words = name.replace("_", " ").split()
    # A label that has separators does not use capitals to separate: "Chrysler TownCar".
    if len(words) == 1:
        words = _split_camel_case(words[0])
    return " ".join(words) or label.strip() or "unnamed"


def match_labels(listed: Mapping[str, str], labels: Collection[str]) -> dict[str, str]:
    """The class list, with a label that reads like just one of `labels` spelt as that one is.

    "blue jay" in the list then describes the folder "073.Blue_Jay", and is no second class.
    """
    alike: dict[str, list[str]] = {}
    for label in sorted(labels):
        if label not in listed:
            alike.setdefault(readable_name(label).casefold(), []).append(label)
    matched = {}
    for label, description in listed.items():
        found = [] if label in labels else alike.get(readable_name(label).casefold(), [])
        if len(found) > 1:
            raise FieldmarkError(
                f"'{label}' in the class list could be {' or '.join(map(repr, found))}. "
                "Spell it as one of them."
            )
        matched[found[0] if found else label] = description
    return matched


def read_classes(given: str | PathLike[str] | Sequence[str] | None) -> dict[str, str]:
    """As `read_class_list`, for a file or for the names themselves."""
    if isinstance(given, str | PathLike):
        return read_class_list(Path(given))
    names = [normalise_label(str(name)) for name in given or ()]
    if not all(names):
        raise FieldmarkError("One of the names in `classes` is blank. Fill it in, or remove it.")
    return {name: name for name in names}


def _split_camel_case(word: str) -> list[str]:
    """Split only into words of three letters or more, which spares McLaren and iPhone."""
    starts = [i for i, letter in enumerate(word) if i == 0 or letter.isupper()]
    parts = [word[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    is_clear = word.isalpha() and all(len(part) >= 3 and part != "Mac" for part in parts)
    return parts if is_clear else [word]


def _read_text(file: Path) -> Iterator[_Entry]:
    with file.open("rb") as stream:
        encoding = "utf-16" if stream.read(2) in (BOM_UTF16_LE, BOM_UTF16_BE) else "utf-8-sig"
    is_table = file.suffix.lower() in _TABLE_SUFFIXES
    headers = {
        delimiter: header
        for delimiter in _DELIMITERS
        if (header := _find_header(read_csv(file, delimiter, encoding), is_table))
    }
    if headers:
        delimiter = max(headers, key=lambda each: _header_score(headers[each]))
        return _table_entries(file, headers[delimiter], read_csv(file, delimiter, encoding))
    lines = enumerate(read_lines(file, _FORMATS, encoding), start=1)
    rows = ((number, _split_line(line)) for number, line in lines)
    return _list_entries(file, rows, is_table)


def _split_line(line: str) -> list[str]:
    """The cells of a line below no table header, where only a tab is sure to separate."""
    return [cell.strip() for cell in line.strip().strip(f"{_DELIMITERS} ").split("\t")]


def _read_workbook(file: Path) -> Iterator[_Entry]:
    sheets = {name: sheet for name, sheet in read_workbook(file).items() if sheet.rows}
    headers = {name: _find_header(sheet.rows.items(), True) for name, sheet in sheets.items()}
    headed = [
        name
        for name, sheet in sheets.items()
        if headers[name] or _is_list_header("".join(next(iter(sheet.rows.values()))))
    ]
    names = headed or list(sheets)
    if len(names) > 1:
        raise FieldmarkError(
            f"{file}: the classes could be on the sheet "
            f"{truncate_list([repr(name) for name in names], separator=' or ')}. "
            "Hide or delete all but the right one."
        )
    if not names:
        return iter(())
    sheet = sheets[names[0]]
    if header := headers[names[0]]:
        sheet.fill_merged(file, header[0], _find_columns(file, header))
        return _table_entries(file, header, sheet.rows.items())
    return _list_entries(file, sheet.rows.items(), is_csv=False)


def _label_columns(cells: list[str]) -> list[int]:
    return matching_columns(cells, "label", None) or [
        i for i, cell in enumerate(cells) if column_key(cell) in ("name", "classes", "classnames")
    ]


def _description_columns(cells: list[str]) -> list[int]:
    return [i for i, cell in enumerate(cells) if re.match("desc$|descri", column_key(cell))]


def _is_list_header(name: str) -> bool:
    # Of the names for a label column, "target" is also a likely name for a class.
    return bool(_label_columns([name])) and column_key(name) != "target"


def _find_header(rows: Iterable[NumberedRow], is_table: bool) -> NumberedRow | None:
    """The best of the rows of several cells that name a label column."""
    candidates = []
    for i, (line, cells) in enumerate(first_rows(rows)):
        if i == 0 and len(cells) == 1 and _is_list_header(cells[0]):
            is_table = False
        if len(cells) == 1 or not _label_columns(cells):
            continue
        # In a list, a line such as "Category, other" is more likely a class than a header.
        is_first = i == 0 and any(map(_is_list_header, cells))
        if is_first or _description_columns(cells) or (is_table and sum(map(bool, cells)) > 1):
            candidates.append((line, cells))
    return max(candidates, key=_header_score, default=None)


def _header_score(row: NumberedRow) -> tuple[bool, int, int]:
    line, cells = row
    return bool(_description_columns(cells)), -line, len(cells)


def _find_columns(file: Path, header: NumberedRow) -> list[int]:
    """The label column, then the description column if there is one."""
    line, cells = header
    found = {
        "label": _label_columns(cells),
        "description": _description_columns(cells),
    }
    for role, matches in found.items():
        if len(matches) > 1:
            raise FieldmarkError(
                f"{file}, line {line}: the {role} column could be "
                f"{' or '.join(repr(cells[i]) for i in matches)}. "
                f"Head the right one '{role}', and rename the others."
            )
    return found["label"] + found["description"]


def _table_entries(
    file: Path, header: NumberedRow, rows: Iterable[NumberedRow]
) -> Iterator[_Entry]:
    header_line, names = header
    columns = _find_columns(file, header)
    for line, cells in rows:
        if line <= header_line or cells == names:  # joined files repeat the header
            continue
        if any(cells[len(names) :]):
            raise FieldmarkError(
                f"{file}, line {line}: more cells than the header has. "
                "Put quotes around a cell that holds the separator, or name every column."
            )
        yield _Entry(line, *(cells[i] if i < len(cells) else "" for i in columns))


def _list_entries(file: Path, rows: Iterable[NumberedRow], is_csv: bool) -> Iterator[_Entry]:
    """Read one name from each row. In a CSV file, a bare separator may start another column."""
    has_header = None
    for line, cells in _below_title(file, iter(rows)):
        if not (filled := [cell for cell in cells if normalise_label(cell)]):
            yield _Entry(line, "".join(cells))  # so that binary zeros are reported
            continue
        quoted = re.fullmatch(r'"((?:[^"]|"")*)"', filled[0])
        name = quoted[1].replace('""', '"') if quoted else filled[0]
        if name.startswith('"') and name.count('"') == 1 and not quoted:
            raise FieldmarkError(
                f"{file}, line {line}: a quote is not closed. Keep each name on one line."
            )
        may_be_cells = is_csv and not (quoted or has_header) and set(name) & set(_DELIMITERS)
        if len(filled) > 1 or may_be_cells:
            raise FieldmarkError(
                f"{file}, line {line}: {' '.join(filled)[:60]!r} looks like several columns, but "
                f"no header says which is which. {_ADD_HEADER}. If each line is one name, write "
                "'label' on a line above them, and use no tabs."
            )
        if has_header is None and (has_header := _is_list_header(name)):
            continue
        if not has_header and column_key(name) in ("label", "class"):
            raise FieldmarkError(
                f"{file}, line {line}: '{name}' could be a header or a class. If it is the header, "
                "delete the lines above it. If it is a class, write 'label' on a new first line."
            )
        yield _Entry(line, name)


def _below_title(file: Path, rows: Iterator[NumberedRow]) -> Iterator[NumberedRow]:
    """Skip a title that is marked as one, and refuse first lines that only may be one."""
    head = list(islice(rows, 100))
    texts = ((line, normalise_label(" ".join(cells))) for line, cells in head)
    filled = [(line, text) for line, text in texts if text and not text.startswith("```")]
    if len(filled) < 2 or _is_list_header(filled[0][1]):
        return chain(head, rows)
    marked = [i for i, (_, text) in enumerate(filled) if _HEADING.fullmatch(text)]
    if marked == [0] or (marked == [1] and filled[1][1][-1] in "=-"):
        return chain((row for row in head if row[0] > filled[marked[0]][0]), rows)
    # An empty line sets the first lines apart only if the names below have none between them.
    gaps = [i for i, (a, b) in enumerate(pairwise(filled), start=1) if b[0] > a[0] + 1]
    is_apart = len(gaps) == 1 and gaps[0] <= 3 and len(filled) - gaps[0] >= 3
    line, text = filled[0]
    if is_apart or marked[:1] == [0] or _TITLE_WORD.search(text):
        raise FieldmarkError(
            f"{file}, line {line}: '{text[:60]}' could be a title or a class. If it is a title, "
            "delete it. If it is a class, write 'label' on a new first line."
        )
    return chain(head, rows)


def _collect(file: Path, entries: Iterable[_Entry]) -> dict[str, str]:
    found: dict[str, _Entry] = {}
    for entry in entries:
        line, cells = entry.line, (entry.label, entry.description)
        if any(map(_CONTROL_CHARACTER.search, cells)):
            raise FieldmarkError(f"{file}, line {line}: there is binary data. {_FORMATS}")
        if any(isinstance(cell, ErrorCell) for cell in cells):
            raise FieldmarkError(
                f"{file}, line {line}: a cell shows an error such as #N/A. "
                "Mend the formula, or type a value."
            )
        label, description = map(normalise_label, cells)
        if label.startswith("```"):  # the fence around text that was pasted from Markdown
            continue
        if not label:
            if description:
                raise FieldmarkError(
                    f"{file}, line {line}: the description '{description[:60]}' has no label. "
                    "Fill it in, or delete the row."
                )
            continue
        first = found.get(label)
        if not (first and first.description):
            found[label] = _Entry(line, label, description)
        elif description and description != first.description:
            raise FieldmarkError(
                f"{file}, lines {first.line} and {line}: '{label}' has two descriptions, "
                f"'{first.description[:60]}' and '{description[:60]}'. Keep one row for each class."
            )
        if len(found) > MAX_CLASSES:
            raise FieldmarkError(
                f"{file} lists more than {MAX_CLASSES:,} classes, which is the limit. "
                "Check that it is the class list, and keep only the classes that you need."
            )
    if not found:
        raise FieldmarkError(f"{file} lists no classes. Write a class name on each line.")
    return {label: entry.description or label for label, entry in found.items()}
