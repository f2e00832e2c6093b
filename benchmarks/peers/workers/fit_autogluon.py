"""AutoGluon's `MultiModalPredictor` on our weights. `benchmarks.peers.tuned` runs it as

    python -m benchmarks.peers.workers.fit_autogluon FOLDER

Its defaults are for a GPU: at batch 128, a CPU's time limit would end within the warm-up, and in so
few steps a random head ends below a frozen probe. So the batch is small, the head starts as a
logistic regression on frozen features, flips replace TrivialAugment, and the schedule and the
number of tuned blocks are planned from the measured pace. Validation photos choose between the
tuned model and that regression.
"""

import math
import re
import sys
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import timm
import torch
from autogluon.multimodal import MultiModalPredictor, __version__
from autogluon.multimodal.models import TimmAutoModelForImagePrediction
from sklearn.linear_model import LogisticRegression
from torch import nn
from torchvision import transforms as T
from torchvision.datasets.folder import default_loader

from benchmarks.peers.workers.job import MIN_EPOCHS, Job, affordable_blocks, training_cost

BATCH, LAYER_DECAY = 8, 0.75
RATE = 4e-5  # what fastai's `lr_find` gives for DINOv2 at this batch size
STRENGTHS = (0.01, 0.1, 1, 10)  # scikit-learn's C, for features of unit variance
MAX_EPOCHS = 20  # its default
VALIDATIONS = 3
VALIDATION_SHARE = 0.04  # of the time limit, for each of them


def register(job: Job, backbone: nn.Module, probe: LogisticRegression) -> dict[str, Any]:
    """Register `backbone` with timm, with `probe` as its head; return the settings for it.

    The timm that AutoGluon allows is too old to know the weights by their own name.
    """
    size, mean, std = (job.inputs[key] for key in ("size", "mean", "std"))

    @timm.models.register_model
    def given_backbone(num_classes: int | None = None, **_: Any) -> nn.Module:
        model = deepcopy(backbone).train()  # with the blocks that are frozen by then
        model.reset_classifier(num_classes or 0)
        if num_classes:
            # With two classes scikit-learn has one row, which is the second class's.
            model.head.weight.data.zero_()[-len(probe.coef_) :] = torch.tensor(probe.coef_)
            model.head.bias.data.zero_()[-len(probe.coef_) :] = torch.tensor(probe.intercept_)
        model.default_cfg = {"input_size": (3, size, size), "mean": mean, "std": std}
        return model

    return {
        "model.names": ["timm_image"],
        "model.timm_image.checkpoint_name": given_backbone.__name__,
        "model.timm_image.train_transforms": ["resize_to_square", "random_horizontal_flip"],
        "model.timm_image.val_transforms": ["resize_to_square"],
        "env.per_gpu_batch_size": BATCH,
        "env.inference_batch_size_ratio": 1,
        "env.num_workers": 0,
        "env.num_workers_inference": 0,
    }


def layer_ids(model: nn.Module) -> dict[str, int]:
    """Each parameter's depth below the top block, by which its rate decays.

    AutoGluon's own rule fails on attention pooling, and then gives every layer the head's rate.
    """
    depth, ids = len(model.model.blocks), {}
    for name, _ in model.named_parameters():
        block = re.match(r"model\.blocks\.(\d+)", name)
        is_on_top = name.startswith(("head.", "model.norm", "model.fc_norm", "model.attn_pool"))
        ids[name] = depth - 1 - int(block[1]) if block else 0 if is_on_top else depth
    return ids


def run_in_bf16(architecture: type[nn.Module]) -> None:
    """Give the backbone the mixed precision that fieldmark has. AutoGluon's own is for GPUs."""
    forward = torch.autocast("cpu", torch.bfloat16)(architecture.forward)
    architecture.forward = lambda self, images: forward(self, images).float()


def create_predictor(job: Job, name: str, problem_type: str, **more: Any) -> MultiModalPredictor:
    return MultiModalPredictor(
        label="label",
        problem_type=problem_type,
        eval_metric="accuracy",
        path=str(job.folder / name),
        verbosity=1,
        enable_progress_bar=False,
        **more,
    )


