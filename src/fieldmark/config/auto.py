"""The options of `auto`, which is given as a method but is a strategy that runs other methods."""

from dataclasses import dataclass

from fieldmark.options import normalise_name, option
from fieldmark.progress import parse_duration

AUTO = "auto"
TEXT_BACKBONE = "siglip2-base"  # the default for a model from names alone
AUTO_DEFAULTS = {"crop_area": 0.7}  # a photo has few views, so each should show most of it
PLANNED = ("size", "decode_side", "blocks", "cached_views", "epochs")  # unless the user gives them


@dataclass(frozen=True, kw_only=True)
class AutoOptions:
    """Races backbones, solves a head, then runs as much ProtoReg as --budget allows."""

    budget: str = option("10m", "the time for training, such as 90s, 10m or 1h30m")
    steps: tuple[str, ...] = option(
        (), "a fixed plan, in place of the clock: each step is METHOD KEY=VALUE ..."
    )
    use_validation: bool = option(True, "in the end, learn from the validation photos too")
    final_epochs: int | None = option(
        None,
        "epochs of the final fine-tuning, with the validation photos; none: as time allows",
        at_least=0,
    )
    backbones: tuple[str, ...] = option(
        (), "those to race; none: dinov2-small, siglip2-base, dinov2-base", legacy=()
    )
    ensemble: bool = option(
        True, "average with the race's other backbones, if that is more accurate", legacy=True
    )
    members: tuple[str, ...] = option(
        (), "the frozen backbones to try in the average; none: as the race suggests", legacy=()
    )
    use_names: bool = option(
        True, "take the class names as a prior, if the backbone reads text", legacy=True
    )
    use_mirrors: bool | None = option(
        None,
        "the solved head also learns from mirror images, as time allows; none: with few photos",
        legacy=None,
    )
    max_photos: int | None = option(
        None, "use only this many photos; none: as time allows", at_least=1, legacy=None
    )

    def __post_init__(self) -> None:
        if not self.seconds:
            raise ValueError(
                f"The budget must be a time with its unit, such as 90s, 10m or 1h30m, not "
                f"'{self.budget}'."
            )

    @property
    def seconds(self) -> float:
        return parse_duration(self.budget)


def is_auto(method: object) -> bool:
    return isinstance(method, str) and normalise_name(method) == AUTO
