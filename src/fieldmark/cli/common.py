"""What several commands share."""

from collections.abc import Mapping
from typing import Annotated

from typer import Option

AsJson = Annotated[bool, Option("--json", help="Print JSON only.")]
Device = Annotated[str | None, Option(help="auto (the default), cpu, mps, cuda or cuda:N.")]
Quiet = Annotated[bool, Option("--quiet", help="Print no progress or notes.")]
SkipUnreadable = Annotated[
    bool, Option("--skip-unreadable", help="Go on without photos that cannot be read.")
]


def describe_scores(scores: Mapping[str, float], count: int) -> str:
    return (
        f"top-1 {scores['top1']:.1%}, top-5 {scores['top5']:.1%}, balanced "
        f"{scores['balanced']:.1%}, calibration error {scores['ece']:.3f} ({count:,} photos)"
    )
