"""Save a stage's net: the model file, then the scores that this very file gets."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch

from fieldmark import progress
from fieldmark.data.dataset import CHOSEN, Splits
from fieldmark.data.layouts.derived import find_versions
from fieldmark.evaluation.leaks import find_leaks, leak_scores
from fieldmark.evaluation.metrics import class_coverage, reliability, score
from fieldmark.inference.model import Model
from fieldmark.inference.model_file import ModelBundle, read_model, write_model
from fieldmark.inference.scoring import ModelOutputs, labelled_outputs
from fieldmark.progress import logger
from fieldmark.runs.folder import HISTORY, MODEL, RunFolder
from fieldmark.runs.outputs import SEEN, TEST_ACCEPTANCE, short_digests, write_tensors
from fieldmark.training.context import RunContext
from fieldmark.training.out_of_fold import out_of_fold_tensors
from fieldmark.training.stage import FitResult


def save_model(folder: RunFolder, result: FitResult, classes: Sequence[str]) -> None:
    """Write the model file, and tell the callbacks."""
    bundle = ModelBundle(
        net=result.net,
        classes=tuple(classes),
        preprocessing=result.config.preprocessing,
        calibration=result.calibration,
        method=result.config.method_name,
        prototypes=result.prototypes,
        taxonomy=result.taxonomy,
        on_boxes=result.on_boxes,
    )
    write_model(folder.path / MODEL, bundle)
    for callback in progress.callbacks.get():
        callback.on_model_saved(folder.path / MODEL)


def save_and_score(context: RunContext, result: FitResult, splits: Splits) -> dict[str, Any]:
    """Write the model, its outputs and the history; return the "val" and "test" scores."""
    folder = context.folder
    save_model(folder, result, splits.classes)
    folder.write(HISTORY, {"epochs": result.history})
    saved = read_model(folder.path / MODEL)  # no run ends on a file that cannot be read
    for note in saved.calibration.notes():
        logger.warning(f"Note: {note}")
    outputs = {}
    if result.folds and (val := result.folds[0].val) and result.held_out:
        outputs["val"] = ModelOutputs(result.held_out.logits[: len(val.labels)], *val)
    if splits.test:  # only now, when nothing is left to choose
        logger.info(f"Scoring {len(splits.test):,} test photos.")
        model = Model(saved, context.runtime.device)
        outputs["test"] = labelled_outputs(model, context.survey.root, splits.test)
    scores: dict[str, Any] = {"val": None, "test": None}
    tensors, seen = out_of_fold_tensors(result, splits), splits.train + splits.val
    versions = find_versions(seen + splits.test)
    copies = [*context.survey.copies, *([each.path for each in family] for family in versions)]
    leaks = {
        "val": find_leaks(splits.val, splits.train, copies),
        "test": find_leaks(splits.test, seen, copies),
    }
    for split, (logits, features, labels) in outputs.items():
        leaked, probabilities = torch.tensor(leaks[split]), saved.calibration.probabilities(logits)
        kept = {"logits": logits, "features": features.half(), "labels": labels, "leaked": leaked}
        tensors |= {f"{split}.{name}": tensor.contiguous() for name, tensor in kept.items()}
        scores[split] = score(probabilities, labels)
        scores[split]["ece_uncalibrated"] = reliability(logits.softmax(1), labels).ece
        scores[split] |= class_coverage(labels, len(splits.classes))
        scores[split] |= leak_scores(logits.argmax(1) == labels, leaked)
        if chosen := sum(sample.sampling == CHOSEN for sample in splits.by_name()[split]):
            scores[split][CHOSEN] = chosen
        if split == "test":
            confidence, ood_score = probabilities.amax(1), saved.ood_score(features, logits)
            tensors[TEST_ACCEPTANCE] = saved.calibration.acceptance_scores(confidence, ood_score)
    seen += tuple(compress(splits.test, leaks["test"]))
    tensors[SEEN] = short_digests(context.survey.digests[sample.path] for sample in seen)
    write_tensors(folder.path, tensors)
    return scores
