"""What an audit has shown, and what a new one would take."""

import math
from dataclasses import dataclass

from fieldmark.data.names import pluralise


@dataclass(frozen=True, kw_only=True)
class AuditResult:
    """A bound on the wrong guesses among the photos that an audit covers. `str` says it in words.

    Attributes:
        answered: The drawn photos that count: those before the first that has no answer.
        wrong: Those of them whose guess was wrong, or that were skipped.
        waiting: The drawn photos that have no answer yet.
        accepted: The unlabelled photos that the bound is for.
        error: At most this share of their guesses is wrong.
        confidence: The probability that all bounds of the folder's audits hold, at all times.
        max_error: The audit's goal, or None.
        passed: Whether `error` meets that goal.
        needed: About how many more answers would meet it. None without a goal, or if `hopeless`.
        hopeless: Too many guesses are wrong for that goal. Label more, and audit again.

    Example:
        >>> print(labelling.status().audit)
        With 90% confidence, the other 8,400 can be accepted with at most 2% wrong.
    """

    answered: int
    wrong: int
    waiting: int
    accepted: int
    error: float
    confidence: float
    max_error: float | None
    passed: bool
    needed: int | None
    hopeless: bool

    def __str__(self) -> str:
        if not self.accepted:
            return "The audit covers no unlabelled photo that has a guess."
        if self.error == 1:
            return f"After {pluralise(self.answered, 'answer')} the audit shows no bound."
        return (
            f"With {self.confidence:.0%} confidence, the other {self.accepted:,} can be accepted "
            f"with at most {percent_up(self.error)} wrong."
        )


@dataclass(frozen=True, kw_only=True)
class AuditPlan:
    """What a new audit would take, by the model's own estimate of its error.

    Attributes:
        accepted: The unlabelled photos that are sure enough for the goal.
        answers: About how many of them would have to be checked. None if there are none.
        worthwhile: Whether that is at most a quarter of them. If not, label more first.

    Example:
        >>> labelling.plan_audit(0.02)
        AuditPlan(accepted=8800, answers=424, worthwhile=True)
    """

    accepted: int
    answers: int | None
    worthwhile: bool


def percent_up(bound: float) -> str:
    """To a tenth of a point, and never below the bound."""
    return f"{math.ceil(round(1000 * bound, 9)) / 10:g}%"
