"""All that needs a GPU, on a Linux machine that has no network and can install nothing.

    python -m benchmarks.gpu pack DATA [DATA ...]    # beforehand, with a network
    python -m benchmarks.gpu [PART ...]              # there; again for as long as it asks

The parts are tests, throughput, auto and study. Without names, those that have not run are run.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.gpu.runner import PARTS, Runner

PACK, WORK = Path(".gpu/pack"), Path(".gpu/work")


def pack(argv: list[str]) -> None:
    from benchmarks.gpu.pack import download_weights, write_pack
    from fieldmark import FieldmarkError

    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu pack")
    parser.add_argument("data", type=Path, nargs="+", help="sets that have a test split")
    parser.add_argument("--photos", type=int, default=8, help="of each class in each split")
    parser.add_argument("--classes", type=int, help="keep only this many of each set")
    parser.add_argument("--pack", type=Path, default=PACK, help="the folder to write")
    given = parser.parse_args(argv)
    if given.photos < 5 or (given.classes is not None and given.classes < 2):
        parser.error("The study needs --photos of 5 or more, and --classes of 2 or more.")
    try:
        size = write_pack(given.pack, given.data, download_weights(), given.photos, given.classes)
    except FieldmarkError as error:
        parser.error(str(error))
    print(f"{given.pack} holds {size / 2**20:.1f} MiB.")


def run(argv: list[str]) -> None:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", None, __doc__, formatter_class=raw)
    parser.add_argument("parts", nargs="*", metavar="PART", help="run these, even a second time")
    parser.add_argument("--minutes", type=float, default=9, help="the most for this call")
    parser.add_argument("--total-minutes", type=float, default=26, help="for all calls together")
    parser.add_argument("--out", type=Path, help="a folder for copies of the results and the logs")
    parser.add_argument("--resume", type=Path, help="the results.json of another machine")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at a tiny scale")
    parser.add_argument("--pack", type=Path, default=PACK, help="the folder that `pack` wrote")
    parser.add_argument("--work", type=Path, help=f"{WORK}, or one beside it for a rehearsal")
    given = parser.parse_args(argv)
    if unknown := set(given.parts) - PARTS.keys():
        parser.error(f"There is no part '{min(unknown)}'. Choose among: {', '.join(PARTS)}.")
    if not (given.pack / "pack.json").is_file():
        parser.error(f"{given.pack} holds no pack. Run: python -m benchmarks.gpu pack DATA")
    if given.resume and not given.resume.is_file():
        parser.error(f"There is no file {given.resume}.")
    work = given.work or (WORK.with_name("rehearsal") if given.rehearse else WORK)
    runner = Runner(given.pack.resolve(), work.resolve(), given.rehearse, given.resume)
    try:
        sys.exit(not runner.run(given.parts, 60 * given.minutes, 60 * given.total_minutes))
    finally:
        if given.out:
            runner.copy_to(given.out)


if __name__ == "__main__":
    if sys.argv[1:2] == ["pack"]:
        pack(sys.argv[2:])
    else:
        run(sys.argv[1:])
