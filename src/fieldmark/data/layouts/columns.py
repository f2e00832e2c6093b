"""Finds a table's header row, and which column is which."""

from collections.abc import Collection, Sequence
from pathlib import Path

from fieldmark.data.files import is_photo
from fieldmark.data.layouts.text import NumberedRow
from fieldmark.data.names import normalise_label
from fieldmark.errors import FieldmarkError, truncate_list

RELATIVE_TO = "relative_to"  # in a table of ours: the folder that the row's path starts in
SAMPLING = "sampling"  # how the row's photo came to be labelled

# For each role, tiers of names: a name in an earlier tier wins, two in one tier are ambiguous.
_SYNONYMS = {
    "image": (
        "image",
        "images img photo picture file filename filepath path fname imagepath imagefile imagename "
        "imagefilename imgpath imgname imgfile imgfilename photopath photofile photoname",
        "imageid imgid photoid",
        "id",
    ),
    "label": (
        "label",
        "labels class classname labelname category species breed variety taxon scientificname "
        "commonname diagnosis dx target",
        "classid labelid categoryid speciesid",
    ),
    "split": ("split", "set subset partition datasplit"),
    "group": (
        "group",
        "groupid individual individualid specimen specimenid patient patientid subjectid "
        "lesionid observationid",
    ),
}
# Too vague to mark a row as the header, so they count only where nothing else fits.
_LAST_RESORT = {
    "image": ("filepaths", "filenames", "paths", "files", "imageids", "idcode", "imageurl"),
    "label": ("choice", "classes", "tag", "tags", "groundtruth"),
}


def header_score(cells: list[str], chosen: dict[str, str | None]) -> tuple[int, int]:
    """Rank a row as the header: by how many of image and label it names, then by its width.

    Rows that name both rank equally, so that the first of them wins.
    """
    named = sum(bool(matching_columns(cells, role, chosen[role])) for role in ("image", "label"))
    width = sum(map(bool, cells))
    return (named if width > 1 else 0), (0 if named == 2 else width)


def find_columns(
    file: Path,
    header: NumberedRow,
    chosen: dict[str, str | None],
    with_photos: Sequence[int],
    needs_labels: bool = True,
) -> dict[str, int]:
    """Map each role to its column. The label's may be absent, as it is in a one-hot table.

    `chosen` has the user's name, or None, for image and label. `with_photos` is `photo_columns`.
    """
    cells = header[1]
    found: dict[str, int] = {}
    # The user's choices come first, so that no other role can claim those columns.
    roles = _SYNONYMS if needs_labels else ("image", "group")
    for role in sorted(roles, key=lambda role: not chosen.get(role)):
        free = ["" if i in found.values() else name for i, name in enumerate(cells)]
        matches = matching_columns(free, role, chosen.get(role))
        if not (matches or chosen.get(role)):
            if role == "image":
                matches = [i for i in with_photos if free[i]]
            names = _LAST_RESORT.get(role, ())
            matches = matches or [i for i, name in enumerate(free) if column_key(name) in names]
        if len(matches) > 1:
            raise ambiguous_column(file, header, role, matches)
        if matches:
            found[role] = matches[0]
        elif role == "image" or chosen.get(role):
            raise missing_column(file, header, role, chosen[role])
    return {role: found[role] for role in _SYNONYMS if role in found}


def photo_columns(header: list[str], rows: Sequence[list[str]]) -> list[int]:
    """The columns in which most of these rows name a photo, and the header does not."""
    return [
        i
        for i, name in enumerate(header)
        if not is_photo(name) and 2 * sum(is_photo(r[i]) for r in rows if i < len(r)) > len(rows)
    ]


def ambiguous_column(
    file: Path, header: NumberedRow, role: str, matches: Sequence[int]
) -> FieldmarkError:
    line, cells = header
    return FieldmarkError(
        f"{file}, line {line}: the {role} column could be "
        f"{' or '.join(repr(cells[i]) for i in matches)}. "
        f"Head only the right one '{role}'{_or_name_it(role)}."
    )


def missing_column(
    file: Path, header: NumberedRow, role: str, name: str | None = None, hint: str = ""
) -> FieldmarkError:
    line, cells = header
    return FieldmarkError(
        f"{file}, line {line}: no '{name or role}' column among "
        f"{truncate_list([repr(cell[:40]) for cell in cells if cell], 12)}. The table "
        f"needs a header row. Head the {role} column '{role}'{_or_name_it(role)}.{hint}"
    )


def column_flag(role: str) -> str:
    return f"--set {role}_column=NAME (--{role}-column NAME in check and evaluate)"


def _or_name_it(role: str) -> str:
    return f", or name it with {column_flag(role)}" if role in ("image", "label") else ""


def column_notes(
    header: list[str], columns: dict[str, int], one_hot: Sequence[int], others: Collection[int]
) -> list[str]:
    """`others` are the further columns that are understood."""
    renamed = [
        f"'{header[i]}' as {role}" for role, i in columns.items() if column_key(header[i]) != role
    ]
    used = {*columns.values(), *one_hot, *others}
    unused = [name for i, name in enumerate(header) if name and i not in used]
    notes = [f"Read column {', '.join(renamed)}."] if renamed else []
    if one_hot:
        notes.append(f"Read {len(one_hot):,} one-hot columns as the classes.")
    return notes + ([f"Columns not used: {truncate_list(unused, 8)}."] if unused else [])


def matching_columns(cells: list[str], role: str, chosen: str | None) -> list[int]:
    if chosen and chosen in cells:
        return [i for i, cell in enumerate(cells) if cell == chosen]
    keys = [column_key(cell) for cell in cells]
    for tier in [column_key(chosen)] if chosen else _SYNONYMS[role]:
        names = set(tier.split())
        if matches := [i for i, key in enumerate(keys) if key in names]:
            return matches
    return []


def column_key(name: str) -> str:
    return "".join(filter(str.isalnum, normalise_label(name).casefold()))
