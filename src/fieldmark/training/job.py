"""One run, as each of its processes goes through it."""

import time
import tomllib
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from fieldmark import progress
from fieldmark.config.run_config import RunConfig
from fieldmark.data.cache import ArrayCache
from fieldmark.data.dataset import Splits
from fieldmark.data.digests import digest_of_splits, json_digest
from fieldmark.engine.logs import TrackedRun, Tracking, require_trackers
from fieldmark.engine.runtime import Runtime, launch
from fieldmark.errors import FieldmarkError
from fieldmark.inference.model_file import read_model
from fieldmark.models.net import members_of
from fieldmark.progress import Callback, logger
from fieldmark.runs.folder import (
    HISTORY,
    IDENTITY,
    METRICS,
    MODEL,
    OUTPUTS,
    REPLACEMENT,
    REPORT,
    SPLIT,
    RunFolder,
    complete_finishing,
    read_record,
)
from fieldmark.runs.outputs import check_tensors
from fieldmark.runs.run import Run
from fieldmark.runs.versions import package_versions
from fieldmark.training.auto.clock import Clock
from fieldmark.training.auto.cost_model import photos_per_second
from fieldmark.training.auto.members import member_config
from fieldmark.training.auto.race import backbones_to_race
from fieldmark.training.auto.runner import Budgeted
from fieldmark.training.class_names import ClassNames
from fieldmark.training.context import RunContext, warn_of_licence
from fieldmark.training.from_names import FromNames
from fieldmark.training.photos import classes_without_photos, drop_unreadable, listing, read_sources
from fieldmark.training.results import save_and_score
from fieldmark.training.stage import FitResult
from fieldmark.training.strategy import SingleStage, Strategy
from fieldmark.training.taxonomy import run_taxonomy

_FEATURE_SHARE = 0.75  # of `cache_mb`: features are read at every step, their photos only once


