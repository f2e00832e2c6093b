"""Which steps fit the time: a probe, the highest rung of tuning, and then Concept-Tuning."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fieldmark import progress
from fieldmark.training.auto.ladder import Rung, rungs, write_step
from fieldmark.training.auto.speed import Speed

_SMALLER_SIZES = (0.875, 0.75, 0.625, 0.5)  # for when even the probe would take too long
# Loading weights, solving for the head and writing files, in seconds.
_EACH_STEP, _EACH_EPOCH = 3.0, 0.3
_CONCEPT_PASSES = 6  # a generous count of whole passes a photo: two views, their keys, and patches


@dataclass(frozen=True, kw_only=True)
class Job:
    backbone: str
    size: int
    pinned: Mapping[str, Any]  # what the user gave
    train: int  # photos
    val: int
    folds: int = 1  # that a tuning is repeated on
    use_validation: bool = True
    has_map: bool = True
    cache_bytes: float = math.inf
    solve_seconds: float = 0  # for one head

    @property
    def photos(self) -> int:
        return self.train + self.val


@dataclass(frozen=True, kw_only=True)
class Plan:
    job: Job
    probe: Rung
    probe_pace: float  # seconds a photo
    rung: Rung | None = None
    speed: Speed = Speed(0, 0, 0)  # noqa: RUF009
    epochs: int = 0
    concept_tuning: bool = False

    @property
    def probe_seconds(self) -> float:
        job = self.job
        solves = min(6, 2 + 8000 / job.photos)  # a large set needs fewer folds
        return self.probe_pace * job.photos + solves * job.solve_seconds + _EACH_STEP

    @property
    def tuning_seconds(self) -> float:
        """With the last step, which adds the validation photos."""
        if self.rung is None:
            return 0
        job, (prefix, forward, step, view_bytes) = self.job, self.speed
        needed = view_bytes * job.photos * self.rung.cached_views
        if needed > job.cache_bytes:  # the rest is decoded and encoded again at every use
            again = 2 * prefix * (1 - job.cache_bytes / needed)
            forward, step = forward + again, step + again
        shared = self.rung.prefix == self.probe.prefix
        epoch = step * job.train + forward * job.val + _EACH_EPOCH
        fold = self.epochs * epoch + 2 * forward * job.photos + 5 * job.solve_seconds + _EACH_STEP
        final = (
            (final_epochs(self.epochs) * step + forward) * job.photos
            + job.solve_seconds
            + _EACH_STEP
        )
        encoding = prefix * job.photos * (self.rung.cached_views - shared)
        return encoding + job.folds * fold + job.use_validation * final

    @property
    def concept_seconds(self) -> float:
        passes = _CONCEPT_PASSES * self.job.folds * self.job.photos * (self.epochs + 1)
        return self.concept_tuning * passes * (self.speed.prefix + self.speed.step)

    @property
    def seconds(self) -> float:
        return self.probe_seconds + self.tuning_seconds + self.concept_seconds

    def within(self, seconds: float) -> "Plan":
        """With the most epochs that fit; or with no tuning."""
        if self.seconds > seconds and self.concept_tuning:
            return replace(self, concept_tuning=False).within(seconds)
        for epochs in reversed(self.rung.epochs if self.rung else ()):
            if (plan := replace(self, epochs=epochs)).seconds <= seconds:
                return plan
        return replace(self, rung=None, concept_tuning=False)

    def revised(self, probe_seconds: float, seconds_left: float) -> "Plan":
        """Once the probe has shown the true pace. Its cache is made, so a short rung will do."""
        if self.rung is None:
            return self
        slowness = max(0.85, probe_seconds / self.probe_seconds)
        allowed, job = seconds_left / slowness + self.probe_seconds, self.job
        ladder = [
            r for r in rungs(job.backbone, job.size, job.pinned) if r.prefix == self.rung.prefix
        ]
        for rung in reversed(
            ladder
        ):  # a further view is no use without the epochs to learn from it
            if (plan := replace(self, rung=rung).within(allowed)).rung:
                return plan
        shortest = ladder[0].epochs.start if "epochs" in job.pinned else 2
        short = replace(ladder[0], epochs=range(shortest, ladder[0].epochs.stop))
        return replace(self, rung=short).within(allowed)

    def final_epochs_within(self, seconds_left: float, epoch_seconds: float) -> int:
        """`epoch_seconds` is the tuning's true pace. Time that is left over goes in here."""
        epoch = epoch_seconds * self.job.photos / self.job.train + _EACH_EPOCH
        encoding = epoch * self.speed.forward / max(self.speed.step, self.speed.forward)
        fitting = math.floor(
            (seconds_left - encoding - self.job.solve_seconds - _EACH_STEP) / epoch
        )
        return max(0, min(fitting, math.ceil(self.epochs / 2)))

    def steps(self) -> tuple[str, ...]:
        probe, rung = self.probe, self.rung
        first = write_step("probe", size=probe.size, blocks=probe.blocks, cached_views=1)
        if rung is None:
            return (first,)
        values: dict[str, object] = {"backbone": rung.backbone} if self._is_larger() else {}
        # A short run is at its best once the rate has fallen; a few photos would pick by chance.
        values |= {
            "size": rung.size,
            "blocks": rung.blocks,
            "epochs": self.epochs,
            "select": "last",
        }
        second = write_step("protoreg-lp", **values, cached_views=rung.cached_views, probe_l2=0.01)
        third = write_step("concept-tuning", **values, cached_views=0)
        return (first, second, third) if self.concept_tuning else (first, second)

    def describe(self, budget: str, seconds_left: float) -> str:
        lines = [f"Plan for {budget}; scoring the test photos and the report come on top:"]
        times = (self.probe_seconds, self.tuning_seconds, self.concept_seconds)
        for step, seconds in zip(self.steps(), times, strict=False):
            lines.append(f"  {step}  (about {progress.duration(seconds)})")
        if self.rung and self.job.folds > 1:
            lines.append(
                f"The validation photos are few, so tuning runs on {self.job.folds} folds."
            )
        if not self.job.val:
            lines.append("With no validation photos to check tuning by, it stops at the probe.")
        if self.probe.size < self.job.size:
            lines.append(
                "To fit the time, the photos are made smaller. Raise --budget to avoid it."
            )
        if self.probe_seconds > seconds_left:
            lines.append("Even the probe is likely to take longer than the budget.")
        return "\n".join(lines)

    def _is_larger(self) -> bool:
        return self.rung is not None and self.rung.backbone != self.probe.backbone


