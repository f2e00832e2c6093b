"""fastai's transfer learning, fitted to a time limit. `benchmarks.peers.tuned` runs it as

    python -m benchmarks.peers.workers.fit_fastai FOLDER

1. A linear head is trained on features that are computed once. Validation photos choose its rate.
2. As many top blocks as the time affords are unfrozen. `lr_find` chooses their rate and measures
   the pace, which sets the length of one cycle, with discriminative rates and `aug_transforms`.
3. Validation photos choose between the two. The winner is then also trained on those photos.
"""

import math
import sys
from copy import deepcopy
from pathlib import Path
from typing import Any

import fastai
import pandas as pd
import torch
from fastai.vision.all import (
    Callback,
    CancelFitException,
    CategoryBlock,
    ColReader,
    DataBlock,
    DataLoader,
    DataLoaders,
    ImageBlock,
    IndexSplitter,
    LabelSmoothingCrossEntropy,
    Learner,
    Normalize,
    Resize,
    ResizeMethod,
    aug_transforms,
    set_seed,
    valley,
)
from PIL import Image
from torch import Tensor, nn

from benchmarks.peers.workers.job import MIN_EPOCHS, Job, affordable_blocks, training_cost

HEAD_RATES, HEAD_STEPS, HEAD_BATCH = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2), 200, 64
BATCH = 8  # the time allows few photos, and they go further in many small steps
# After the head is fitted the curve may be flat, so even its low end must be a rate that tunes.
SEARCHED_RATES = 1e-5, 2e-3
MIN_SEARCH_STEPS, MAX_SEARCH_STEPS = 20, 100
LAYER_DECAY = 0.75  # a block's rate over that of the block above it
MAX_EPOCHS = 30
# Shares of the time limit, and then of what is left of it for tuning.
ENCODING_SHARE, VALIDATION_SHARE = 0.85, 0.05
SEARCH_SHARE, LAST_CYCLE_SHARE = 0.15, 0.2


class Head(nn.Module):
    """A linear classifier of standardised features. Batch norm would be noisy at `BATCH`."""

    def __init__(self, features: Tensor, classes: int) -> None:
        super().__init__()
        self.register_buffer("mean", features.mean(0))
        self.register_buffer("std", (features - self.mean).std())
        self.linear = nn.Linear(features.shape[1], classes)
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear((features - self.mean) / self.std)


class Body(nn.Module):
    """The backbone, in bf16 where fieldmark would use it. fastai's `to_bf16` is for CUDA only."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.vit, self.bf16 = job.create_backbone(), job.bf16

    def forward(self, images: Tensor) -> Tensor:
        # fastai's tensor subclass would send every operation through Python.
        with torch.autocast("cpu", torch.bfloat16, self.bf16):
            return self.vit(images.as_subclass(Tensor)).float()


class Deadline(Callback):
    """Ends a fit at the time limit, should the pace fall behind the plan."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def before_batch(self) -> None:
        if self.job.left() <= 0:
            raise CancelFitException


def split_by_block(model: nn.Sequential) -> list[list[nn.Parameter]]:
    """Parameter groups: the embeddings, each block, and then the pooling with the head.

    fastai's default has the whole backbone in one group, which gets the lowest rate.
    """
    vit = model[0].vit
    groups = [list(block.parameters()) for block in vit.blocks]
    top = nn.ModuleList(filter(None, [vit.norm, vit.attn_pool, vit.fc_norm, model[1]]))
    groups.append(list(top.parameters()))
    taken = {id(parameter) for group in groups for parameter in group}
    return [[p for p in vit.parameters() if id(p) not in taken], *groups]


def loaders(job: Job, photos: pd.DataFrame) -> DataLoaders:
    """Loaders whose training epoch is these photos, whole and squashed before augmentation."""
    resampling = Image.Resampling[job.inputs["interpolation"].upper()]
    block = DataBlock(
        blocks=(ImageBlock, CategoryBlock(vocab=list(range(job.classes)))),
        get_x=ColReader("image"),
        get_y=ColReader("label"),
        splitter=IndexSplitter([]),
        item_tfms=Resize(job.inputs["size"], ResizeMethod.Squish, resamples=(resampling,) * 2),
        batch_tfms=[
            *aug_transforms(),
            Normalize.from_stats(job.inputs["mean"], job.inputs["std"], cuda=False),
        ],
    )
    return block.dataloaders(photos, bs=min(BATCH, len(photos)), num_workers=0)


@torch.no_grad()
def outputs(job: Job, model: nn.Module, photos: pd.DataFrame, until: float = math.inf) -> Tensor:
    """A row for each photo, without augmentation, or for those reached at `until` seconds."""
    rows = []
    model.eval()
    for (images,) in loaders(job, job.train).test_dl(photos):
        rows.append(model(images))
        if job.elapsed() > until:
            break
    return torch.cat(rows)


def labels_of(photos: pd.DataFrame, count: int) -> Tensor:
    return torch.tensor(photos.label.to_numpy()[:count])


