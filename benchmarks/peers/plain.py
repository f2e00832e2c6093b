"""The plain script: scikit-learn on frozen features. It has no time limit, and it resumes.

    python -m benchmarks.peers.plain WORK DATA... [--backbones NAME...] [--shots 5 --seeds 0 1 2]

The whole photo is squashed to 224 px, and its feature scaled to unit length. Cross-validation on
the labelled photos chooses between shrinkage LDA and logistic regression, and their regularisation.
The choice is then fitted on all of them. Features are stored in WORK, for all draws to share.
"""

import argparse
import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import normalize

from benchmarks.peers import draws
from fieldmark.data.views import Preprocessing, default_decode_side
from fieldmark.features.encoder import Encoder
from fieldmark.models.devices import choose_device, keep_freed_memory
from fieldmark.models.loading import load_backbone
from fieldmark.models.precision import fastest_precision

BACKBONES = ["dinov2-small", "dinov2-base", "siglip2-base"]
SIZE, FOLDS = 224, 5
# A tie goes to the earlier entry, so the strongest regularisation comes first.
GRID = [
    {
        "head": [LinearDiscriminantAnalysis(solver="lsqr")],
        "head__shrinkage": [0.99, 0.9, 0.7, 0.5, 0.3, 0.1, 0.03, 0.01],
    },
    {"head": [LogisticRegression(max_iter=2000)], "head__C": [1, 10, 100, 1000, 10_000]},
]


@cache
def frozen_features(name: str) -> Callable[[Sequence[Path]], NDArray[np.float64]]:
    """A function from photos to this backbone's features, of unit length."""
    backbone, device = load_backbone(name, size=SIZE), choose_device()
    preprocessing = Preprocessing(
        **vars(backbone.inputs),
        decode_side=default_decode_side(SIZE),
        resize="squash",
        eval_crop=1.0,
    )
    precision = fastest_precision(device)
    encoder = Encoder.for_backbone(backbone, preprocessing, device, precision=precision)
    return lambda paths: normalize(encoder.encode(paths).double().numpy())


def fit(features: NDArray[np.float64], labels: Sequence[str], seed: int) -> GridSearchCV:
    """The entry of `GRID` with the best cross-validated accuracy, refitted on all the photos."""
    smallest_class = min(Counter(labels).values())
    folds = StratifiedKFold(max(2, min(FOLDS, smallest_class)), shuffle=True, random_state=seed)
    pipeline = Pipeline([("head", LogisticRegression())])  # `GRID` replaces its step
    return GridSearchCV(pipeline, GRID, cv=folds).fit(features, labels)


def describe(search: GridSearchCV) -> dict[str, Any]:
    chosen = {key.removeprefix("head__"): value for key, value in search.best_params_.items()}
    return chosen | {"head": type(chosen["head"]).__name__, "cv_top1": search.best_score_}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    draws.add_arguments(parser)
    parser.add_argument("--backbones", nargs="+", default=BACKBONES)
    arguments = parser.parse_args(argv)
    os.environ["FIELDMARK_CACHE"] = str(arguments.work / "features")
    keep_freed_memory()
    for name in arguments.backbones:
        for draw in draws.pending(f"plain-{name}", arguments):
            encode = frozen_features(name)
            labels = [sample.label for sample in draw.labelled]
            search = fit(encode(draw.paths(draw.labelled)), labels, draw.seed)
            predicted = search.predict(encode(draw.paths(draw.splits.test)))
            draw.save(predicted, backbone=name, training_seconds=None, chosen=describe(search))


if __name__ == "__main__":
    main()
