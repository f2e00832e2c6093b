"""Which stages fit the time: first the probe, and once that has run, the fine-tuning."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fieldmark.training.auto.cost_model import CostModel, Speed

_SMALLER_SIZES = (0.875, 0.75, 0.625, 0.5)  # for when even the probe would take too long


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One way to fine-tune."""

    backbone: str
    size: int
    blocks: int
    cached_views: int
    epochs: range  # from the fewest that are worth running to the most that still help


class PlannedStage(NamedTuple):
    method: str
    settings: dict[str, Any]
    seconds: float  # estimated
    speed: Speed  # that the estimate rests on


def make_candidates(
    backbone: str, larger: str | None, size: int, pinned: Mapping[str, Any], can_split: bool = True
) -> list[Candidate]:
    """From the cheapest up. `pinned` is what the user gave, and holds for all of them."""
    candidates = [
        last := Candidate(
            backbone=backbone, size=size, blocks=2, cached_views=1, epochs=range(2, 9)
        ),
        last := replace(last, cached_views=2, epochs=range(8, 12)),
        last := replace(last, cached_views=3, epochs=range(11, 17)),
        last := replace(last, size=round(1.44 * size)),
        last := replace(last, blocks=4, cached_views=4),
        replace(last, backbone=larger or backbone),
    ]
    fixed = {key: value for key, value in pinned.items() if hasattr(last, key)}
    if not can_split:  # every step runs all blocks, so fixed views would save no time
        fixed.setdefault("cached_views", 0)
    if "epochs" in fixed:
        fixed["epochs"] = range(fixed["epochs"], fixed["epochs"] + 1)
    return list(dict.fromkeys(replace(each, **fixed) for each in candidates))


def probe_settings(size: int, blocks: int = 0) -> dict[str, Any]:
    """With `blocks`, the probe also stores the features that fine-tuning those blocks reads."""
    return {"size": size, "blocks": blocks, "cached_views": 1}


def tuning_size(settings: Mapping[str, Any]) -> tuple[int, ...]:
    """Orders planned fine-tunings as the candidates are, from the cheapest up."""
    numbers = (int(settings[key]) for key in ("blocks", "size", "cached_views", "epochs"))
    return "backbone" in settings, *numbers


@dataclass(frozen=True, kw_only=True)
class Planner:
    """Times one candidate after another, while the next could still fit."""

    candidates: list[Candidate]
    cost: CostModel
    speed_of: Callable[[Candidate], Speed | None]  # None: it cannot be loaded, or does not fit
    seconds_left: Callable[[], float]
    may_shrink: bool = True

    def probe(self, missing: int) -> PlannedStage:
        """At the largest size that fits. `missing` photos have no stored features at full size."""
        cheapest, cost = self.candidates[0], self.cost
        speed = self.speed_of(cheapest)
        assert speed is not None
        size, seconds = cheapest.size, cost.probe(speed, missing)
        tuning = cost.tuning(speed, cheapest.cached_views, cheapest.epochs[0], missing)
        will_tune = cost.val and seconds + tuning <= self.seconds_left()
        whole = PlannedStage(
            "probe", probe_settings(size, cheapest.blocks if will_tune else 0), seconds, speed
        )
        if seconds <= self.seconds_left() or not self.may_shrink:
            return whole
        for share in _SMALLER_SIZES:
            smaller = max(min(32, size), round(share * size))
            if (seconds := cost.probe(speed, cost.photos * share**2)) <= self.seconds_left():
                break
        is_quicker = smaller < size and seconds < whole.seconds
        if not is_quicker or self.speed_of(replace(cheapest, size=smaller, blocks=0)) is None:
            return whole
        return PlannedStage("probe", probe_settings(smaller), seconds, speed)

    def tuning(self, stored: int) -> list[PlannedStage]:
        """The costliest candidate that fits, and the next cheaper ones for processes to spare.

        Args:
            stored: The photos whose first view the store holds for the cheapest candidate.
        """
        cheapest = self.candidates[0]
        fitting: list[PlannedStage] = []
        for candidate in self.candidates:
            if (speed := self.speed_of(candidate)) is None:
                break
            # Only the views and epochs may differ for the stored features to serve.
            alike = replace(candidate, cached_views=cheapest.cached_views, epochs=cheapest.epochs)
            reused, views = stored if alike == cheapest else 0, candidate.cached_views
            left = self.seconds_left()
            if not (epochs := self.cost.most_epochs(speed, views, candidate.epochs, reused, left)):
                break
            seconds = self.cost.tuning(speed, views, epochs, reused)
            shared: dict[str, Any] = {"size": candidate.size, "blocks": candidate.blocks}
            if candidate.backbone != cheapest.backbone:
                shared = {"backbone": candidate.backbone, **shared}
            # A short run is at its best once the rate has decayed, and a few validation photos
            # would pick another epoch by chance.
            shared |= {"epochs": epochs, "select": "last"}
            settings = {**shared, "cached_views": views, "probe_l2": 0.01}
            fitting.insert(0, PlannedStage("protoreg-lp", settings, seconds, speed))
            if epochs < candidate.epochs[-1]:
                break
        stages = fitting[: max(1, self.cost.ranks // self.cost.folds)]
        while len(stages) > 1 and self._together(stages) > self.seconds_left():
            stages.pop()
        return stages

    def _together(self, stages: list[PlannedStage]) -> float:
        """They train at the same time, and are then encoded and scored one after another."""
        views = ((stage.speed, stage.settings["cached_views"]) for stage in stages)
        scoring = sum(self.cost.tuning(*each, epochs=0, stored=0) for each in views)
        return stages[0].seconds + scoring
