"""Which steps fit the time: a probe, and the highest rung of tuning."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fieldmark.errors import FieldmarkError
from fieldmark.training.auto.speed import Speed

PLANNED = ("size", "decode_side", "blocks", "cached_views", "epochs")  # unless the user gives them

_LARGER = {"dinov2-small": "dinov2-base"}
_SMALLER_SIZES = (0.75, 0.5)  # for when even the probe would take too long
# Loading weights, solving for the head and writing files, in seconds.
_EACH_STEP, _EACH_EPOCH = 3.0, 0.3


@dataclass(frozen=True, kw_only=True)
class Rung:
    backbone: str
    size: int
    blocks: int
    cached_views: int
    epochs: range  # it is worth no fewer, and gains little from more

    @property
    def prefix(self) -> tuple[str, int, int]:
        """Rungs with equal prefixes share their cache."""
        return self.backbone, self.size, self.blocks


@dataclass(frozen=True, kw_only=True)
class Plan:
    train: int  # photos
    val: int
    probe: Rung
    probe_speed: Speed
    rung: Rung | None = None
    speed: Speed = Speed(0, 0, 0)  # noqa: RUF009
    epochs: int = 0

    @property
    def probe_seconds(self) -> float:
        prefix, forward, _ = self.probe_speed
        return (prefix + forward) * (self.train + self.val) + forward * self.val + _EACH_STEP

    @property
    def later_seconds(self) -> float:
        """Of the tuning, and of the last step, which adds the validation photos."""
        photos = self.train + self.val
        if self.rung is None:
            return self.probe_speed.forward * photos + _EACH_STEP
        views = self.rung.cached_views - (self.rung.prefix == self.probe.prefix)
        prefix, forward, step = self.speed
        extra = final_epochs(self.epochs)
        return (
            prefix * photos * views
            + forward * (photos + self.val * (1 + self.epochs))
            + step * (self.train * self.epochs + photos * extra)
            + 2 * _EACH_STEP
            + _EACH_EPOCH * (self.epochs + extra)
        )

    def within(self, seconds: float) -> "Plan":
        """With the most epochs that leave `later_seconds` at most this; or with no tuning."""
        for epochs in reversed(self.rung.epochs if self.rung else ()):
            if (plan := replace(self, epochs=epochs)).later_seconds <= seconds:
                return plan
        return replace(self, rung=None)

    def revised(self, probe_seconds: float, seconds_left: float) -> "Plan":
        """Once the probe has shown the true pace. Its cache is made, so a short rung will do."""
        if self.rung is None:
            return self
        slowness = max(0.8, probe_seconds / self.probe_seconds)
        epochs = self.rung.epochs
        rung = self.rung if len(epochs) == 1 else replace(self.rung, epochs=range(2, epochs.stop))
        return replace(self, rung=rung).within(seconds_left / slowness)

    def steps(self) -> tuple[str, ...]:
        probe = _step("probe", self.probe, cached_views=1)
        if self.rung is None:
            return (probe,)
        # A short run is at its best once the rate has fallen; a few photos would pick by chance.
        more = {"cached_views": self.rung.cached_views, "epochs": self.epochs, "select": "last"}
        if self.rung.backbone != self.probe.backbone:
            more["backbone"] = self.rung.backbone
        return probe, _step("protoreg-lp", self.rung, **more)


def final_epochs(epochs: int) -> int:
    return max(1, epochs // 4)


def make_plan(
    backbone: str,
    size: int,
    pinned: Mapping[str, Any],
    photos: tuple[int, int],
    speed_of: Callable[[Rung], Speed],
    seconds_left: Callable[[], float],
) -> Plan:
    """Time one rung after another, while there is room above. `pinned` is what the user gave."""
    train, val = photos
    head_only = Rung(backbone=backbone, size=size, blocks=0, cached_views=1, epochs=range(1))
    best = None
    for rung in _rungs(backbone, size, pinned) if val else ():
        speed = speed_of(rung)
        plan = Plan(train=train, val=val, probe=rung, probe_speed=speed, rung=rung, speed=speed)
        if best and rung.prefix[:2] != best.probe.prefix[:2]:  # the first model should come soon
            whole = Speed(best.probe_speed.prefix + best.probe_speed.forward, 0, 0)
            plan = replace(plan, probe=head_only, probe_speed=whole)
        plan = plan.within(seconds_left() - plan.probe_seconds)
        if plan.rung is None:
            break
        best = plan
        if plan.epochs < rung.epochs[-1]:
            break
    if best:
        return best
    for share in (1.0,) if "size" in pinned else (1.0, *_SMALLER_SIZES):
        rung = replace(head_only, size=max(32, round(share * size)) if share < 1 else size)
        plan = Plan(train=train, val=val, probe=rung, probe_speed=speed_of(rung))
        if plan.probe_seconds + plan.later_seconds <= seconds_left():
            break
    return plan


def read_step(text: str) -> dict[str, str]:
    method, *assignments = text.split() or [""]
    if not method or not all("=" in assignment for assignment in assignments):
        raise FieldmarkError(
            f"A step is METHOD KEY=VALUE ..., such as 'ce epochs=3', not '{text}'."
        )
    return {"method": method} | dict(assignment.split("=", 1) for assignment in assignments)


def _step(method: str, rung: Rung, **more: object) -> str:
    values = {"size": rung.size, "blocks": rung.blocks, **more}
    return " ".join([method, *(f"{key}={value}" for key, value in values.items())])


def _rungs(backbone: str, size: int, pinned: Mapping[str, Any]) -> Iterator[Rung]:
    rung = Rung(backbone=backbone, size=size, blocks=2, cached_views=1, epochs=range(2, 7))
    ladder = [
        rung,
        replace(rung, cached_views=2, epochs=range(6, 9)),
        replace(rung, blocks=3, cached_views=3, epochs=range(8, 13)),
        rung := replace(rung, blocks=4, cached_views=4, epochs=range(10, 17)),
        rung := replace(rung, size=round(1.5 * size)),
        replace(rung, backbone=_LARGER.get(backbone, backbone)),
    ]
    fixed = {
        key: pinned[key] for key in ("backbone", "size", "blocks", "cached_views") if key in pinned
    }
    if "epochs" in pinned:
        fixed["epochs"] = range(pinned["epochs"], pinned["epochs"] + 1)
    yield from dict.fromkeys(replace(rung, **fixed) for rung in ladder)
