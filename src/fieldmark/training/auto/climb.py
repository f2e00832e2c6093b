"""Run the steps of a plan, and keep what validates best."""

import time
from dataclasses import asdict, replace
from functools import cache, lru_cache
from typing import Any

from torch.nn.functional import cross_entropy

from fieldmark import progress
from fieldmark.algorithms.auto import Auto, AutoOptions
from fieldmark.algorithms.probe import Probe
from fieldmark.algorithms.protoreg_lp import ProtoRegLP
from fieldmark.data.dataset import Splits
from fieldmark.engine.loop import seed_torch
from fieldmark.errors import FieldmarkError
from fieldmark.evaluation.calibration import calibrate
from fieldmark.models.backbone import Backbone
from fieldmark.options import names
from fieldmark.runs.config_file import config_text
from fieldmark.runs.folder import PLAN, RunFolder
from fieldmark.training.assembly import Trained, Workshop
from fieldmark.training.auto.ladder import PLANNED, Plan, Rung, final_epochs, make_plan, read_step
from fieldmark.training.auto.speed import Speed, measure
from fieldmark.training.backbone import choose_backbone
from fieldmark.training.request import Request, Resolved
from fieldmark.training.results import ship

_AIM = 0.93  # of the budget: the rest is for start-up and a machine that slows down
_FINAL_RATE = 0.5  # of the tuning's rates


class _Continued(ProtoRegLP):
    """Goes on from a tuned head, whose scale the calibration was fitted to."""

    def prelude(self) -> None:  # type: ignore[override]
        return None


