"""What the labels so far say about every photo, and which photos to ask about next."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from fieldmark.checking.label_issues import MIN_ODDS
from fieldmark.evaluation.ood import class_means
from fieldmark.labelling.head import Prior, cross_validate, fit_head
from fieldmark.labelling.selection import Selection

__all__ = ["NONE", "UNLABELLED", "Learner", "Prior"]

UNLABELLED = -1
NONE = -2  # none of these classes
_CHUNK = 2**21  # logits that are in memory at once
# A photo is novel, and perhaps of a new class, if it is less like its guessed class than all but
# this share of the labelled photos are.
_NOVEL_QUANTILE = 0.02
_NOVEL_GROUP = 0.9  # the novel share of similar photos from which they are offered as a group


class Learner:
    """Fitted to features (N, D) and their labels (N,). It never changes, and takes row numbers."""

    def __init__(
        self,
        features: Tensor,
        labels: Tensor,
        classes: int,
        prior: Prior | None = None,
        seed: int = 0,
    ) -> None:
        self._features, self._classes = features, classes
        # "None of these" is learnt as one more class, so that photos like them get no suggestion.
        self._labels = labels.masked_fill(labels == NONE, classes)
        if prior:
            prior = Prior(
                pad(prior.weight, (0, 0, 0, 1)), pad(prior.bias, (0, 1), value=-torch.inf)
            )
        self._head = fit_head(features, self._labels, classes + 1, prior) if len(labels) else None
        guesses = torch.zeros_like(labels)
        self.confidences, margins, typicality = torch.zeros(3, len(labels))
        is_labelled = self._labels >= 0
        means = class_means(features[is_labelled], self._labels[is_labelled], classes + 1)
        means, size = normalize(means), min(_CHUNK // (classes + 1) + 1, 4096)
        for rows in (slice(start, start + size) for start in range(0, len(labels), size)):
            if self._head:
                best = self._head(features[rows]).log_softmax(1).topk(2)
                guesses[rows] = best.indices[:, 0]
                self.confidences[rows] = best.values[:, 0].exp()
                margins[rows] = -best.values.diff()[:, 0]
            else:
                guesses[rows] = self._labels.max().clamp_min(0)  # the only class, if there is one
            typicality[rows] = (normalize(features[rows]) * means[guesses[rows]]).sum(1)
        self._means = means
        has_guess = (guesses < classes) & (self._head is not None)
        self.guesses = guesses.where(has_guess, UNLABELLED)
        self.confidences *= has_guess
        self._is_novel = torch.zeros(len(labels), dtype=torch.bool)
        if is_labelled.any():
            lowest = typicality[is_labelled].quantile(_NOVEL_QUANTILE)
            self._is_novel = (typicality < lowest) & means.any(1)[guesses]
        self._selection = Selection(features, self._labels, guesses, margins, typicality, seed)

    def suggest(self, count: int, available: Tensor) -> list[int]:
        """The available rows that are most worth labelling, the most valuable first."""
        return self._selection.choose(count, available)

    def page(
        self, count: int, available: Tensor, label: int | None = None
    ) -> tuple[int | None, list[int]]:
        """A class and available rows that are guessed to be of it, or None and similar rows."""
        first = []
        if label is None:
            first = self.suggest(1, available)
            if not first:
                return None, []
            label = int(self.guesses[first[0]])
            group = [*first, *self.nearest(first[0], count - 1, available)]
            if label == UNLABELLED or self._is_novel[group].float().mean() > _NOVEL_GROUP:
                return None, group[: (count + 1) // 2]  # the nearer half is more often one class
        guessed = available & (self.guesses == label)
        rows = [*first, *self._selection.uncertain(count, guessed & ~self._is_novel)]
        # Novel photos are mostly wrong guesses, and each would cost a correction.
        rows += self._selection.nearest(
            self._means[label], count // 4 + 1, guessed & self._is_novel
        )
        rows = list(dict.fromkeys(rows))[:count]
        return label, sorted(rows, key=lambda row: -float(self.confidences[row]))

    def likely(self, index: int, top: int) -> list[tuple[int, float]]:
        """A row's likeliest classes, with their probabilities."""
        if self._head is None:
            return []
        probabilities = self._head(self._features[index, None])[0].softmax(0)[: self._classes]
        best = probabilities.topk(min(top, self._classes))
        found = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        return [(label, probability) for label, probability in found if probability > 0]

    def doubted(self, count: int, among: Tensor) -> list[tuple[int, int, float]]:
        """Rows whose label the others contradict, the worst first, with the likelier class."""
        return [each for each in self._doubts if among[each[0]]][:count]

    def nearest(self, index: int, count: int, among: Tensor) -> list[int]:
        """The rows that are most like this one, without itself."""
        among = among.index_fill(0, torch.tensor(index), False)
        return self._selection.nearest(self._features[index], count, among)

    def examples(self, label: int, count: int, near: int | None = None) -> list[int]:
        """A class's labelled rows: the most typical first, or those most like the row `near`."""
        among = self._labels == label
        if near is not None:
            return self.nearest(near, count, among)
        return self._selection.nearest(self._features[among].mean(0), count, among)

    @cached_property
    def _doubts(self) -> list[tuple[int, int, float]]:
        if self._head is None or self._head.lda is None:
            return []
        rows, logits = cross_validate(self._features, self._labels, self._head)
        probabilities = logits.softmax(1)
        given = probabilities.gather(1, self._labels[rows, None])[:, 0]
        best, others = probabilities[:, : self._classes].max(1)
        order = given.argsort()
        order = order[(best > MIN_ODDS * given)[order]]
        return list(zip(*(each[order].tolist() for each in (rows, others, best)), strict=True))
