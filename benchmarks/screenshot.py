"""A page as a PNG, through the Chromium in CHROMIUM or on the PATH.

python -m benchmarks.screenshot RUN/report.html OUT.png [--width 390] [--height 900]
"""

import argparse
import os
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--width", type=int, default=1200)
    parser.add_argument("--height", type=int, help="keep this much of the top; by default all")
    parser.add_argument("--scale", type=float, default=1, help="2 for dense screens")
    parser.add_argument("--only", help="a CSS selector of the part to keep, such as '#pairs'")
    arguments = parser.parse_args()
    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not path:
        parser.error("install Chromium, or name it in CHROMIUM")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=flags) as chromium,
    ):
        page = chromium.new_page(
            viewport={"width": arguments.width, "height": arguments.height or 800},
            device_scale_factor=arguments.scale,
        )
        page.goto(arguments.page.resolve().as_uri())
        if arguments.only:
            page.locator(arguments.only).screenshot(path=arguments.out)
        else:
            page.screenshot(path=arguments.out, full_page=not arguments.height)


if __name__ == "__main__":
    main()