@dataclass(frozen=True)
class TrainingJob:
    """A resolved run and the folder that it goes to. It is sent to every process."""

    config: RunConfig
    out: Path
    overwrite: bool = False
    quiet: bool = False
    callbacks: Sequence[Callback] = ()
    races: bool = True  # False keeps auto to the config's backbone, unless it has `backbones`
    tracked: TrackedRun | None = None  # for a run of a study; None: it is tracked in `out`

    def run(self) -> Run:
        """Train, resume, or find the run finished."""
        require_trackers(self.config.output.trackers)
        options = self.config.options
        rivals = () if self.config.method else (*options.backbones, *options.members)
        files = [*self.config.backbone.files]
        files += (f for name in rivals for f in member_config(self.config, name).backbone.files)
        if (self.out / MODEL).resolve() in map(Path.resolve, files):
            raise FieldmarkError(
                f"The run would replace its own backbone in {self.out}. Give another --out."
            )
        with progress.quiet_logging(self.quiet):
            launch(self.config.runtime, self._run_process)
        return Run(self.out)

    def _run_process(self, runtime: Runtime) -> None:
        with progress.quiet_logging(self.quiet), ExitStack() as stack:
            tracking = stack.enter_context(closing(Tracking()))
            callbacks = [tracking, *self.callbacks]
            stack.enter_context(
                progress.using(progress.callbacks, [] if runtime.rank else callbacks)
            )
            self._train(runtime, stack, tracking)
            if self.config.output.report:  # also for a run that was stopped just before it
                runtime.on_main(self._write_report)

    def _train(self, runtime: Runtime, stack: ExitStack, tracking: Tracking) -> None:
        config, started = self.config, time.perf_counter()
        clock = None if config.method else Clock(config.options.seconds)
        survey, splits, descriptions = runtime.on_main(lambda: read_sources(config, self.out))
        _warn_of_settings(config)
        digest = digest_of_splits(splits.by_name().values(), survey.digests)
        folder = runtime.on_main(lambda: self._open_folder(digest, survey.root, splits))
        if folder is None:
            logger.info(f"{self.out} already holds this run, finished.")
            if ((other := self.out / REPLACEMENT) / IDENTITY).exists():
                logger.warning(
                    f"Note: {other} holds a stopped run that was to replace it. Repeat that "
                    "command to go on, or delete that folder to make room."
                )
            return
        warn_of_licence(config)
        splits, record = drop_unreadable(splits, survey, config.data.skip_unreadable)

        def array_cache(share: float) -> ArrayCache:
            memory = int(share * config.runtime.cache_mb * 2**20)
            return stack.enter_context(closing(ArrayCache(memory, share / 2 / runtime.ranks)))

        text = config.to_toml(is_backbone_chosen=config.method is not None)

        @cache
        def claim() -> None:
            runtime.on_main(lambda: stack.enter_context(folder.claimed(text, record)))
            if config.output.trackers:
                runtime.on_main(lambda: self._open_trackers(tracking, folder, text))

        share = _FEATURE_SHARE if config.caches_features else 0
        context = RunContext(
            survey=survey,
            decoded=array_cache(1 - share),
            features=array_cache(share),
            folder=folder,
            runtime=runtime,
            names=ClassNames(descriptions, are_needed=bool(classes_without_photos(splits))),
            taxonomy=runtime.on_main(lambda: run_taxonomy(config.data, splits)),
            claim=claim,
        )
        strategy = self._strategy(context, replace(splits, test=()), clock)
        try:
            result = strategy.run()
        except KeyboardInterrupt:
            usable = f" The best model so far is in {folder.path}." if folder.has(MODEL) else ""
            if folder.path != self.out:
                usable += f" The earlier run in {self.out} is as it was."
            logger.info(f"Stopped.{usable} Run the same command again to go on.")
            raise
        runtime.on_main(
            lambda: tracking.close(self._finish(context, result, splits, strategy.splits, started))
        )

    def _open_folder(self, digest: str, root: Path, splits: Splits) -> RunFolder | None:
        """The folder to train in, or None if it holds this run, finished and whole."""
        identity, overwrite = self.config.identity(digest), self.overwrite
        if complete_finishing(self.out):
            with suppress(FieldmarkError):  # that was another run, which this one may replace
                overwrite &= not RunFolder(self.out, identity, False).is_done()
        folder = RunFolder(self.out, identity, overwrite)
        if not folder.is_done(lambda: {"root": root, **listing(splits.by_name())}):
            return folder
        _check_whole(self.out)
        return None

    def _open_trackers(self, tracking: Tracking, folder: RunFolder, config_text: str) -> None:
        out = self.out.resolve()
        run = self.tracked or TrackedRun(name=out.name, events=out / "tensorboard", store=out)
        settings = tomllib.loads(config_text)
        del settings["format"]
        key = json_digest([str(out), folder.identity])
        tracking.open(self.config.output.trackers, run, key, settings)

    def _strategy(self, context: RunContext, splits: Splits, clock: Clock | None) -> Strategy:
        config = self.config
        if clock is None:
            return SingleStage(context, config, splits)
        on_gpu, needs_text = context.runtime.device.type == "cuda", context.names.are_needed
        backbones = backbones_to_race(config, self.races, on_gpu, needs_text)
        if not splits.train:
            return FromNames(context, config.updated(backbone=backbones[0]), splits)
        return Budgeted(context, config, splits, clock, backbones)

    def _finish(
        self, context: RunContext, result: FitResult, given: Splits, used: Splits, started: float
    ) -> dict[str, Any]:
        """Save and score the model, and return what metrics.json then holds."""
        training_seconds = time.perf_counter() - started
        splits = replace(used, test=given.test)
        parts, kept = splits.by_name(), {*used.train, *used.val}
        if unused := tuple(sample for sample in given.train + given.val if sample not in kept):
            parts["unused"] = unused
            context.folder.write(SPLIT, context.folder.read(SPLIT) | listing(parts))
        scores = save_and_score(context, result, splits)
        metrics = {
            "method": self.config.general.method,
            "backbone": result.config.model.backbone,
            "classes": splits.classes,
            "counts": {name: len(samples) for name, samples in parts.items()},
            "seconds": time.perf_counter() - started,
            "training_seconds": training_seconds,
            "kept_epoch": result.kept_epoch,
            "model_bytes": (context.folder.path / MODEL).stat().st_size,
            "versions": package_versions(),
            "device": str(context.runtime),
        }
        if self.config.method is None:
            metrics["photos_per_second"] = photos_per_second(result.net, context.runtime.device)
        if members := members_of(result.net):
            metrics["members"] = [
                {"architecture": each.backbone.spec.architecture, "origin": each.backbone.origin}
                for each in members
            ]
        if origin := result.net.backbone.origin:
            metrics["origin"] = origin
        context.folder.finish(metrics | scores)
        if context.folder.path != self.out:
            for callback in progress.callbacks.get():
                callback.on_model_saved(self.out / MODEL)
        return metrics | scores

    def _write_report(self) -> None:
        if not (self.out / REPORT).exists():
            from fieldmark.reporting.run_page import write_run_page

            write_run_page(self.out)


def _check_whole(folder: Path) -> None:
    """Refuse to call a run finished if one of its files is damaged."""
    try:
        read_model(folder / MODEL)
        for name in (METRICS, HISTORY, SPLIT):
            if (folder / name).exists():
                read_record(folder / name)
        if (folder / OUTPUTS).exists():
            check_tensors(folder)
    except FieldmarkError as error:
        cause = str(error).rpartition(". ")[0]  # without its remedy
        raise FieldmarkError(
            f"{folder} holds this run, but it is not whole. {cause}. Restore that file from a "
            f"copy. To train again, delete {folder / MODEL}, or give `train` --overwrite."
        ) from error


def _warn_of_settings(config: RunConfig) -> None:
    """Name those that will not act as they were given."""
    size = config.model.size
    if str(asked := config.explicit.get("size")).lower() not in ("none", str(size)):
        logger.warning(f"Note: size {asked} is rounded to {size}, for whole tokens.")
    smoothing = ["label_smoothing"] if config.optim.label_smoothing else []
    if not config.takes_steps and (unused := config.transform.pixel_settings + smoothing):
        logger.warning(
            f"Note: the probe does without {', '.join(unused)} unless probe_solver=epochs."
        )
