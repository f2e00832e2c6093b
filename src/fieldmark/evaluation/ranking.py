"""Which photos a model gets right: by class, and against another model."""

import torch
from torch import Tensor

from fieldmark.errors import FieldmarkError
from fieldmark.evaluation.arrays import Array, labelled_rows, tensor

_ROWS_AT_ONCE = 4096


def hits(logits: Array, labels: Array, k: int = 1) -> Tensor:
    """Return (N,) booleans: whether each label is among the `k` highest logits.

    Args:
        logits: (N, C). Of tied classes the earlier comes first, as in prediction.
        labels: (N,), class numbers. One of C or more is never a hit.
        k: 1 for top-1, 5 for top-5.

    Example:
        >>> analysis.hits(outputs.logits, outputs.labels, k=5).float().mean()
    """
    logits, labels = labelled_rows(logits, labels)
    if k < 1:
        raise FieldmarkError(f"k must be at least 1, not {k}.")
    classes = torch.arange(logits.shape[1])
    found = []
    for scores, true in zip(logits.split(_ROWS_AT_ONCE), labels.split(_ROWS_AT_ONCE), strict=True):
        own = scores.gather(1, true.clamp_max(len(classes) - 1)[:, None])
        ahead = (scores > own) | ((scores == own) & (classes < true[:, None]))
        found.append((ahead.sum(1) < k) & (true < len(classes)))
    return torch.cat(found)


def per_class_accuracy(logits: Array, labels: Array, k: int = 1) -> Tensor:
    """Return each class's top-`k` accuracy (C,), which is NaN for a class without photos.

    Args:
        logits: (N, C).
        labels: (N,), class numbers.
        k: 1 for top-1, 5 for top-5.

    Example:
        >>> analysis.per_class_accuracy(outputs.logits, outputs.labels).argmin()
    """
    logits, labels = labelled_rows(logits, labels)
    classes = logits.shape[1]
    right = labels[hits(logits, labels, k)].bincount(minlength=classes)
    return right.double() / labels.bincount(minlength=classes)[:classes]


def win_ratio(a_hits: Array, b_hits: Array) -> dict[str, float]:
    """Return the shares of photos that `only_a`, `only_b`, `both` and `neither` get right.

    Args:
        a_hits: (N,), the `hits` of model A.
        b_hits: (N,), those of model B on the same photos.

    Example:
        >>> analysis.win_ratio(tuned_hits, probe_hits)["only_a"]
    """
    a, b = _paired(a_hits, b_hits)
    return _shares(only_a=a & ~b, only_b=b & ~a, both=a & b, neither=~a & ~b)


def per_class_win_ratio(a_hits: Array, b_hits: Array, labels: Array) -> dict[str, float]:
    """Return the shares of classes in which `a` gets more photos right, `b` does, or they `tie`.

    Args:
        a_hits: (N,), the `hits` of model A.
        b_hits: (N,), those of model B on the same photos.
        labels: (N,), class numbers.

    Example:
        >>> analysis.per_class_win_ratio(tuned_hits, probe_hits, labels)["a"]
    """
    a, b = _paired(a_hits, b_hits)
    gains, labels = labelled_rows((a.double() - b.double())[:, None], labels)
    lead = labels.bincount(gains[:, 0])[labels.unique()]
    return _shares(a=lead > 0, b=lead < 0, tie=lead == 0)


def negative_transfer(baseline_hits: Array, tuned_hits: Array) -> float:
    """Return the share of all photos that the baseline gets right and the tuned model wrong.

    Args:
        baseline_hits: (N,), the `hits` of a probe, or of a model trained from scratch.
        tuned_hits: (N,), those of the fine-tuned model on the same photos.

    Example:
        >>> analysis.negative_transfer(probe_hits, tuned_hits)
    """
    return win_ratio(baseline_hits, tuned_hits)["only_a"]


def _paired(a: Array, b: Array) -> tuple[Tensor, Tensor]:
    a, b = tensor(a), tensor(b)
    if a.ndim != 1 or a.shape != b.shape or not len(a):
        raise FieldmarkError(
            f"Give both models' hits on the same photos, (N,) each, not {tuple(a.shape)} and "
            f"{tuple(b.shape)}."
        )
    return a.bool(), b.bool()


def _shares(**cases: Tensor) -> dict[str, float]:
    return {name: case.double().mean().item() for name, case in cases.items()}
