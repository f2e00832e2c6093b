"""Time and memory to list and split a long table, and to search as many photos for copies. Linux.

    python -m benchmarks.million_rows [--rows N]

The table names empty files, since listing opens none. It is read with their paths, and again with
their bare names, which must be found among a thousand folders. The search gets made-up thumbnails
with 1,000 planted copies, at a tenth of the size too, to show how its time grows. Decoding is not
timed.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.made_up_thumbnails import made_up_thumbnails
from fieldmark.data.layouts import read_dataset
from fieldmark.data.splits import make_splits
from fieldmark.data.thumbnails import candidate_pairs

PER_FOLDER, CLASSES, COPIES = 1000, 1000, 1000


def write_table(folder: Path, rows: int) -> None:
    with (folder / "labels.csv").open("w") as table, (folder / "names.csv").open("w") as names:
        table.write("image,label,split,group\n")
        names.write("image,label,split,group\n")
        for row in range(rows):
            path = f"photos/{row // PER_FOLDER:04}/IMG_{row:07}.jpg"
            if row % PER_FOLDER == 0:
                first = folder / path
                first.parent.mkdir(parents=True)
                first.touch()
            else:
                os.link(first, f"{folder}/{path}")  # far quicker than a new file
            group = row // 3
            split = "train" if group % 7 else "test"
            rest = f"Species {group % CLASSES},{split},specimen-{group}\n"
            table.write(f"{path},{rest}")
            names.write(f"{path.rpartition('/')[2]},{rest}")


def list_and_split(table: Path) -> dict[str, float]:
    started = time.perf_counter()
    dataset = read_dataset(table)
    listed = time.perf_counter()
    splits = make_splits(dataset, seed=0)
    return {
        "rows": len(splits.train) + len(splits.val) + len(splits.test),
        "list_seconds": listed - started,
        "split_seconds": time.perf_counter() - listed,
    }


def search(count: int) -> dict[str, float]:
    copies = min(COPIES, count // 2)
    thumbnails = made_up_thumbnails(count, copies, shared=count // 100)
    started = time.perf_counter()
    found = sum(pair.other - pair.one == count - copies for pair in candidate_pairs(*thumbnails))
    return {"photos": count, "seconds": time.perf_counter() - started, "recall": found / copies}


def with_costs(function: Callable[[Any], dict[str, float]], argument: Any) -> dict[str, float]:
    figures = function(argument)
    peak_kb = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return figures | {"process_cpu_seconds": time.process_time(), "peak_mb": int(peak_kb) / 1024}


def apart(function: Callable[[Any], dict[str, float]], argument: Any) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(with_costs, function, argument).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        write_table(Path(folder), rows)
        table = apart(list_and_split, Path(folder, "labels.csv"))
        bare_names = apart(list_and_split, Path(folder, "names.csv"))
    searches = [apart(search, count) for count in (rows // 10, rows)]

    from benchmarks.results import save  # imports torch, which the measured processes must not

    save("million-rows", {"table": table, "bare_names": bare_names, "duplicate_search": searches})


if __name__ == "__main__":
    main()
