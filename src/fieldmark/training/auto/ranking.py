"""Which backbone is likely to give the best model in the end, from a few held-out photos."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

# A lead on few photos shrinks as the photos grow in number: the ratio of two backbones' losses is
# raised to the power (photos raced / all photos) ** _FADING.
_FADING = 0.25
# Fine-tuning brings its usual gain with enough epochs and 20 photos a class. It brings none with a
# fifth of those photos, and compounds twice with five times as many.
_ENOUGH_EPOCHS = 8
_USUAL_PHOTOS, _PHOTOS_FACTOR = 20, 5
_TIE, _CLEAR = 0.5, 2.0  # in standard errors of the paired difference
NEGLIGIBLE = 0.005  # in Brier score: about a quarter of a point of top-1


@dataclass(frozen=True, kw_only=True)
class Standing:
    """A backbone after a round."""

    name: str
    losses: Tensor  # (N,), the Brier score of each held-out photo; the same photos for all
    seconds: float  # to encode a photo
    epochs: int  # of fine-tuning that the budget would leave it
    gain: float  # the share of the loss that fine-tuning usually removes


def rank(standings: Sequence[Standing], share: float, photos_per_class: float) -> list[str]:
    """The names that are still in the race, with the present winner first.

    Args:
        standings: Every backbone of the round.
        share: The photos of the round over all the run's photos.
        photos_per_class: Of the whole run.
    """
    least = min(each.losses.mean().item() for each in standings) + NEGLIGIBLE
    times = max(0, min(2, 1 + math.log(photos_per_class / _USUAL_PHOTOS, _PHOTOS_FACTOR)))

    def projected(standing: Standing) -> Tensor:
        ratio = (standing.losses.mean().item() + NEGLIGIBLE) / least
        gain = standing.gain * min(1, standing.epochs / _ENOUGH_EPOCHS)
        return standing.losses * ratio ** (share**_FADING - 1) * (1 - gain) ** times

    losses = {each.name: projected(each) for each in standings}
    best = min(losses.values(), key=lambda each: each.mean())

    def is_within(standing: Standing, errors: float) -> bool:
        behind = losses[standing.name] - best
        error = behind.std(correction=0) / len(behind) ** 0.5
        return bool(behind.mean() <= errors * error + NEGLIGIBLE)

    winner = min((each for each in standings if is_within(each, _TIE)), key=lambda s: s.seconds)
    rivals = (each for each in standings if each is not winner and is_within(each, _CLEAR))
    return [winner.name, *(each.name for each in rivals)]
