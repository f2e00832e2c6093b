"""One run, as each of its processes goes through it."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from fieldmark import progress
from fieldmark.config.run_config import RunConfig
from fieldmark.data.cache import ArrayCache
from fieldmark.data.dataset import Splits
from fieldmark.data.digests import digest_of_splits
from fieldmark.engine.runtime import Runtime, launch
from fieldmark.errors import FieldmarkError, require
from fieldmark.models.net import members_of
from fieldmark.progress import Callback, logger
from fieldmark.runs.folder import MODEL, REPORT, SPLIT, RunFolder
from fieldmark.runs.run import Run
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

    def run(self) -> Run:
        """Train, resume, or find the run finished."""
        if self.config.output.tensorboard:
            require("research", "The setting tensorboard", "tensorboard")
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
            callbacks = list(self.callbacks)
            if self.config.output.tensorboard:
                from fieldmark.engine.logs import TensorBoard

                callbacks.insert(0, stack.enter_context(closing(TensorBoard(self.out))))
            stack.enter_context(
                progress.using(progress.callbacks, [] if runtime.rank else callbacks)
            )
            self._train(runtime, stack)
            if self.config.output.report:  # also for a run that was stopped just before it
                runtime.on_main(self._write_report)

    def _train(self, runtime: Runtime, stack: ExitStack) -> None:
        config, started = self.config, time.perf_counter()
        clock = None if config.method else Clock(config.options.seconds)
        survey, splits, descriptions = runtime.on_main(lambda: read_sources(config, self.out))
        if str(asked := config.explicit.get("size")).lower() not in (
            "none",
            str(config.model.size),
        ):
            logger.warning(
                f"Note: size {asked} is rounded to {config.model.size}, for whole tokens."
            )
        digest = digest_of_splits(splits.by_name().values(), survey.digests)
        folder = RunFolder(
            self.out, runtime.on_main(lambda: config.identity(digest)), self.overwrite
        )
        if runtime.on_main(folder.is_done):
            logger.info(f"{self.out} already holds this run, finished.")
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

        share = _FEATURE_SHARE if config.caches_features else 0
        context = RunContext(
            survey=survey,
            decoded=array_cache(1 - share),
            features=array_cache(share),
            folder=folder,
            runtime=runtime,
            names=ClassNames(descriptions, are_needed=bool(classes_without_photos(splits))),
            claim=claim,
        )
        strategy = self._strategy(context, replace(splits, test=()), clock)
        try:
            result = strategy.run()
        except KeyboardInterrupt:
            usable = f" The best model so far is in {self.out}." if folder.has(MODEL) else ""
            logger.info(f"Stopped.{usable} Run the same command again to go on.")
            raise
        runtime.on_main(lambda: self._finish(context, result, splits, strategy.splits, started))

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
    ) -> None:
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
            "model_bytes": (self.out / MODEL).stat().st_size,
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

    def _write_report(self) -> None:
        if not (self.out / REPORT).exists():
            from fieldmark.reporting.run_page import write_run_page

            write_run_page(self.out)
