"""What `Labelling` gives back."""

from dataclasses import dataclass
from typing import Literal

from fieldmark.data.boxes import Box, PhotoRef
from fieldmark.errors import FieldmarkError
from fieldmark.labelling.audit_results import AuditResult

State = Literal["unlabelled", "labelled", "none", "skipped"]


@dataclass(frozen=True, kw_only=True)
class Suggestion:
    """What gets one label: a photo, a box, or a group of either.

    Attributes:
        id: A number that stays with the photo, wherever it moves.
        path: The file; of a group, its first.
        label: The model's guess. None if it has none, and during an audit.
        confidence: The probability of that guess.
        answer: The label that a person gave, if any.
        state: unlabelled, labelled, skipped, or none for "none of these".
        box: The part of the photo, or None for all of it.
        group: The group's name, or None.
        photos: The one photo or box, or all of the group's.

    Example:
        >>> [(each.path, each.label) for each in labelling.suggest(1)]
        [('archive/0042.jpg', 'oak')]
    """

    id: int
    path: str
    label: str | None
    confidence: float | None
    answer: str | None
    state: State
    box: Box | None
    group: str | None
    photos: tuple[PhotoRef, ...]


@dataclass(frozen=True, kw_only=True)
class LabellingStatus:
    """How far a labelling has come. A group counts once, and so do exact copies of a photo.

    Attributes:
        total: The photos, boxes or groups that can be labelled.
        encoded: Those of them that can be suggested so far.
        labelled: Those that a person gave a class.
        none: Those answered with "none of these".
        skipped: Those that were skipped.
        to_review: The unlabelled ones that a sort set aside.
        counts: How many labels each class has.
        unreadable: Why each photo that is left out cannot be read, by path.
        missing: The last paths of labelled photos that have vanished. Their labels are kept.
        expected_error: The share of wrong guesses among the rest, by the model's own estimate.
        audit: The bound on that share that the audit gives, or None.
        is_encoding: Photos are still being encoded.
        is_fitting: The suggestions do not reflect the last answer yet.
        error: Why work in the background failed, or None.
        step: The number of the newest step.

    Example:
        >>> labelling.status().counts
        {'elm': 12, 'oak': 31}
    """

    total: int
    encoded: int
    labelled: int
    none: int
    skipped: int
    to_review: int
    counts: dict[str, int]
    unreadable: dict[str, str]
    missing: tuple[str, ...]
    expected_error: float | None
    audit: AuditResult | None
    is_encoding: bool
    is_fitting: bool
    error: str | None
    step: int


class ConflictError(FieldmarkError):
    """Some photos were given another answer since the caller last looked."""

    photos: list[int]
