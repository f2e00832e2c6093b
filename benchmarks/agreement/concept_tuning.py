"""Our Concept-Tuning beside that of NTU-LANTERN/Concept-wise_Fine-tuning."""

import math
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from benchmarks.agreement.compare import SGD, Errors, Reference, compare, relative_error
from benchmarks.agreement.inputs import (
    CLASSES,
    PUBLISHED_KEYS,
    STEPS,
    MapBackbone,
    build,
    copy_weights,
    running_statistics,
)
from fieldmark.algorithms.base import Batch
from fieldmark.algorithms.concept_tuning import ConceptTuning
from fieldmark.algorithms.concept_tuning_rare import ConceptTuningRare
from fieldmark.parts.sinkhorn import sinkhorn

MARKER = "concept_tuning.py"
SIZE, BATCH_SIZE = 224, 3  # their code takes no other size
RELEASED = PUBLISHED_KEYS | {"contrast_ramp": 0, "channels": "spread", "patch_batches": "separate"}
RELEASED_NECK = {"merge": "sum", "damped": False}


def load(checkout: Path) -> None:
    sys.path.insert(0, str(checkout))
    # Their data sets are not needed, and do not import under a recent torch.
    import_module("vision").datasets = sys.modules["vision.datasets"] = ModuleType("datasets")


def concept_tuning(
    is_full: bool, steps: int = STEPS, kept: Collection[str] = (), **options: Any
) -> Errors:
    """Their code has only the full method, so the rare one is compared with three of its terms.

    Args:
        is_full: Whether to compare the attention and the bottleneck too.
        steps: How many to compare.
        kept: Which of their "boxes", "solver" and "order" to keep. See `_align`.
        **options: Ours, in place of those that follow their code.
    """
    kind, neck = (ConceptTuning, RELEASED_NECK) if is_full else (ConceptTuningRare, {})
    method, batches = build(kind, SIZE, BATCH_SIZE, **RELEASED | neck | options)
    theirs, plain = import_module("concept_tuning"), method.plain_net()
    query, key = (theirs.Classifier(MapBackbone(plain.backbone), CLASSES) for _ in range(2))
    weights = copy_weights((plain.backbone, query.backbone), (plain.head, query.head))
    if is_full:
        weights += _share_neck(method, query)
        key.IB_encoder = deepcopy(query.IB_encoder)
    module = theirs.Contuning(query, key, CLASSES, confusing=CLASSES - 1).train()
    module.queue_z.copy_(method.image_queue.keys.permute(2, 0, 1))
    module.queue_h.copy_(method.patch_queue.keys)
    _skip_unused_bottlenecks(query, key, is_full)
    after_step = _align(module, kept)

    def terms(batch: Batch) -> dict[str, Tensor]:
        logits, image, patches, coded, kl = module(batch.views, batch.labels)
        entropy = math.log(module.K + 1)  # of the targets: a KL divergence leaves it out
        found = {"image": image + entropy, "patch": patches + entropy}
        plain_ce = cross_entropy(logits, batch.labels)
        if not is_full:
            return found | {"ce": plain_ce}
        coded_ce = cross_entropy(coded, batch.labels)
        return found | {"ce": coded_ce, "plain_ce": plain_ce, "kl": 5e-3 * kl}

    reference = Reference(
        terms=terms,
        groups=query.get_parameters(SGD.head_lr),
        after_step=after_step,
        weights=weights,
        statistics=running_statistics(plain.backbone, query.backbone),
    )
    with _same_pair_draws():
        return compare(method, reference, batches[:steps])


def solvers() -> dict[str, float]:
    """The two Sinkhorn solvers' plans: when run to the end, and at the published stopping rule."""
    torch.manual_seed(0)
    queries, keys = normalize(torch.randn(2, 40, 9, 200), dim=-1)
    cost = 1 - queries @ keys.mT
    # Their threshold is a constant. Scaling the costs and epsilon alike makes it that much finer.
    exact = _their_plan(1e6 * cost, 1e6 * 0.01, 5000)
    return {
        "converged": relative_error([sinkhorn(cost, 0.01, 5000, 1e-9)], [exact]),
        "ours_stopped": relative_error([sinkhorn(cost)], [exact]),
        "theirs_stopped": relative_error([_their_plan(cost, 0.01, 200)], [exact]),
    }


def use_our_solver(module: Any) -> None:
    """Give their `Contuning` our transport plans. It still chooses the pairs itself."""
    module.sinkhorn.max_iter = 0
    module.sinkhorn.M = lambda cost, *_: sinkhorn(cost).log()


