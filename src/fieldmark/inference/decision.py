"""From a model's outputs to its answer. This needs no network weights, so outputs can be stored."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from fieldmark.data.boxes import PhotoRef
from fieldmark.data.names import pluralise
from fieldmark.data.taxonomy import Taxonomy
from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.evaluation.acceptance import (
    acceptance_threshold,
    check_max_error,
    photos_needed,
    photos_needed_like,
)
from fieldmark.evaluation.calibration import Calibration
from fieldmark.evaluation.shift import ShiftMonitor
from fieldmark.inference.predictions import Fallback, Guess, Prediction

FALLBACK_ERROR = 0.05  # without `max_error`, a name is sure from a probability of 95%
_AUDIT = "A labelled random sample of the photos, given as --audit, can set the threshold instead."


class Scores(NamedTuple):
    """All that an answer needs of one photo. It does not depend on any rate or on the taxonomy."""

    logits: Tensor  # (C,), float32
    ood_score: float
    undetected: bool = False  # a file of boxes has none for it, so it is unknown


Scored = tuple[PhotoRef | None, Scores | FieldmarkError]  # None for an image in memory


class Audit(NamedTuple):
    """A model's outputs on a labelled random sample of the photos that it is to label."""

    logits: Tensor  # (N, C)
    ood_scores: Tensor  # (N,)
    labels: Tensor  # (N,); C or more for a class that the model lacks


def check_top(top: int) -> None:
    if not isinstance(top, Integral) or top < 1:
        raise FieldmarkError(f"top must be at least 1, and a whole number, not {top!r}.")


