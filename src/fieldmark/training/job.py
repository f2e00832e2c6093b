"""One run, as each process goes through it."""

import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from fieldmark import progress
from fieldmark.algorithms.auto import Auto
from fieldmark.algorithms.registry import BUILT_IN
from fieldmark.data.cache import ArrayCache
from fieldmark.data.dataset import Splits
from fieldmark.engine.logs import tensorboard
from fieldmark.engine.loop import seed_torch
from fieldmark.engine.runtime import Runtime, RuntimeConfig
from fieldmark.errors import require
from fieldmark.models.names import is_file_name
from fieldmark.options import field_names
from fieldmark.progress import logger
from fieldmark.runs.config_file import config_text
from fieldmark.runs.folder import REPORT, RunFolder
from fieldmark.training import photos
from fieldmark.training.assembly import Assembly, Workshop
from fieldmark.training.auto.climb import Climb
from fieldmark.training.backbone import choose_backbone
from fieldmark.training.request import Request, Resolved
from fieldmark.training.results import Finished, finish, publish
from fieldmark.training.settings import Records, Settings


def run_job(request: Request, runtime: Runtime) -> None:
    """Every refusal that can come before training comes before the run folder is touched."""
    started = time.perf_counter()
    with progress.quiet_logging(request.quiet), ExitStack() as stack:
        asked = request.resolve().settings
        if asked.tensorboard:
            require("research", "The setting tensorboard", "tensorboard")
        root, splits = photos.read_splits(asked, request.out)
        seed_torch(asked.seed)  # for a backbone that starts from random weights
        backbone, resolved = choose_backbone(request)
        settings = resolved.settings
        identity = runtime.on_main(lambda: _identity(resolved, root, splits))
        folder = RunFolder(request.out, identity, request.overwrite)
        if runtime.on_main(folder.is_done):
            logger.info(f"{request.out} already holds this run, finished.")
            runtime.on_main(lambda: _report(folder, settings))  # if it was stopped just before that
            return

        workshop = stack.enter_context(_workshop(request, resolved, root, folder, runtime))
        used, skipped = photos.readable(splits, workshop.store(settings), settings.skip_unreadable)
        fit: Callable[[], Finished]
        if resolved.method is Auto:
            climb = Climb(request, resolved, used, workshop, folder, started)
            config, fit = climb.config(), climb.run
            del backbone  # each step loads its own
        else:
            assembly = workshop.assemble(resolved, backbone, used)
            logger.info(_plan(settings, assembly, runtime))
            config = config_text(asdict(settings), asdict(resolved.options))
            fit = partial(_fit, assembly)
        logger.info(_augmentation(settings, resolved.method is Auto))
        record = photos.split_record(root, used, skipped)
        runtime.on_main(lambda: stack.enter_context(folder.claimed(config, record)))
        try:
            finished = fit()
        except KeyboardInterrupt:
            usable = f" The best model so far is in {request.out}." * folder.has_model()
            logger.info(f"Stopped.{usable} Run the same command again to go on.")
            raise
        training_seconds = time.perf_counter() - started

        def close() -> None:
            scores = publish(folder, finished, root, used, runtime.device)
            metrics = {
                "method": settings.method,
                "backbone": finished.resolved.settings.backbone,
                "classes": used.classes,
                "counts": {name: len(each) for name, each in photos.by_split(used).items()},
                "seconds": time.perf_counter() - started,
                "training_seconds": training_seconds,
                "kept_epoch": finished.kept_epoch,
            }
            folder.finish(metrics | scores)
            _report(folder, settings)

        runtime.on_main(close)


def _fit(assembly: Assembly) -> Finished:
    return finish(assembly.fit())


def _report(folder: RunFolder, settings: Settings) -> None:
    if settings.report and not (folder.path / REPORT).exists():
        from fieldmark.reporting.run_page import write_run_page

        write_run_page(folder.path)


@contextmanager
def _workshop(
    request: Request, resolved: Resolved, root: Path, folder: RunFolder, runtime: Runtime
) -> Iterator[Workshop]:
    settings, method = resolved.settings, resolved.method

    def cache(share: float) -> closing[ArrayCache]:
        return closing(
            ArrayCache(int(share * settings.cache_mb * 2**20), share / 2 / runtime.ranks)
        )

    # Features are read at every step, and the photos behind them only at the start.
    has_features = method is Auto or (settings.fixed_views and not method.needs_pixels)
    share = 0.75 if has_features else 0
    logger = tensorboard(folder.path) if settings.tensorboard else nullcontext()
    with cache(1 - share) as decoded, cache(share) as features, logger as log:
        yield Workshop(
            root=root,
            photos=decoded,
            features=features,
            checkpoints=folder.checkpoints,
            runtime=runtime,
            watchers=[watcher for watcher in (log, request.on_epoch) if watcher],
        )


def _identity(resolved: Resolved, root: Path, splits: Splits) -> dict[str, Any]:
    """What decides a run's result. Files count by their content, so they may move."""
    settings = resolved.settings
    ignored = {"data", *field_names(RuntimeConfig), *field_names(Records)}
    identity = {key: value for key, value in asdict(settings).items() if key not in ignored}
    identity |= {f"options.{key}": value for key, value in asdict(resolved.options).items()}
    identity["digest of the photos or labels"] = photos.digest_of_photos(root, splits)
    if is_file_name(settings.backbone):
        identity["digest of the weights"] = photos.digest_of_file(Path(identity.pop("backbone")))
    source = getattr(inspect.getmodule(resolved.method), "__file__", None)
    if settings.method not in BUILT_IN and source:
        identity["method"] = resolved.method.__qualname__
        identity["digest of the method's code"] = photos.digest_of_file(Path(source))
    return identity


def _plan(settings: Settings, assembly: Assembly, runtime: Runtime) -> str:
    depth, epochs = assembly.backbone.depth, assembly.method.epochs
    tuned = "every layer"
    if settings.blocks != "all":
        top = f"the top {min(settings.blocks, depth)} of {depth} blocks"
        tuned = top if settings.blocks else "the head only"
    length = f", {epochs} epoch{'s' * (epochs > 1)}" if epochs else ""
    hardware = f"{runtime.ranks} x " * (runtime.ranks > 1) + runtime.device.type
    return (
        f"Plan: {settings.method} on {settings.backbone} at {settings.size} px, tuning "
        f"{tuned}{length}, on {hardware} in {'bf16' if runtime.bf16 else 'fp32'}."
    )


def _augmentation(settings: Settings, is_auto: bool) -> str:
    views = 0 if is_auto else settings.fixed_views
    crops, flips = settings.crop_area < 1, settings.flip
    if views == 1 or not (crops or flips):
        return "Augmentation: none."
    changes = [f"crops of {settings.crop_area:.0%} or more (off: --set crop_area=1)"] * crops
    changes += ["mirror flips (off: --set flip=false)"] * flips
    count = f", {views} fixed views a photo" * (views > 1)
    return f"Augmentation: {' and '.join(changes)}{count}. Colours are never changed."
