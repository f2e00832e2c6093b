"""Labels that a linear probe contradicts when it has not seen the photo."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from fieldmark import progress
from fieldmark.checking.findings import Finding
from fieldmark.data.dataset import Sample
from fieldmark.data.photos import decode
from fieldmark.data.threads import batched, prefetch
from fieldmark.data.views import Preprocessing
from fieldmark.models.backbone import Backbone
from fieldmark.models.devices import has_bf16, inference_batch_size
from fieldmark.options import parse_options
from fieldmark.parts.logistic import fit_logistic

FOLDS = 5
ODDS = 10  # another class must be this many times likelier than the given one
_L2 = 0.02  # stronger than a probe's usual penalty, so that wrong labels are not learnt
_ITERATIONS = 60


def encode(backbone: Backbone, root: Path, paths: Sequence[str], device: torch.device) -> Tensor:
    """The frozen features (N, D) of the whole photos."""
    whole = {"decode_side": round(1.5 * backbone.inputs.size), "resize": "squash", "eval_crop": 1.0}
    inputs = parse_options(Preprocessing, vars(backbone.inputs) | whole)
    size = inference_batch_size(device)
    views = prefetch(lambda path: inputs.view(decode(root / path, inputs.decode_side)), paths, size)
    backbone.to(device)
    features = []
    with (
        progress.bar("Checking labels", len(paths)) as advance,
        torch.no_grad(),
        torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device)),
    ):
        for batch in batched(views, size):
            pixels = torch.from_numpy(np.stack(batch)).to(device)
            features.append(backbone(inputs.normalise(pixels)).float())
            advance(len(batch))
    return torch.cat(features)


def doubts(samples: Sequence[Sample], features: Tensor) -> list[Finding]:
    """The doubtful labels, the least likely first."""
    ranked = sorted(_contradicted(samples, features), key=lambda doubt: doubt[:2])
    return [
        Finding(
            "suspect-label",
            (path,),
            f"{path} is labelled '{label}' ({given:.1%} likely) but looks like '{other}' "
            f"({best:.0%}).",
        )
        for given, path, label, best, other in ranked
    ]


def _contradicted(
    samples: Sequence[Sample], features: Tensor
) -> Iterator[tuple[float, str, str, float, str]]:
    folds = assign_folds(samples)
    for fold in sorted(set(folds)):
        # The test photos' own fold, FOLDS, is judged by all the others and teaches none.
        taught = [row for row, each in enumerate(folds) if each not in (fold, FOLDS)]
        sizes = Counter(samples[row].label for row in taught)
        names = sorted(sizes)
        if len(names) < 2:
            continue
        index = {name: number for number, name in enumerate(names)}
        labels = torch.tensor([index[samples[row].label] for row in taught], device=features.device)
        with torch.enable_grad():
            head = fit_logistic(features[taught], labels, len(names), _L2, iterations=_ITERATIONS)
        # Without the classes' shares, or a rare class would be doubted for being rare.
        shares = labels.bincount().log()
        judged = (r for r, each in enumerate(folds) if each == fold and sizes[samples[r].label] > 1)
        for rows in batched(judged, 1024):
            probabilities = (linear(features[rows], *head) - shares).softmax(1).cpu().numpy()
            for row, likely in zip(rows, probabilities, strict=True):
                sample, best = samples[row], likely.argmax()
                given = float(likely[index[sample.label]])
                if likely[best] > ODDS * given:
                    yield given, sample.path, sample.label, float(likely[best]), names[best]


def assign_folds(samples: Sequence[Sample]) -> list[int]:
    """Each class dealt out in turn, and each group whole. Test photos get the fold FOLDS."""
    only_test = all(sample.split == "test" for sample in samples)
    dealt: dict[str, list[int]] = {}
    of_group: dict[str, int] = {}
    folds = []
    for sample in samples:
        if sample.split == "test" and not only_test:
            folds.append(FOLDS)
            continue
        sizes = dealt.setdefault(sample.label, [0] * FOLDS)
        fold = sizes.index(min(sizes))
        if sample.group is not None:
            fold = of_group.setdefault(sample.group, fold)
        sizes[fold] += 1
        folds.append(fold)
    return folds
