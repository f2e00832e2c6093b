"""Each stated limit, at its real value, in a process that has little memory."""

import os
import struct
import subprocess
import sys
import zlib
from zipfile import ZIP_DEFLATED, ZipFile

import pytest
from openpyxl import Workbook
from PIL import Image

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (450 * 2**20,) * 2)
import fieldmark
from fieldmark.data.photos import decode
path = sys.argv[1]
try:
    decode(path) if path.endswith((".png", ".jpg")) else fieldmark.check(path, doubts=False)
except fieldmark.FieldmarkError as error:
    print(error)
assert "torch" not in sys.modules
"""


def huge_png(folder):
    Image.new("RGB", (1, 1)).save(path := folder / "huge.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 11_000, 11_000) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    return path


def huge_jpeg(folder):
    Image.new("RGB", (8, 8)).save(path := folder / "huge.jpg")
    content = path.read_bytes()
    size = content.index(b"\xff\xc0") + 5
    path.write_bytes(content[:size] + struct.pack(">HH", 60_000, 60_000) + content[size + 4 :])
    return path


def zeros(size):
    def write(folder):
        with (folder / "labels.csv").open("wb") as file:
            file.truncate(size)
        return folder

    return write


def many_lines(folder):
    (folder / "labels.csv").write_text("image,label\n" + "a.jpg,x\n" * 3_000_000)
    return folder


def packed_workbook(folder):
    Workbook().save(folder / "labels.xlsx")
    with (
        ZipFile(folder / "labels.xlsx", "a", ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("xl/sharedStrings.xml", "w") as member,
    ):
        for _ in range(501):
            member.write(b" " * 10**6)
    return folder


def wide_workbook(folder):
    book = Workbook()
    for line in range(1, 5000):
        book.active[f"XFD{line}"] = "far"
    book.save(folder / "labels.xlsx")
    return folder


def many_classes(folder):
    for number in range(20_001):
        (folder / f"{number}.jpg").touch()
    rows = "".join(f"{number}.jpg,{number}\n" for number in range(20_001))
    (folder / "labels.csv").write_text(f"image,label\n{rows}")
    return folder


def deep_folders(folder):
    (folder / ("x/" * 300)).mkdir(parents=True)
    return folder


LIMITS = {
    "more than 120 million pixels": huge_png,
    "120 million pixels; scale it down": huge_jpeg,
    "500,000,000 bytes,": zeros(500_000_001),
    "100,000 characters in one line": zeros(500_000_000),
    "3,000,000 lines": many_lines,
    "500,000,000 bytes when unpacked": packed_workbook,
    "20,000,000 cells": wide_workbook,
    "the limit is 20,000": many_classes,
    "more than 64 deep": deep_folders,
}


@pytest.mark.parametrize("message", LIMITS)
def test_input_past_a_limit_is_refused_in_little_memory(message, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, LIMITS[message](tmp_path)],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each thread reserves address space
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert message in done.stdout
