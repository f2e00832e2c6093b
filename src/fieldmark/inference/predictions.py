"""What prediction returns."""

from dataclasses import asdict, dataclass
from typing import Any, TypedDict


class Guess(TypedDict):
    label: str
    confidence: float


@dataclass(frozen=True, kw_only=True)
class Prediction:
    path: str | None  # None for an image or array in memory
    label: str
    confidence: float
    top: list[Guess]
    unknown: bool
    candidates: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True, kw_only=True)
class Failure:
    """A photo that could not be read."""

    path: str | None
    error: str

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
