"""What `explain` returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fieldmark.inference.predictions import Prediction
from fieldmark.reporting.concepts import Match, Patches
from fieldmark.reporting.evidence import Evidence


class Neighbour(NamedTuple):
    path: Path
    cosine: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Concepts:
    patches: Patches
    attention: NDArray[np.float32] | None
    partner: Patches | None  # of the first class's nearest training photo
    matches: list[Match]


@dataclass(frozen=True, kw_only=True, eq=False)
class Explanation:
    prediction: Prediction
    runner_up: str
    evidence: Evidence  # for the first class
    for_first: Evidence  # its lead over the runner-up
    for_runner_up: Evidence  # the reverse
    nearest: dict[str, list[Neighbour]]  # training photos of both classes; empty without the run
    concepts: Concepts | None  # for Concept-Tuning

    def to_dict(self) -> dict[str, Any]:
        """The prediction, with the runner-up, the evidence map and the nearest photos."""
        return self.prediction.to_dict() | {
            "runner_up": self.runner_up,
            "evidence": self.evidence.map.astype(float).round(3).tolist(),
            "nearest": {
                label: [{"path": str(path), "cosine": cosine} for path, cosine in found]
                for label, found in self.nearest.items()
            },
        }
