"""`fieldmark label` at scale, through the real command. For an idle Linux machine with Chromium.

    python -m benchmarks.labelling_scale PHOTOS [--parts stored new kills]

Each part replaces only its own figures in the results, so the parts can be run one at a time.

stored  100,000 photos of 200 classes whose features are stored. The files are tiny drawings, so
        their thumbnails cost little. Their features are made up: clusters of dinov2-small's width,
        written to the feature store. A client confirms page after page: with 2,000 labels at
        the first opening, which reads every file, and with 20,000 at the second.
new     10,000 JPEGs of 6 megapixels with an empty store, for which it needs about 10 GB of
        temporary space. They are 100 of PHOTOS, enlarged and given grain, each saved many times
        with other closing bytes. The pages that follow the first are timed while encoding goes on.
kills   SIGKILL at random moments while a client answers, with a tiny backbone.
"""

import argparse
import io
import json
import os
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.browser import launch_chromium
from benchmarks.label_command import KillTrial, LabelCommand
from benchmarks.results import FOLDER, empty_store, save
from fieldmark.data.digests import FileDigest
from fieldmark.data.files import find_photos
from fieldmark.data.photos import decode
from fieldmark.features.store import FeatureStore, make_key
from fieldmark.inference.embedding import open_encoder
from tests.photo_sets import write_set
from tests.support import tiny_weights

NAME = "labelling-scale"
BACKBONE = "dinov2-small"
CLASSES = 200
SPREAD = 2.5  # of a class about its centre, at which ten labels a class leave some mistakes
FOLDER_SIZE = 1000
PICTURES, PICTURE_SIZE = 100, (3000, 2000)
PAUSE = 0.5  # seconds for which a very quick person looks at a page

# Presses Enter, and resolves to the milliseconds until other photos are loaded and painted;
# or to null if the page has no guesses, and so asks for a name.
CONFIRM = """() => new Promise((resolve, reject) => {
    setTimeout(() => reject(new Error("Enter brought no other page.")), 30000);
    const first = () => document.querySelector(".tile")?.id, before = first();
    const started = performance.now();
    const enter = new KeyboardEvent("keydown", {key: "Enter", bubbles: true});
    document.activeElement.dispatchEvent(enter);
    if (document.querySelector("#picker[open]")) return resolve(null);
    (function look() {
        const isNew = first() && first() !== before && !document.querySelector(".tile.loading");
        requestAnimationFrame(isNew ? () => resolve(performance.now() - started) : look);
    })();
})"""


def write_files(folder: Path, contents: list[bytes], count: int) -> list[Path]:
    """Decoders ignore what follows a JPEG's end, and there each file has its own number."""
    paths = [folder / f"day-{n // FOLDER_SIZE:03}" / f"{n:06}.jpg" for n in range(count)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents[number % len(contents)] + b"%d" % number)
    os.sync()  # or the first answer's own sync would wait for all of them
    return paths


def as_jpeg(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
        file := io.BytesIO(), "JPEG", quality=85
    )
    return file.getvalue()


def true_label(path: Path | str) -> str:
    return f"class {int(Path(path).stem) % CLASSES}"


def store_features(paths: list[Path]) -> None:
    encoder, _ = open_encoder(BACKBONE, None, None, "auto")
    encoder.encode(paths[:1])
    fingerprint, rng = encoder.fingerprint(), np.random.default_rng(0)
    keys = [make_key(fingerprint, FileDigest(path).hex, "") for path in paths]
    with closing(FeatureStore()) as store:
        centres = rng.standard_normal((CLASSES, len(store.get(keys[0]))), np.float32)
        rows = SPREAD * rng.standard_normal((len(paths), centres.shape[1]), np.float32)
        rows += centres[np.arange(len(paths)) % CLASSES]
        store.update(dict(zip(keys, rows, strict=True)))


def milliseconds(seconds: list[float]) -> dict[str, float]:
    median, high = 1000 * np.percentile(seconds, [50, 95])
    return {"median": median, "p95": high}


def confirm_pages(
    command: LabelCommand, pages: int, label: Callable[[str], str], waits: bool
) -> tuple[list[float], list[float]]:
    """The seconds from each confirmation to the next grid, and with `waits` to the next fit.

    Unlike the page, this client fetches nothing ahead.
    """
    folder_id, grids, fits = command.status()["id"], [], []
    photos = command.grid(folder_id)
    for _ in range(pages):
        time.sleep(0 if waits else PAUSE)
        started = time.perf_counter()
        command.answer({photo["id"]: label(photo["path"]) for photo in photos})
        photos = command.grid(folder_id)
        grids.append(time.perf_counter() - started)
        if waits:
            command.wait_while("is_fitting")
            fits.append(time.perf_counter() - started)
    return grids, fits


