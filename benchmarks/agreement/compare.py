"""Train two implementations side by side, and measure how far they part."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fieldmark.algorithms.base import Batch, Method
from fieldmark.engine.optimiser import OptimConfig, build_optimiser

TOLERANCE = 1e-4
# The sources' `get_parameters(head_lr)` also gives the backbone a tenth of the head's rate.
SGD = OptimConfig(optimizer="sgd", lr=1e-3, head_lr=1e-2, weight_decay=5e-4)
Errors = dict[str, Any]  # what `compare` returns


@dataclass(frozen=True, kw_only=True)
class Reference:
    """The authors' implementation of a method, ready to train."""

    terms: Callable[[Batch], dict[str, Tensor]]  # weighted, under the names of our terms
    groups: list[dict[str, Any]]  # for its optimiser
    weight_decay: float = SGD.weight_decay
    after_step: Callable[[], None] = lambda: None
    # Pairs of our tensor and theirs. Each of theirs starts as a copy of ours.
    weights: Sequence[tuple[Tensor, Tensor]]
    statistics: Sequence[tuple[Tensor, Tensor]]


def relative_error(ours: Iterable[Tensor], theirs: Iterable[Tensor]) -> float:
    """|ours - theirs| / |theirs|, with each side's tensors taken as one vector."""
    one, two = _vector(ours), _vector(theirs)
    return ((one - two).norm() / two.norm().clamp_min(1e-12)).item()


def compare(method: Method, reference: Reference, batches: Sequence[Batch]) -> Errors:
    """The largest relative errors over the steps. Each side takes its own optimiser's steps.

    Returns:
        For each term, the error of its `loss` and of its `gradient`; the error of the `update`
        that all steps made to the weights and to the running `statistics`; and the `largest`.
    """
    optimisers = (
        build_optimiser(method, SGD),
        torch.optim.SGD(
            reference.groups,
            momentum=SGD.momentum,
            weight_decay=reference.weight_decay,
            nesterov=True,
        ),
    )
    tracked = {"update": reference.weights, "statistics": reference.statistics}
    starts = {name: _vector(ours for ours, _ in pairs) for name, pairs in tracked.items()}
    sides = [list(side) for side in zip(*reference.weights, strict=True)]
    errors: dict[str, dict[str, float]] = {}
    for step, batch in enumerate(batches):
        found = []
        for forward, weights in zip((method.train(), reference.terms), sides, strict=True):
            torch.manual_seed(step)
            found.append(_differentiate(forward(batch), weights))
        ours, theirs = found
        if ours.keys() != theirs.keys():
            raise ValueError(f"The terms differ: {sorted(ours)} and {sorted(theirs)}.")
        for name, (loss, *gradient) in ours.items():
            now = {
                "loss": relative_error([loss], theirs[name][:1]),
                "gradient": relative_error(gradient, theirs[name][1:]),
            }
            errors[name] = {k: _worst([v, errors.get(name, now)[k]]) for k, v in now.items()}
        for optimiser in optimisers:
            optimiser.step()
        with torch.no_grad():
            method.after_step()
            reference.after_step()

    changes = {
        name: relative_error(*([_vector(side) - starts[name]] for side in zip(*pairs, strict=True)))
        for name, pairs in tracked.items()
    }
    every = [*changes.values(), *(error for term in errors.values() for error in term.values())]
    return {"terms": errors, **changes, "largest": _worst(every)}


def _differentiate(terms: Mapping[str, Tensor], weights: list[Tensor]) -> dict[str, list[Tensor]]:
    """Each term followed by its gradients. Their sums are left in the weights' `grad`."""
    found = {
        name: [term, *torch.autograd.grad(term, weights, retain_graph=True, materialize_grads=True)]
        for name, term in terms.items()
    }
    for index, weight in enumerate(weights, start=1):
        weight.grad = torch.zeros_like(weight)
        for each in found.values():
            weight.grad += each[index]
    return found


def _vector(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([each.detach().flatten() for each in tensors])


def _worst(errors: Sequence[float]) -> float:
    return torch.tensor(errors, dtype=torch.float64).max().item()  # Python's `max` can drop a NaN
