"""A page as a PNG, through the Chromium in CHROMIUM or on the PATH.

python -m benchmarks.screenshot RUN/report.html OUT.png [--width 390] [--height 900]
python -m benchmarks.screenshot label docs/label.png --width 1280 --height 832
"""

import argparse
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from playwright.sync_api import Page

import fieldmark
from benchmarks.browser import chromium_path, launch_chromium
from benchmarks.drawn_finches import SPECIES, draw_finch
from fieldmark.web.jobs import Jobs
from fieldmark.web.listener import address, listen, running
from fieldmark.web.server import labelling_app

_COUNTS = (90, 70, 70, 60, 50, 40, 30, 20)  # photos of each species


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", help="an HTML file, or 'label' for that page on drawn birds")
    parser.add_argument("out", type=Path)
    parser.add_argument("--width", type=int, default=1200)
    parser.add_argument("--height", type=int, help="keep this much of the top; by default all")
    parser.add_argument("--scale", type=float, default=1, help="2 for dense screens")
    parser.add_argument("--only", help="a CSS selector of the part to keep, such as '#pairs'")
    arguments = parser.parse_args()
    if not chromium_path():
        parser.error("install Chromium, or name it in CHROMIUM")
    with launch_chromium() as chromium:
        page = chromium.new_page(
            viewport={"width": arguments.width, "height": arguments.height or 800},
            device_scale_factor=arguments.scale,
        )
        if arguments.page == "label":
            picture_labelling(page, arguments.out)
            return
        page.goto(Path(arguments.page).resolve().as_uri())
        if arguments.only:
            page.locator(arguments.only).screenshot(path=arguments.out)
        else:
            page.screenshot(path=arguments.out, full_page=not arguments.height)


def picture_labelling(page: Page, out: Path) -> None:
    """Answer pages from the true species, and picture the first full one with few mistakes."""
    with served_finches() as (url, species_of):
        page.goto(url)
        while True:
            page.wait_for_selector("#confirm[aria-disabled=false]")
            suggested, tiles = page.locator("#title bdi").all_inner_texts(), page.locator(".tile")
            paths = [image.get_attribute("alt") for image in tiles.locator("img").all()]
            truth = [species_of[Path(path).name] for path in paths]
            wrong = [index for index, species in enumerate(truth) if [species] != suggested]
            for index in wrong:
                tiles.nth(index).click()
                page.keyboard.type(truth[index])
                page.keyboard.press("Enter")
            page.mouse.move(0, 0)
            page.wait_for_timeout(1500)
            if len(truth) >= 12 and 1 <= len(wrong) <= 5:
                break
            page.keyboard.press("Enter")
        page.screenshot(path=out)
    with Image.open(out) as picture:
        small = picture.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=3)
    small.save(out, optimize=True)


@contextmanager
def served_finches() -> Iterator[tuple[str, dict[str, str]]]:
    """The URL of a labelling that is under way, and each file's true species."""
    rng = np.random.default_rng(0)
    drawn = rng.permutation(np.repeat(SPECIES, _COUNTS)).tolist()
    species_of = {f"IMG_{number:04}.jpg": species for number, species in enumerate(drawn)}
    with TemporaryDirectory() as folder, listen("127.0.0.1", 0) as listener:
        (photos := Path(folder, "finches")).mkdir()
        for name, species in species_of.items():
            draw_finch(species, rng).save(photos / name, quality=95)
        with fieldmark.Labelling(photos, Path(folder, "labels")) as labelling:
            labelling.wait()
            labelling.assign({photos / name: species_of[name] for name in list(species_of)[:40]})
            with (
                closing(Jobs(labelling)) as jobs,
                running(labelling_app(labelling, jobs, listener, None), listener),
            ):
                yield address(listener), species_of


if __name__ == "__main__":
    main()
