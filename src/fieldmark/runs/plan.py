"""plan.json: the stages of `auto`, their scores, and the one that was selected."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from fieldmark.data.names import pluralise
from fieldmark.errors import FieldmarkError


@dataclass(kw_only=True)
class StageRecord:
    """One stage of a plan.

    Attributes:
        name: Its `stage` in the history, such as "step-2".
        method: The method that it runs.
        settings: What it sets over the run's own settings.
        scores: `top1`, `brier` and `count` on its held-out photos; None if there were none, or
            if it has not run.
        seconds: The time that it took, or None likewise.
        dropped: Why it was given up, if it was.
        timed_out: Whether the reason was the clock. `steps` then leaves it out.
    """

    name: str
    method: str
    settings: dict[str, Any]
    scores: dict[str, float] | None = None
    seconds: float | None = None
    dropped: str | None = None
    timed_out: bool = False

    def __str__(self) -> str:
        """As the option `steps` spells it."""
        return " ".join([self.method, *(f"{key}={value}" for key, value in self.settings.items())])

    def describe(self) -> str:
        """Return what the stage does, in a practitioner's words."""
        settings, text = self.settings, "fit a classifier on the backbone as it is"
        if self.method != "probe":
            blocks, epochs = str(settings.get("blocks", "all")), str(settings.get("epochs"))
            part = f"top {pluralise(int(blocks), 'block')} of the " if blocks.isdigit() else ""
            text = f"fine-tune the {part}{settings.get('backbone', 'backbone')} with {self.method}"
            text += f" for {pluralise(int(epochs), 'epoch')}" if epochs.isdigit() else ""
        return text + (f", on photos of {size} px" if (size := settings.get("size")) else "")


@dataclass(kw_only=True)
class RaceRecord:
    """How one backbone did in the race.

    Attributes:
        backbone: Its name.
        rounds: `top1`, `brier` and `count` on the held-out photos of each round that it was in.
        left_out: Why it could not take part, if it could not.
        photo_seconds: The time that it took to encode a photo.
    """

    backbone: str
    rounds: list[dict[str, float]] = field(default_factory=list)
    left_out: str | None = None
    photo_seconds: float | None = None


@dataclass(kw_only=True)
class Plan:
    """What `auto` ran, or has yet to run.

    Attributes:
        stages: In the order of running.
        selected: The name of the stage that the model stems from.
        final_epochs: Of the fine-tuning with the validation photos, if that was decided.
        is_open: Whether the clock may still add stages.
        race: The backbones that were considered; empty if the choice was fixed.
        backbone: The race's winner, which the stages use.
        max_photos: How many photos the stages use, if the time did not allow for all.
        use_names: Whether the class names may serve as a prior.
        use_mirrors: Whether a solved head may learn from the photos' mirror images too.
        members: The frozen backbones to try in an ensemble with the selected stage.
        weights: Each backbone's share of the logits, if the model is an ensemble.
    """

    stages: list[StageRecord] = field(default_factory=list)
    selected: str | None = None
    final_epochs: int | None = None
    is_open: bool = False
    race: list[RaceRecord] = field(default_factory=list)
    backbone: str | None = None
    max_photos: int | None = None
    use_names: bool = True
    use_mirrors: bool = False
    members: list[str] = field(default_factory=list)
    weights: dict[str, float] = field(default_factory=dict)

    @classmethod
    def from_steps(cls, steps: Iterable[str], final_epochs: int | None = None) -> Self:
        """Read the option `steps`, in which each stage is METHOD KEY=VALUE ..."""
        plan = cls(final_epochs=final_epochs)
        for text in steps:
            method, *assignments = text.split() or [""]
            if not method or not all("=" in assignment for assignment in assignments):
                raise FieldmarkError(
                    f"A step is METHOD KEY=VALUE ..., such as 'ce epochs=3', not '{text}'."
                )
            plan.add(method, dict(assignment.split("=", 1) for assignment in assignments))
        return plan

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        if "stages" not in stored:  # the first release stored the steps' text alone
            return cls.from_steps(stored["steps"], stored.get("final_epochs"))
        stages = [StageRecord(**stage) for stage in stored["stages"]]
        race = [RaceRecord(**record) for record in stored.get("race", ())]
        plain = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        return replace(cls(**plain), stages=stages, race=race)

    def to_json(self) -> dict[str, Any]:
        return {"steps": self.steps, **asdict(self)}

    @property
    def steps(self) -> tuple[str, ...]:
        return tuple(str(stage) for stage in self.stages if not stage.timed_out)

    def add(self, method: str, settings: Mapping[str, Any]) -> None:
        name = f"step-{len(self.stages) + 1}"
        self.stages.append(StageRecord(name=name, method=method, settings=dict(settings)))