def _their_plan(cost: Tensor, epsilon: float, iterations: int) -> Tensor:
    solver = import_module("utils").SinkhornDistance(epsilon, iterations)
    log_plan, latest = solver.M, {}

    def recording(*arguments: Tensor) -> Tensor:
        latest["log_plan"] = log_plan(*arguments)
        return latest["log_plan"]

    solver.M, solver._cost_matrix = recording, lambda *_: cost
    solver(cost, cost)
    return latest["log_plan"].exp()


def _align(module: Any, kept: Collection[str]) -> Callable[[], None]:
    """Replace three pieces of their code, except those `kept`; return its hook after a step."""
    if "boxes" not in kept:  # the supplement's patches all have one size
        module.generate_box = partial(_centred_boxes, side=module.patch_size)
    if "solver" not in kept:  # entries of a plan nearly tie, so where a solver stops picks pairs
        use_our_solver(module)
    if "order" in kept:
        return lambda: None
    # The supplement updates the key encoder after the step, and their code midway through the next.
    update, module._momentum_update_key_encoder = module._momentum_update_key_encoder, lambda: None
    return update


def _centred_boxes(maps: list[Tensor], image: int, side: int) -> Tensor:
    """(n, 5), as `roi_align` takes them: squares on the peak cells, slid inside the image."""
    boxes = []
    for cells in maps:
        peak = divmod(int(cells.argmax()), len(cells))
        centres = [(index + 0.5) * SIZE / len(cells) for index in peak]
        top, left = (min(max(centre - side / 2, 0), SIZE - side) for centre in centres)
        boxes.append([image, left, top, left + side, top + side])
    return torch.tensor(boxes, dtype=torch.float64)


def _share_neck(method: ConceptTuning, theirs: Any) -> list[tuple[Tensor, Tensor]]:
    """Copy our attention and bottleneck to their classifier, and pair the weights."""
    neck, (attention, *_, joined) = method.net.neck, theirs.IB_encoder
    for gate in (neck.position.gamma, neck.channel.gamma):
        torch.nn.init.constant_(gate, 0.5)  # at its initial 0 the attention would have no effect
    # One layer of theirs gives the mean and the spread. It becomes two, to pair with ours.
    sizes = joined.in_features, joined.out_features // 2
    halves = _Concatenated(torch.nn.Linear(*sizes) for _ in range(2))
    theirs.IB_encoder[-1] = halves
    return copy_weights(
        (neck.position, attention.sa),
        (neck.channel, attention.sc),
        (neck.mean, halves[0]),
        (neck.spread, halves[1]),
        (method.net.head, theirs.IB_decoder),
    )


class _Concatenated(torch.nn.ModuleList):
    """Linear layers that act as one, whose rows are theirs in turn."""

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([layer(features) for layer in self], 1)


def _skip_unused_bottlenecks(query: Any, key: Any, is_full: bool) -> None:
    """Their classifier runs its attention on keys and patches too, and discards the result."""
    bottleneck, blank = query.IB, (torch.zeros(1, 1),) * 3
    query.IB = lambda cells: (
        bottleneck(cells) if is_full and cells.shape[2] == SIZE // 32 else blank
    )
    key.IB = lambda cells: blank


@contextmanager
def _same_pair_draws() -> Iterator[None]:
    """The sides draw a key's pair in different orders. Make the draw a function of the step."""

    def by_step(high: int, size: tuple[int, ...], **_: Any) -> Tensor:
        return torch.full(size, torch.initial_seed() % high)

    with patch("torch.randint", by_step):
        yield


METHODS: dict[str, Callable[[], Errors]] = {
    "concept-tuning": partial(concept_tuning, True),
    "concept-tuning-rare": partial(concept_tuning, False),
}
# Each leaves one known difference in, and stops at the first step that it can affect.
_rare = partial(concept_tuning, False)
DIFFERENCES: dict[str, Callable[[], Errors]] = {
    "concept-tuning-rare with their boxes": partial(_rare, 1, ["boxes"]),
    "concept-tuning-rare with their solver": partial(_rare, 1, ["solver"]),
    "concept-tuning-rare with their order": partial(_rare, 2, ["order"]),
    "concept-tuning-rare channels=supplement": partial(_rare, 1, channels="supplement"),
    "concept-tuning-rare patch_batches=joint": partial(_rare, 1, patch_batches="joint"),
}
