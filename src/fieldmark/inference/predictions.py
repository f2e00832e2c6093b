"""What prediction returns."""

from dataclasses import asdict, dataclass
from typing import Any, TypedDict


class Guess(TypedDict):
    """A class with its calibrated probability."""

    label: str
    confidence: float


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """A model's answer for one photo.

    Attributes:
        path: The photo's file; None for an image or array in memory.
        label: The likeliest class.
        confidence: Its calibrated probability.
        top: The likeliest classes, each as {"label", "confidence"}.
        unknown: Whether the photo is out of distribution, and may be of none of the classes.
        candidates: The conformal prediction set, which holds the true class as often as the
            model's `coverage` says.

    Example:
        >>> (prediction,) = model.predict("new.jpg")
        >>> None if prediction.unknown else prediction.label
    """

    path: str | None
    label: str
    confidence: float
    top: list[Guess]
    unknown: bool
    candidates: list[str]

    def to_dict(self) -> dict[str, Any]:
        """What `predict --json` prints for the photo."""
        return asdict(self)


@dataclass(frozen=True, kw_only=True)
class Failure:
    """What `Model.stream` yields for a photo that cannot be read.

    Attributes:
        path: The photo's file; None for an image or array in memory.
        error: The cause and the remedy.

    Example:
        >>> [each.error for each in model.stream("photos/") if isinstance(each, fieldmark.Failure)]
    """

    path: str | None
    error: str

    def to_dict(self) -> dict[str, Any]:
        """What `predict --json` prints for the photo."""
        return asdict(self)
