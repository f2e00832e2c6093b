"""What each row of a label file says, and the ways in which a row can be unusable."""

from typing import NamedTuple

from fieldmark.data.layouts.stated_boxes import StatedBox


class Fault(NamedTuple):
    """One way in which a row can be unusable."""

    cause: str
    remedy: str
    kind: str = "bad-row"  # the kind of finding under which `check` reports it


class Annotation(NamedTuple):
    """What one row says, before its path and split are looked up."""

    line: int
    image: str
    label: str | None = ""  # empty for an unlabelled photo, None in a faulty row
    split: str = ""
    group: str = ""
    box: StatedBox | None = None
    fault: Fault | None = None
    sampling: str = ""


WIDE = Fault("More cells than the header has", "Put quotes around a cell that holds the separator.")
NO_IMAGE = Fault("No image", "Fill it in, or delete the row.")
MULTI_LABEL = Fault(
    "Several one-hot columns are marked", "A photo can have one label only. Mark one column."
)
ERROR = Fault(
    "An error such as #N/A for the label, split or group", "Mend the formula, or type a value."
)
SPLIT = Fault("Unknown split", "Write train, val or test, or remove the column.")
MISSING = Fault(
    "No such file",
    "Paths are relative to the table, or to --images DIR. Correct them, or delete the rows.",
    "missing-file",
)
SEVERAL = Fault("Several files match", "Write the file's exact name, with its extension.")
CONFLICT = {
    field: Fault(f"A photo with two {field}s", "Keep one row for each photo.", kind)
    for field, kind in (("label", "conflict"), ("split", "leak"), ("group", "bad-row"))
}


def bad_box(reason: object) -> Fault:
    return Fault(
        f"A box cannot be used, since {reason}",
        "Correct it, or add --boxes off to use whole photos.",
    )
