"""fastai's `fine_tune(10)` as its quick start has it. It runs in the peers' environment."""

import json
import sys
import time
from pathlib import Path

started = time.perf_counter()  # imports count, as they do for fieldmark

import pandas as pd  # noqa: E402
import timm  # noqa: E402
import torch  # noqa: E402
from fastai.vision import all as fastai  # noqa: E402

from fieldmark.models.devices import has_bf16, keep_freed_memory  # noqa: E402


class Bf16(torch.nn.Module):
    """fastai's own `to_bf16` serves CUDA alone."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def __getitem__(self, index: int) -> torch.nn.Module:
        return self.model[index]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(images.device.type, torch.bfloat16):
            return self.model(images.as_subclass(torch.Tensor)).float()


def dinov2_learner(loaders: fastai.DataLoaders) -> fastai.Learner:
    """`vision_learner` would look for timm's copy of these weights; these are fieldmark's own."""
    from fieldmark.models.loading import load_backbone

    body = load_backbone("dinov2-small", size=224).model.train()
    loaders.add_tfms([fastai.Normalize.from_stats(*fastai.imagenet_stats)], "after_batch")
    head = fastai.create_head(body.num_features, loaders.c, pool=False)
    fastai.apply_init(head)
    model = torch.nn.Sequential(body, head)
    return fastai.Learner(loaders, model, splitter=fastai.default_split)


def main(table: str, setup: str, device: str) -> None:
    fastai.set_seed(0)
    photos = pd.read_csv(table, dtype=str, keep_default_na=False)
    test = photos[photos.split == "test"]
    tuned = {"bs": 16, "batch_tfms": fastai.aug_transforms(), "valid_pct": 0.01}
    loaders = fastai.ImageDataLoaders.from_df(
        photos[photos.split != "test"],
        path="/",
        seed=0,
        item_tfms=fastai.Resize(224, "crop" if setup == "defaults" else "squish"),
        device=torch.device(device),
        **({} if setup == "defaults" else tuned),
    )
    if setup == "dinov2":
        learner = dinov2_learner(loaders)
    else:
        learner = fastai.vision_learner(loaders, "resnet50.a1_in1k")
    if setup != "defaults":
        keep_freed_memory()
        learner.model.to(memory_format=torch.channels_last)
        learner.model = Bf16(learner.model) if has_bf16(torch.device(device)) else learner.model
    with learner.no_bar():
        learner.fine_tune(10, **({"base_lr": 5e-4} if setup == "dinov2" else {}))
        seconds = time.perf_counter() - started
        scores, _ = learner.get_preds(dl=loaders.test_dl(test))
    guesses = [loaders.vocab[index] for index in scores.argmax(1).tolist()]
    top1 = (test.label == guesses).mean()
    versions = {"fastai": sys.modules["fastai"].__version__, "timm": timm.__version__}
    Path(table).with_suffix(".json").write_text(
        json.dumps({"seconds": seconds, "top1": top1, **versions})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
