"""The head that makes suggestions: LDA on the labels so far, averaged with a prior."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, pad

from fieldmark.data.folds import FOLDS
from fieldmark.evaluation.calibration import calibrate
from fieldmark.heads.base import FoldFeatures, LabelledFeatures
from fieldmark.heads.lda import LDA
from fieldmark.heads.names import name_scale
from fieldmark.parts.balance import log_prior

IMPOSSIBLE = -1e4  # a logit whose probability is 0, and which can still be multiplied by 0
_HALF_SHRUNK_AT = 3  # photos a class
_MAX_FITTED = 6000  # photos, so that a fit takes a fraction of a second however many are labelled
_CALIBRATION_PHOTOS = 600
_MIN_HELD_OUT = 10  # with fewer, the prior is trusted and the temperature is 1
_PRIOR_SHARES = (0.0, 0.25, 0.5, 0.75, 0.9)
_CLEAR_EVIDENCE = 3.0  # a log likelihood ratio
_PSEUDO_LABELS = 3  # the prior's surest photos stand in for a class that has no label yet


class Prior(NamedTuple):
    """A zero-shot head or a model's. The bias is -inf for a class that it does not know."""

    weight: Tensor  # (C, D)
    bias: Tensor  # (C,)

    def logits(self, features: Tensor) -> Tensor:
        return linear(features, self.weight, self.bias).clamp_min_(IMPOSSIBLE)


@dataclass(frozen=True)
class Head:
    """Called with features (N, D), it returns calibrated logits (N, C)."""

    lda: tuple[Tensor, Tensor] | None  # None: the prior alone
    prior: Prior | None = None
    prior_share: float = 0.5
    temperature: float = 1.0

    def __call__(self, features: Tensor) -> Tensor:
        prior = self.prior and self.prior.logits(features)
        if self.lda is None:
            assert prior is not None
            return prior
        return _blend(linear(features, *self.lda), prior, self.prior_share) / self.temperature


def fit_head(features: Tensor, labels: Tensor, classes: int, prior: Prior | None) -> Head | None:
    """None while nothing tells two classes apart. A negative label marks an unlabelled photo."""
    rows = _in_turns(labels)[: _most_fitted(classes)]
    if prior and _is_refuted(prior, features[rows], labels[rows]):
        prior = None
    train = _with_pseudo_labels(features, labels, rows, prior)
    if not len(rows) or len(train.labels.unique()) < 2:
        return prior and Head(None, prior)
    lda = _fit_lda(train, classes)
    held, logits = _out_of_fold(train, len(rows), classes, _CALIBRATION_PHOTOS)
    if len(held) < _MIN_HELD_OUT:
        return Head(lda, prior)
    of_prior, truth = prior and prior.logits(train.features[held]), train.labels[held]

    def tried(share: float) -> tuple[float, Head]:
        blended = _blend(logits, of_prior, share)
        temperature = _temperature(blended, truth)
        loss = cross_entropy(blended / temperature, truth).item()
        return loss, Head(lda, prior, share, temperature)

    loss, head = min(map(tried, _PRIOR_SHARES if prior else (0.0,)), key=lambda each: each[0])
    # Photos from between two classes are a toss-up for every blend, and so cannot choose one.
    if prior and len(held) * (math.log(len(train.labels.unique())) - loss) < _CLEAR_EVIDENCE:
        return Head(lda, prior, max(_PRIOR_SHARES))
    return head


def cross_validate(features: Tensor, labels: Tensor, head: Head) -> tuple[Tensor, Tensor]:
    """The labelled rows that can be held out, and their logits from heads fitted without them."""
    assert head.lda is not None
    rows = _in_turns(labels)
    train = LabelledFeatures(features[rows], labels[rows])
    held, logits = _out_of_fold(train, len(rows), len(head.lda[1]), len(rows))
    of_prior = head.prior and head.prior.logits(train.features[held])
    return rows[held], _blend(logits, of_prior, head.prior_share) / head.temperature


def _most_fitted(classes: int) -> int:
    return max(_MAX_FITTED, 2 * classes)


def _in_turns(labels: Tensor) -> Tensor:
    """The labelled rows, with the classes taking turns, so that any first part has them all."""
    rows = (labels >= 0).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[_turns(labels[rows]).argsort(stable=True)]


def _turns(labels: Tensor) -> Tensor:
    """(N,), how many earlier photos have the same label."""
    ordered, order = labels.sort(stable=True)
    turns = torch.arange(len(labels)) - torch.searchsorted(ordered, ordered)
    return turns[order.argsort()]


