"""The claims of both papers at the scale of two cores.

    python -m benchmarks.study DATA WORK [--parts PART...] [--report | --dry-run] [--resume]

DATA holds birds/CUB_200_2011, aircraft, cars and waterbirds. Killed and started again, it goes on
where it was. With --report it trains nothing, and judges what is finished so far. With --dry-run
it times a few steps and estimates the rest. Each part saves a record of its own, and --resume
takes what that record holds as done, so a part can go on from another WORK or another machine.

short     120 steps of ResNet-18 on three sets, with ProtoReg's ablation. The default; six hours.
defaults  The options that follow the run against their fixed values: 200 steps, judged on
          validation photos alone.
long      2,000 steps of a RegNet on two sets.
retuned   The `ce` of `long`, which must have run, with trials of its own on the birds.
released  Concept-Tuning's released code in the setting of `long`, which must have run. It imports
          and runs the code in --checkout, so name only one that you trust.
dinov2    200 steps of DINOv2's top blocks, untuned, with Concept-Tuning on the class token.

In `short`, `long` and `released` each method first gets trials on the aircraft's validation photos,
whose winner then serves on every set. `retuned` and `released` are judged against the record of
`long`, so report them again when it changes.
"""

import argparse
from pathlib import Path

from benchmarks.agreement.concept_tuning import MARKER
from benchmarks.study.parts import defaults, dinov2, long, released, retuned, short


def main() -> None:
    parts = {part.__name__: part for part in (short, defaults, long, retuned, released, dinov2)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=["short"])
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--report", action="store_true")
    mode.add_argument("--dry-run", action="store_true")
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--seeds", type=int, default=3, help="at the low rate")
    parser.add_argument("--full-seeds", type=int, default=2, help="at the full rate, in short")
    parser.add_argument("--trials", type=int, help="for each method: 4 in short, 5 in long")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--checkout", type=Path, help="of NTU-LANTERN/Concept-wise_Fine-tuning")
    parser.add_argument("--ray", metavar="ADDRESS")
    parser.add_argument("--name", default="study", help="starts the names in benchmarks/results")
    arguments = parser.parse_args()
    checkout = arguments.checkout
    if "released" in arguments.parts and not (checkout and (checkout / MARKER).is_file()):
        parser.error(f"The part `released` needs --checkout, a folder that holds {MARKER}.")
    arguments.set = dict(each.split("=", 1) for each in arguments.set)
    for name in arguments.parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
