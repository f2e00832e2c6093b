"""Each method's step time and peak memory relative to `ce`. Run it on an idle Linux machine.

    python -m benchmarks.step_cost CUB_FOLDER

A method gets a fresh process, in which its steps alternate with those of `ce`. Class queues are
filled first, as in a long run.
"""

import argparse
import resource
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import fieldmark
from benchmarks.few_shot import EVERY_METHOD, METHODS
from benchmarks.results import in_fresh_process, save
from fieldmark import Batch, ClassQueue, progress
from fieldmark.config.run_config import resolve
from fieldmark.data.cache import ArrayCache
from fieldmark.engine.runtime import Runtime, RuntimeConfig, launch
from fieldmark.engine.step import TrainStep
from fieldmark.models.backbone import Backbone
from fieldmark.runs.folder import RunFolder
from fieldmark.training.context import RunContext, load_run_backbone
from fieldmark.training.photos import read_photos, split_photos
from fieldmark.training.trainer import Trainer

WARM_UP = 2
PAIRS = {"protoreg": 40, "protoreg-lp": 20, "dr-tune": 10}  # dr-tune rotates every tenth step


def ready(name: str, data: Path, runtime: Runtime) -> tuple[TrainStep, Batch]:
    """The method as training builds it, a few steps into its first epoch."""
    given = {**EVERY_METHOD, "data": data, "method": name}
    if name == "probe":
        given["probe_solver"] = "epochs"  # the exact solver takes no steps
    config, out = resolve(given), Path("unused")
    survey, dataset = read_photos(config.data, out)
    splits = split_photos(dataset, config.data, config.general.seed)
    cache = ArrayCache(2**30)
    context = RunContext(
        survey=survey,
        decoded=cache,
        features=cache,
        folder=RunFolder(out, {}, overwrite=False),
        runtime=runtime,
        claim=lambda: None,
    )
    trainer = Trainer(context, config, splits, load_run_backbone(config))
    method, loop = trainer.method.to(memory_format=torch.channels_last).eval(), trainer.loop
    if prelude := method.prelude():
        prelude.setup()
    method.setup()
    method.before_epoch(0)
    stepper = TrainStep(method.train(), config.optim, runtime)
    micro_batches = [only for (only,) in loop.sampler.epoch(0)[: WARM_UP + 1]]
    *first, batch = loop.train.augmented(micro_batches, method.views)
    for each in first:
        stepper.step([each], 0.1)
    for queue in method.modules():
        if isinstance(queue, ClassQueue):
            keys, filled = queue.read()
            queue.keys.copy_(keys[filled][torch.randint(int(filled.sum()), filled.shape)])
            queue.written.fill_(filled.shape[1])
    return stepper, batch


def time_ratios(first: Callable[[], Any], second: Callable[[], Any], pairs: int) -> list[float]:
    """Time of `first` over time of `second`, in pairs that alternate which goes first."""
    ratios = []
    for pair in range(pairs):
        seconds = {}
        for action in (first, second) if pair % 2 else (second, first):
            started = time.perf_counter()
            action()
            seconds[action] = time.perf_counter() - started
        ratios.append(seconds[first] / seconds[second])
    return ratios


def beyond_backbone(method: fieldmark.Method, batch: Batch) -> float:
    """What all but the backbone passes adds to them, forward and backward, as a share."""
    passes = []

    def recording(function: Callable[..., Any]) -> Callable[..., Any]:
        def record(backbone: Backbone, images: torch.Tensor) -> Any:
            passes.append((backbone, images, torch.is_grad_enabled()))
            return function(backbone, images)

        return record

    recorders = {name: recording(getattr(Backbone, name)) for name in ("forward", "encode")}
    with patch.multiple(Backbone, **recorders):
        method(batch)

    def whole() -> None:
        method.zero_grad()
        sum(method(batch).values()).backward()
        method.after_step()

    def passes_alone() -> None:
        method.zero_grad()
        total = torch.zeros(())
        for backbone, images, has_gradient in passes:
            with torch.set_grad_enabled(has_gradient):
                features = backbone(images)
            total = total + features.mean()
        total.backward()

    return statistics.median(time_ratios(whole, passes_alone, 7)) - 1


def measure(name: str, data: Path) -> dict[str, float]:
    def job(runtime: Runtime) -> dict[str, float]:
        stepper, batch = ready(name, data, runtime)
        stepper.step([batch], 0.1)
        figures = {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}
        plain, plain_batch = ready("ce", data, runtime)
        steps = partial(stepper.step, [batch], 0.1), partial(plain.step, [plain_batch], 0.1)
        ratios = time_ratios(*steps, PAIRS.get(name, 5))
        figures["step"] = (statistics.mean if name == "dr-tune" else statistics.median)(ratios)
        if name.startswith("concept-tuning"):
            figures["beyond_backbone"] = beyond_backbone(stepper.method, batch)
        return figures

    with progress.quiet_logging():
        return launch(RuntimeConfig(device="cpu", precision="fp32"), job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data, figures = parser.parse_args().data, {}
    for name in METHODS:
        figures[name] = in_fresh_process(measure, name, data)
        figures[name]["memory"] = figures[name]["peak_mb"] / figures["ce"]["peak_mb"]
        print(name, figures[name], flush=True)
    save("step-cost", {"setting": EVERY_METHOD, "methods": figures})


if __name__ == "__main__":
    main()