class Climb:
    def __init__(
        self,
        request: Request,
        resolved: Resolved,
        splits: Splits,
        workshop: Workshop,
        folder: RunFolder,
        started: float,
    ) -> None:
        self.request = request
        self.settings = resolved.settings
        self.options: AutoOptions = resolved.options
        self.splits = splits
        self.workshop = workshop
        self.worker = workshop.worker
        self.folder = folder
        self.deadline = started + _AIM * self.options.seconds
        self.steps = self.options.steps
        self.plan: Plan | None = None  # only while the clock has a say
        for step in self.steps:
            if self._request(read_step(step)).resolve().method is Auto:
                raise FieldmarkError("A step of auto cannot be auto. Name another method.")
        if "blocks" in request.given and self.settings.blocks == "all" and not self.steps:
            raise FieldmarkError("auto tunes top blocks. Give blocks a number, or name a --method.")

    def config(self) -> str:
        """What the steps decide stands in them alone, so that another --budget can plan anew."""
        open_keys = set(PLANNED) - self.request.given.keys()
        settings = {k: v for k, v in asdict(self.settings).items() if k not in open_keys}
        return config_text(settings, asdict(replace(self.options, steps=self.steps)))

    def run(self) -> Trained:
        if not self.steps:
            self.steps, self.plan = self.worker.on_main(self._plan)
        self._record()
        kept: Trained | None = None
        history: list[dict[str, Any]] = []
        number = 0
        while number < len(self.steps):  # the first step's pace may change the others
            step, number, started = self.steps[number], number + 1, time.perf_counter()
            progress.say(f"Step {number}: {step}")
            seed_torch(self.settings.seed)
            backbone, resolved = choose_backbone(self._request(read_step(step)))
            trained = self.workshop.assemble(resolved, backbone, self.splits).fit(f"step-{number}")
            history += trained.outcome.history
            kept = self._better(kept, trained, number)
            if self.plan:
                self._revise(self.plan, time.perf_counter() - started)
        assert kept is not None
        if self.options.use_validation and self.splits.val:
            history += self._learn_validation_photos(kept)
        return replace(kept, outcome=replace(kept.outcome, history=history))

    def _request(self, step: dict[str, Any]) -> Request:
        ours = {
            prefix + name for name in names(AutoOptions) for prefix in ("", "options.", "auto.")
        }
        given = {key: value for key, value in self.request.given.items() if key not in ours}
        return replace(self.request, given=given | step)

    def _plan(self) -> tuple[tuple[str, ...], Plan | None]:
        if (self.folder.path / PLAN).exists():
            progress.say("Resuming the earlier plan, without the clock.")
            return tuple(self.folder.read(PLAN)["steps"]), None

        @lru_cache(maxsize=1)
        def backbone(name: str, size: int) -> Backbone:
            with progress.quietly():
                return choose_backbone(self._request({"backbone": name, "size": size}))[0]

        @cache
        def speed(name: str, size: int, blocks: int) -> Speed:
            batch = self.settings.batch_size // self.settings.accumulate
            return measure(backbone(name, size), blocks, batch, self.worker)

        def speed_of(rung: Rung) -> Speed:
            return speed(*rung.prefix)

        values = asdict(self.settings)
        pinned = {key: values[key] for key in ("backbone", *PLANNED) if key in self.request.given}
        photos = len(self.splits.train), len(self.splits.val)
        plan = make_plan(values["backbone"], values["size"], pinned, photos, speed_of, self._left)
        progress.say(_describe(plan, self.options, self._left()))
        return plan.steps(), plan

    def _left(self) -> float:
        return self.deadline - time.perf_counter()

    def _revise(self, plan: Plan, probe_seconds: float) -> None:
        steps = self.worker.on_main(lambda: plan.revised(probe_seconds, self._left()).steps())
        if len(steps) < len(self.steps):
            progress.say("The probe took longer than planned, which leaves no time for tuning.")
        self.steps, self.plan = steps, None
        self._record()

    def _record(self) -> None:
        def write() -> None:
            self.folder.write(PLAN, {"steps": self.steps})
            self.folder.write_config(self.config())

        self.worker.on_main(write)

    def _better(self, kept: Trained | None, new: Trained, number: int) -> Trained:
        """The model on disk is always the best so far."""
        is_better = kept is None or not self.splits.val or _merit(new) > _merit(kept)
        verdict = "saved" if is_better else "not kept"
        if self.splits.val:
            gain = "" if kept is None else f" ({100 * (_merit(new)[0] - _merit(kept)[0]):+.1f})"
            verdict = f"validation {_merit(new)[0]:.1%}{gain}, {verdict}"
        if is_better:
            self.worker.on_main(lambda: ship(self.folder, new, self.splits))
        progress.say(f"Step {number}: {verdict}.")
        return kept if kept and not is_better else new

    def _learn_validation_photos(self, kept: Trained) -> list[dict[str, Any]]:
        """Change `kept.net` in place. Its validation scores and calibration stay as they were."""
        resolved, settings = kept.resolved, kept.resolved.settings
        if isinstance(kept.method, Probe) and not kept.method.epochs:
            options = replace(resolved.options, probe_l2=kept.method.l2.item())
            resolved = replace(resolved, options=options)
        elif isinstance(kept.method, ProtoRegLP):
            settings = replace(
                settings,
                epochs=final_epochs(settings.epochs),
                lr=_FINAL_RATE * settings.lr,
                head_lr=_FINAL_RATE * settings.head_lr,
            )
            resolved = replace(resolved, method=_Continued, settings=settings)
        else:
            progress.say("Only a probe or protoreg-lp goes on to learn the validation photos.")
            return []
        progress.say("Last step: learning from the validation photos too.")
        everything = replace(self.splits, train=self.splits.train + self.splits.val, val=())
        final = self.workshop.assemble(resolved, kept.net.backbone, everything, kept.net.head)
        return final.fit("final").outcome.history


def _merit(trained: Trained) -> tuple[float, float]:
    """Validation top-1; on a tie, the lower calibrated loss."""
    logits, labels = trained.outcome.val_logits, trained.method.task.val.labels.cpu()
    assert logits is not None
    loss = cross_entropy(logits / calibrate(logits, labels).temperature, labels)
    return (logits.argmax(1) == labels).double().mean().item(), -loss.item()


def _describe(plan: Plan, options: AutoOptions, seconds_left: float) -> str:
    lines = [f"Plan for {options.budget}; scoring the test photos comes on top:"]
    for step, seconds in zip(plan.steps(), (plan.probe_seconds, plan.later_seconds), strict=False):
        lines.append(f"  {step}  (about {progress.duration(seconds)})")
    if not plan.val:
        lines.append("With no validation photos to check tuning by, it stops at the probe.")
    if plan.probe_seconds > seconds_left:
        lines.append("Even the probe is likely to take longer than the budget.")
    return "\n".join(lines)