def merit(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    """Accuracy, and the negated loss to break its ties."""
    loss = nn.functional.cross_entropy(logits, labels)
    return (logits.argmax(1) == labels).float().mean().item(), -loss.item()


def fit_head(job: Job, features: Tensor, labels: Tensor, rate: float) -> Head:
    rows = torch.randint(len(labels), (HEAD_STEPS, HEAD_BATCH))
    batches = DataLoader([(features[batch], labels[batch]) for batch in rows], bs=None)
    head = Head(features, job.classes)
    learner = Learner(DataLoaders(batches, DataLoader([])), head, LabelSmoothingCrossEntropy())
    with learner.no_bar(), learner.no_logging():
        learner.fit_one_cycle(1, rate)
    return head


class Tuner:
    """Trains the top blocks of a model, in cycles of a given duration."""

    def __init__(self, job: Job, model: nn.Sequential, blocks: int) -> None:
        self.job = job
        self.learner = Learner(
            loaders(job, job.train),
            model,
            LabelSmoothingCrossEntropy(),
            splitter=split_by_block,
            path=job.folder,
            train_bn=False,  # or the frozen blocks' layer norms would need a whole backward pass
        )
        self.learner.freeze_to(-blocks - 1)
        self.pace = math.nan  # seconds a step

    def find_rate(self, steps: int) -> float:
        started = self.job.elapsed()
        with self.learner.no_bar():
            found = self.learner.lr_find(
                *SEARCHED_RATES, steps, stop_div=False, show_plot=False, suggest_funcs=valley
            )
        self.pace = (self.job.elapsed() - started) / steps
        return found.valley

    def cycle(self, photos: pd.DataFrame, rate: float, seconds: float) -> float:
        """Train for as many epochs as fit, perhaps a fraction of one, and return that number."""
        learner, started = self.learner, self.job.elapsed()
        steps = min(int(seconds / self.pace), MAX_EPOCHS * len(photos) // BATCH)
        if steps < 1:
            return 0
        epochs = steps * BATCH / len(photos)
        repeated = [photos.sample(frac=1) for _ in range(math.ceil(epochs))]
        learner.dls = loaders(self.job, pd.concat(repeated, ignore_index=True)[: steps * BATCH])
        below_top = reversed(range(len(learner.opt.param_lists) - 1))
        rates = [*(rate * LAYER_DECAY**depth for depth in below_top), rate]
        with learner.no_bar(), learner.no_logging():
            learner.fit_one_cycle(1, rates, cbs=Deadline(self.job))
        self.pace = (self.job.elapsed() - started) / steps
        return epochs


def tune(
    job: Job, model: nn.Sequential, frozen_logits: Tensor, pace: float
) -> tuple[bool, dict[str, Any]]:
    """Fine-tune in place. Return whether that beat the frozen backbone, and the settings.

    Args:
        frozen_logits: The untuned model's outputs for the leading validation photos.
        pace: The seconds that a photo's forward pass takes.
    """
    count = min(len(frozen_logits), math.ceil(VALIDATION_SHARE * job.seconds / pace))
    depth, passes = len(model[0].vit.blocks), job.left() / pace - count
    # With very few photos the rate search needs more steps than the epochs do.
    photos = max(MIN_EPOCHS * len(job.train) / (1 - SEARCH_SHARE), 2 * MIN_SEARCH_STEPS * BATCH)
    blocks = affordable_blocks(depth, passes / photos)
    steps = passes / (BATCH * training_cost(blocks, depth))
    if steps < 2 * MIN_SEARCH_STEPS:
        return False, {}
    tuner = Tuner(job, model, blocks)
    rate = tuner.find_rate(min(max(int(SEARCH_SHARE * steps), MIN_SEARCH_STEPS), MAX_SEARCH_STEPS))
    epochs = tuner.cycle(job.train, rate, (1 - LAST_CYCLE_SHARE) * (job.left() - count * pace))
    labels = labels_of(job.val, count)
    before = merit(frozen_logits[:count], labels)
    after = merit(outputs(job, model, job.val[:count]), labels)
    chosen = {"blocks": blocks, "lr": rate, "epochs": epochs}
    chosen["val_top1"] = {"frozen": before[0], "tuned": after[0]}
    if after > before:
        chosen["last_epochs"] = tuner.cycle(job.labelled, rate / 2, job.left())
    return after > before, chosen


def main(job: Job) -> None:
    set_seed(job.seed)
    body = Body(job)
    started, until = job.elapsed(), ENCODING_SHARE * job.seconds
    val = outputs(job, body, job.val, until * len(job.val) / len(job.labelled))
    train = outputs(job, body, job.train, until)
    pace = (job.elapsed() - started) / (len(val) + len(train))
    val_labels, train_labels = labels_of(job.val, len(val)), labels_of(job.train, len(train))

    heads = {rate: fit_head(job, train, train_labels, rate) for rate in HEAD_RATES}
    logits = {rate: head(val).detach() for rate, head in heads.items()}
    rate = max(heads, key=lambda rate: merit(logits[rate], val_labels))
    refitted = fit_head(job, torch.cat([train, val]), torch.cat([train_labels, val_labels]), rate)

    tuned = nn.Sequential(deepcopy(body), heads[rate])
    is_better, chosen = tune(job, tuned, logits[rate], pace)
    model = tuned if is_better else nn.Sequential(body, refitted)
    chosen |= {"head_lr": rate, "kept_tuning": is_better, "encoded": len(val) + len(train)}
    chosen["version"] = fastai.__version__
    job.finish(lambda: outputs(job, model, job.test).argmax(1), chosen)


if __name__ == "__main__":
    main(Job(Path(sys.argv[1])))