def final_epochs(epochs: int) -> int:
    return max(1, epochs // 3)


def make_plan(
    job: Job, speed_of: Callable[[Rung], Speed | None], seconds_left: Callable[[], float]
) -> Plan:
    """Time one rung after another, while there is room above. No speed: the rung cannot be had."""
    ladder = rungs(job.backbone, job.size, job.pinned)
    lowest = speed_of(ladder[0])
    assert lowest is not None
    head_only = replace(ladder[0], blocks=0)
    pace = 1.08 * (lowest.prefix + lowest.forward)  # the pooled patches need the last block whole
    best = None
    for rung in ladder if job.val else ():
        if (speed := speed_of(rung)) is None:
            break
        probe = rung if rung.prefix[:2] == head_only.prefix[:2] else head_only  # it should be soon
        plan = Plan(job=job, probe=probe, probe_pace=pace, rung=rung, speed=speed)
        plan = plan.within(seconds_left())
        if plan.rung is None:
            break
        best = plan
        if rung is ladder[-1] and job.has_map and "epochs" not in job.pinned:
            best = replace(plan, concept_tuning=True).within(seconds_left())
        if plan.epochs < rung.epochs[-1]:
            break
    if best:
        return best
    for share in (1.0,) if "size" in job.pinned else (1.0, *_SMALLER_SIZES):
        size = max(min(32, job.size), round(share * job.size))
        plan = Plan(job=job, probe=replace(head_only, size=size), probe_pace=pace * share**2)
        if plan.seconds <= seconds_left():
            break
    if plan.probe.size < job.size and speed_of(plan.probe) is None:  # a model of one fixed size
        return Plan(job=job, probe=head_only, probe_pace=pace)
    return plan