def confirm_in_browser(command: LabelCommand, pages: int) -> list[float]:
    with launch_chromium() as browser:
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.goto(command.url)
        page.wait_for_selector(".tile.loaded")
        seconds = []
        while len(seconds) < pages:
            page.wait_for_selector(".tile.loading", state="detached")
            page.wait_for_timeout(2000 * PAUSE)
            if (taken := page.evaluate(CONFIRM)) is None:
                page.keyboard.type(true_label(page.get_attribute(".tile img", "alt")) + "\n")
            else:
                seconds.append(taken / 1000)
        return seconds


def stored(work: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    rng, count, pages = np.random.default_rng(0), arguments.stored, arguments.pages
    drawings = [as_jpeg(rng.integers(0, 256, (48, 64, 3))) for _ in range(CLASSES)]
    paths = write_files(work / "photos", drawings, count)
    store_features(paths)
    figures: dict[str, Any] = {"photos": count, "classes": CLASSES, "labels": {}}
    for labelled in (count // 50, count // 5):
        table = work / f"{labelled}.csv"
        rows = (f"{path},{true_label(path)}\n" for path in paths[:labelled])
        table.write_text("image,label\n" + "".join(rows))
        with LabelCommand(work / "photos", work / "labels", "--labels", table) as command:
            command.grid(command.status()["id"])
            found = {"first_page_seconds": command.seconds()}
            command.wait_while("is_encoding", "is_fitting", pause=0.25)
            found["all_read_seconds"] = command.seconds()
            grids, _ = confirm_pages(command, pages, true_label, waits=False)
            command.wait_while("is_fitting")
            _, fits = confirm_pages(command, pages // 3, true_label, waits=True)
            figures["labels"][labelled] = found | {
                "next_grid_ms": milliseconds(grids),
                "next_grid_in_browser_ms": milliseconds(confirm_in_browser(command, pages // 2)),
                "suggestions_ms": milliseconds(fits),
                "peak_mb": command.peak_mb(),
            }
            command.stop()
    return figures


def new(work: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    found, rng = list(find_photos([arguments.photos])), np.random.default_rng(0)
    sources = found[:: max(1, len(found) // PICTURES)][: min(PICTURES, arguments.new)]
    grain = rng.integers(-7, 8, (*PICTURE_SIZE[::-1], 1), np.int16)
    contents = [as_jpeg(np.asarray(decode(path).resize(PICTURE_SIZE)) + grain) for path in sources]
    write_files(work / "photos", contents, arguments.new)
    names = sorted({path.parent.name for path in sources} | {"other"})
    (work / "classes.txt").write_text("\n".join(names))
    figures = {"photos": arguments.new, "mb_each": np.mean(list(map(len, contents))) / 1e6}

    def label(path: str) -> str:
        return sources[int(Path(path).stem) % len(sources)].parent.name

    for start, options in {"nothing": [], "classes": ["--classes", work / "classes.txt"]}.items():
        with empty_store(), LabelCommand(work / "photos", work / start, *options) as command:
            figures[start] = {"address_seconds": command.seconds()}
            photos = command.grid(command.status()["id"])
            figures[start] |= {"first_page_seconds": command.seconds(), "shown": len(photos)}
            while command.status()["encoded"] < min(arguments.new, 100):
                time.sleep(0.25)
            figures[start]["hundred_encoded_seconds"] = command.seconds()
            grids, _ = confirm_pages(command, 3, label, waits=False)
            figures[start] |= {"next_grid_ms": milliseconds(grids), "peak_mb": command.peak_mb()}
    return figures


def kills(work: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    photos = write_set(work / "photos", train=100)
    options = [f"--{key}={value}" for key, value in tiny_weights("cnn", work).items()]
    options.append("--size=32")
    return KillTrial(photos, work / "labels", options).run(arguments.kills, longest=1.5)


def main() -> None:
    parts = {part.__name__: part for part in (stored, new, kills)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", type=Path, help="class folders, for the part `new`")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for name, default in {"stored": 100_000, "new": 10_000, "kills": 30, "pages": 24}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments, file = parser.parse_args(), FOLDER / f"{NAME}.json"
    for name in arguments.parts:
        with TemporaryDirectory() as work, empty_store():
            measured = parts[name](Path(work), arguments)
        earlier = json.loads(file.read_text()) if file.exists() else {}
        save(NAME, {part: earlier[part] for part in parts if part in earlier} | {name: measured})


if __name__ == "__main__":
    main()