def _is_refuted(prior: Prior, features: Tensor, labels: Tensor) -> bool:
    """Whether it is clearly worse than guessing, and better at no temperature, as for codes.

    No better is not enough: the chosen photos are those about which a good prior is unsure.
    """
    is_known = prior.bias.isfinite()
    if int(is_known.sum()) < 2:
        return True
    is_judged = is_known[labels]
    if int(is_judged.sum()) < _MIN_HELD_OUT:
        return False
    weight = torch.column_stack(prior)[is_known]  # (K, D + 1), with the bias
    inputs = pad(features[is_judged], (0, 1), value=1.0)
    numbers = (is_known.cumsum(0) - 1)[labels[is_judged]]
    if name_scale(weight, inputs, numbers) > 0:
        return False
    loss = cross_entropy(linear(inputs, weight), numbers).item()
    return len(numbers) * (loss - math.log(len(weight))) > _CLEAR_EVIDENCE


def _with_pseudo_labels(
    features: Tensor, labels: Tensor, rows: Tensor, prior: Prior | None
) -> LabelledFeatures:
    """These rows, and then the prior's surest photos of each class that has no label."""
    chosen = labels[rows]
    if prior is not None:
        is_lacking = prior.bias.isfinite() & (chosen.bincount(minlength=len(prior.bias)) == 0)
        if is_lacking.any():
            pool = (labels < 0).nonzero()[:, 0]
            pool = pool[:: len(pool) // _MAX_FITTED + 1]
            confidences, guesses = prior.logits(features[pool]).softmax(1).max(1)
            order = confidences.argsort(descending=True)
            order = order[is_lacking[guesses[order]] & (_turns(guesses[order]) < _PSEUDO_LABELS)]
            rows, chosen = torch.cat([rows, pool[order]]), torch.cat([chosen, guesses[order]])
    return LabelledFeatures(features[rows], chosen)


def _fit_lda(train: LabelledFeatures, classes: int) -> tuple[Tensor, Tensor]:
    """The weight and bias for all classes. One without photos is impossible."""
    present, numbers = train.labels.unique(return_inverse=True)
    fold = FoldFeatures(train=train._replace(labels=numbers), classes=len(present))
    solver = LDA(shrinkage=max(0.05, 1 / (1 + len(numbers) / len(present) / _HALF_SHRUNK_AT)))
    weight, bias = torch.zeros(classes, fold.width), torch.full((classes,), IMPOSSIBLE)
    weight[present], bias[present] = solver.fit(fold)
    # Chosen labels say little about the archive's class sizes, so those count half.
    bias[present] -= log_prior(numbers, len(present)) / 2
    return weight, bias


def _out_of_fold(
    train: LabelledFeatures, labelled: int, classes: int, enough: int
) -> tuple[Tensor, Tensor]:
    """Hold out folds of the first `labelled` photos, until `enough` have logits."""
    turns = _turns(train.labels)
    folds = (turns + train.labels) % FOLDS
    # A class's only photo is never held out, so every fold knows every class.
    folds[train.labels.bincount()[train.labels] == 1] = -1
    folds[labelled:] = -1
    rows, logits = [torch.empty(0, dtype=torch.long)], [torch.empty(0, classes)]
    for fold in folds[folds >= 0].unique():
        if sum(map(len, rows)) < enough and len(train.labels.unique()) > 1:
            kept = (folds != fold).nonzero()[: _most_fitted(classes), 0]
            lda = _fit_lda(LabelledFeatures(train.features[kept], train.labels[kept]), classes)
            rows.append((folds == fold).nonzero()[:, 0])
            logits.append(linear(train.features[rows[-1]], *lda))
    return torch.cat(rows), torch.cat(logits)


def _blend(logits: Tensor, prior: Tensor | None, share: float) -> Tensor:
    """Average the logits of the classes that both know. Together, those keep their probability.

    A class that only the prior knows gets the prior's odds against them.
    """
    if prior is None or not len(logits):
        return logits
    is_known, is_fitted = prior[0] > IMPOSSIBLE, logits[0] > IMPOSSIBLE
    if not (both := is_known & is_fitted).any():
        return logits
    own, theirs = logits[:, both], prior[:, both]
    total = own.logsumexp(1, keepdim=True)
    if (only := is_known & ~is_fitted).any():
        logits = logits.where(~only, prior + (total - theirs.logsumexp(1, keepdim=True)))
    return logits.index_copy(
        1, both.nonzero()[:, 0], own.lerp(theirs, share).log_softmax(1) + total
    )


def _temperature(logits: Tensor, labels: Tensor) -> float:
    # Label smoothing would spread over the impossible classes too.
    is_possible = logits[0] > IMPOSSIBLE / 2
    return calibrate(logits[:, is_possible], (is_possible.cumsum(0) - 1)[labels]).temperature