@dataclass(frozen=True, eq=False)
class DecisionRule:
    """The thresholds and the taxonomy that turn `Scores` into a `Prediction`."""

    classes: Sequence[str]
    calibration: Calibration
    taxonomy: Taxonomy | None = None
    max_error: float | None = None
    audit: Audit | None = None  # sets the threshold, in place of the held-out photos

    def __post_init__(self) -> None:
        if self.max_error is not None:
            check_max_error(self.max_error)

    @cached_property
    def threshold(self) -> float:
        """The confidence from which a known photo is accepted; infinite if none is."""
        if self.max_error is None or (self.audit is None and self.calibration.added_classes):
            return math.inf
        return acceptance_threshold(*self._sample, self.max_error)

    def answer(
        self,
        scores: Iterable[Scores],
        *,
        top: int = 5,
        path: str | None = None,
        box: Sequence[float] | None = None,
        group: str | None = None,
        paths: Sequence[str] | None = None,
    ) -> Prediction:
        """The answer for one photo, or for a group's photos, which are read once and not kept."""
        probabilities, unknown = self._pooled(scores)
        ranked, order = probabilities.sort(descending=True, stable=True)
        candidates = int(self.calibration.candidate_counts(ranked[None]))
        names = [self.classes[index] for index in order[: max(top, candidates)].tolist()]
        confidences = ranked[:top].tolist()
        if self.max_error is None:
            accepted, is_sure = None, confidences[0] >= 1 - FALLBACK_ERROR
        else:
            accepted = is_sure = not unknown and confidences[0] >= self.threshold
        return Prediction(
            path=path,
            label=names[0],
            confidence=confidences[0],
            top=[Guess(label=n, confidence=c) for n, c in zip(names, confidences, strict=False)],
            unknown=unknown,
            candidates=names[:candidates],
            accepted=accepted,
            box=None if box is None else list(box),
            group=group,
            paths=None if paths is None else list(paths),
            fallback=None if is_sure or unknown else self._fallback(probabilities),
            has_taxonomy=self.taxonomy is not None,
        )

    def shift_monitor(self) -> ShiftMonitor:
        """A new monitor, to `add` each photo's `ood_score` to. After an audit it never warns."""
        return ShiftMonitor(() if self.audit else self.calibration.ood_scores)

    def notes(self, by_group: bool = False) -> list[str]:
        """What is promised, what is not, and why."""
        notes = self.calibration.notes()
        if self.taxonomy and (missing := self.taxonomy.missing(self.classes)):
            notes.append(f"The taxonomy has no coarser name for {truncate_list(missing)}.")
        if self.max_error is not None:
            notes += self._promise(self.max_error, by_group)
        return notes

    def _promise(self, max_error: float, by_group: bool) -> list[str]:
        calibration, rate = self.calibration, f"{100 * max_error:g}%"
        if self.threshold == math.inf:
            return [f"No photo is accepted: {self._why_none(max_error, rate)}"]
        confidences, _ = self._sample
        source = "audited" if self.audit else "held-out"
        share = (confidences >= self.threshold).double().mean()
        notes = [
            f"Photos are accepted from a confidence of {self.threshold:.1%}, which {share:.0%} of "
            f"the {len(confidences):,} {source} photos reach. With 90% confidence, at most {rate} "
            f"of the accepted are wrong, if the photos are like the {source} ones."
        ]
        if not self.audit and calibration.after_chosen:
            notes.append(f"That is for the labelled archive's rest, not for new photos. {_AUDIT}")
        if not self.audit and calibration.tuned_further:
            notes.append(f"The fine-tuning after calibration makes that approximate. {_AUDIT}")
        if not self.audit and calibration.unscored_classes:
            notes.append(f"That does not cover photos of the classes never held out. {_AUDIT}")
        if by_group:
            notes.append("That was shown for single photos, and is no guarantee for groups.")
        return notes

    def _why_none(self, max_error: float, rate: str) -> str:
        calibration, (confidences, is_wrong) = self.calibration, self._sample
        if not self.audit and calibration.added_classes:
            return f"classes were added after the held-out photos were scored. {_AUDIT}"
        if not self.audit and calibration.on_chosen:
            return f"photos that were chosen for labelling cannot show an error rate. {_AUDIT}"
        if not self.audit and calibration.photos and not calibration.confidences:
            return f"this older model file lacks its held-out mistakes. Train again. {_AUDIT}"
        has = pluralise(len(confidences), "audited photo" if self.audit else "held-out photo")
        if needed := photos_needed_like(confidences, is_wrong, max_error):
            remedy = f"With photos like these it would take about {needed:,}. Label more"
        else:
            remedy = (
                f"That takes at least {photos_needed(max_error):,} confident photos without a "
                "mistake, and more with some. Label more, correct wrong labels"
            )
        return f"{has} cannot show an error of at most {rate}. {remedy}, or allow a larger error."

    @cached_property
    def _sample(self) -> tuple[Tensor, Tensor]:
        """The acceptance scores of the photos that set the threshold, and which are wrong."""
        if self.audit is None:
            return self.calibration.held_out()
        confidences, chosen = self.calibration.probabilities(self.audit.logits).max(1)
        scores = self.calibration.acceptance_scores(confidences, self.audit.ood_scores)
        return scores, chosen != self.audit.labels

    def _pooled(self, scores: Iterable[Scores]) -> tuple[Tensor, bool]:
        """The probabilities (C,) of the mean logits, and whether the mean photo is unknown.

        A sum of logits would take a burst's near copies for independent evidence. Photos without
        a detection count only if there are no others.
        """
        totals: dict[bool, tuple[Tensor | int, float, int]] = {}
        for logits, ood_score, undetected in scores:
            logit_sum, ood_sum, count = totals.get(undetected, (0, 0.0, 0))
            totals[undetected] = logit_sum + logits.double(), ood_sum + ood_score, count + 1
        is_empty = min(totals)
        logit_sum, ood_sum, count = totals[is_empty]
        probabilities = self.calibration.probabilities(torch.as_tensor(logit_sum)[None] / count)
        mean_ood = torch.tensor(ood_sum / count, dtype=torch.float64)
        return probabilities[0], is_empty or bool(self.calibration.is_unknown(mean_ood))

    @cached_property
    def _levels(self) -> list[tuple[str, list[str], Tensor]]:
        """Each level with its names, and each class's index among them."""
        if self.taxonomy is None:
            return []
        levels = []
        for depth, level in enumerate(self.taxonomy.levels):
            lineages, index = self.taxonomy.lineages, {"": 0}
            names = [lineages[name][depth] if name in lineages else "" for name in self.classes]
            members = [index.setdefault(name, len(index)) for name in names]
            levels.append((level, list(index), torch.tensor(members)))
        return levels

    def _fallback(self, probabilities: Tensor) -> Fallback | None:
        for level, names, members in self._levels:
            sums = members.bincount(probabilities)
            best = int(sums.argmax())
            if names[best] and sums[best] >= 1 - (self.max_error or FALLBACK_ERROR):
                return Fallback(
                    level=level, label=names[best], confidence=min(sums[best].item(), 1.0)
                )
        return None