@torch.no_grad()
def encode(job: Job, backbone: nn.Module, photos: pd.DataFrame) -> np.ndarray:
    """Frozen features, of the whole photos squashed."""
    size, mean, std = (job.inputs[key] for key in ("size", "mean", "std"))
    view = T.Compose([T.Resize((size, size), T.InterpolationMode.BICUBIC), T.ToTensor()])
    batches = []
    for start in range(0, len(photos), BATCH):
        images = [view(default_loader(path)) for path in photos.image[start : start + BATCH]]
        batches.append(backbone(T.Normalize(mean, std)(torch.stack(images))))
    return torch.cat(batches).numpy()


def fit_probe(features: np.ndarray, labels: pd.Series, strength: float) -> LogisticRegression:
    return LogisticRegression(C=strength / features.var(0).mean(), max_iter=500).fit(
        features, labels
    )


def fine_tune(
    job: Job,
    backbone: nn.Module,
    settings: dict[str, Any],
    photos: tuple[pd.DataFrame, pd.DataFrame],
    pace: float,
) -> tuple[MultiModalPredictor, dict[str, Any]]:
    """Tune the top of `backbone` on training and validation `photos`, in the time left."""
    train, val = photos
    depth = len(backbone.blocks)
    passes = job.left() / pace - VALIDATIONS * len(val)
    blocks = affordable_blocks(depth, passes / (MIN_EPOCHS * len(train)))
    if blocks < depth:
        backbone.requires_grad_(False)
        top = [*backbone.blocks[-blocks:], backbone.norm, backbone.attn_pool, backbone.fc_norm]
        nn.ModuleList(filter(None, top)).requires_grad_(True)
    affordable = min(passes / training_cost(blocks, depth), MAX_EPOCHS * len(train))
    interval = max(1, int(affordable / BATCH / VALIDATIONS))
    schedule = {
        "env.batch_size": BATCH,
        "optim.lr": RATE,
        "optim.lr_decay": LAYER_DECAY,
        "optim.label_smoothing": 0.1,
        "optim.max_steps": interval * VALIDATIONS,
        "optim.val_check_interval": interval,
        "optim.check_val_every_n_epoch": None,  # so that the interval runs across epochs
        "optim.top_k": 1,  # a soup of checkpoints is validated outside `time_limit`
    }
    TimmAutoModelForImagePrediction.get_layer_ids = layer_ids
    predictor = create_predictor(job, "tuned", "multiclass" if job.classes > 2 else "binary")
    predictor.fit(
        train,
        tuning_data=val,
        hyperparameters=settings | schedule,
        time_limit=max(1, int(job.left() - len(val) * pace)),  # it validates once more on stopping
        seed=job.seed,
    )
    epochs = interval * VALIDATIONS * BATCH / len(train)
    chosen = {"blocks": blocks, "lr": RATE, "planned_epochs": epochs}
    return predictor, chosen


def main(job: Job) -> None:
    backbone, started = job.create_backbone(), job.elapsed()
    if job.bf16:
        run_in_bf16(type(backbone))
    features = encode(job, backbone, job.labelled)
    pace, split = (job.elapsed() - started) / len(features), len(job.train)
    probes = {each: fit_probe(features[:split], job.train.label, each) for each in STRENGTHS}
    strength = max(probes, key=lambda each: probes[each].score(features[split:], job.val.label))

    # Validation photos beyond what the time affords are trained on.
    count = math.ceil(VALIDATION_SHARE * job.seconds / pace)
    train, val = pd.concat([job.train, job.val[count:]], ignore_index=True), job.val[:count]
    settings = register(job, backbone, probes[min(STRENGTHS)])  # a surer head fine-tunes badly
    predictor, chosen = fine_tune(job, backbone, settings, (train, val), pace)
    scores = {
        "frozen": probes[strength].score(features[split:][:count], val.label),
        "tuned": float(predictor.fit_summary()["val_accuracy"]),
    }
    # A tie goes to the regression, which is fitted again on all photos. One score is a float32.
    mode = max(scores, key=lambda name: round(scores[name], 5))
    refitted = fit_probe(features, job.labelled.label, strength)
    predict = {
        "frozen": lambda: refitted.predict(encode(job, backbone, job.test)),
        "tuned": lambda: predictor.predict(job.test[["image"]]),
    }
    job.finish(predict[mode], chosen | {"mode": mode, "val_top1": scores, "version": __version__})


if __name__ == "__main__":
    main(Job(Path(sys.argv[1])))
