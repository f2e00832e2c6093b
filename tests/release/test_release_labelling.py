"""A labelling's folder of format 1 opens whole, beside photos that have moved since.

`python -m tests.release.test_release_labelling` wrote labelling-1.zip. Never write it again.
"""

import csv
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import fieldmark
from tests.release import common


def opened(inputs, out, **options):
    names = ("backbone", "architecture", "size", "device")
    settings = {name: common.tiny(inputs)[name] for name in names}
    return fieldmark.Labelling(inputs / "photos/train", out, **settings, **options)


def rows(out):
    with (out / "labels.csv").open(encoding="utf-8-sig", newline="") as file:
        return [row | {"image": Path(row["image"]).parts[-2:]} for row in csv.DictReader(file)]


def test_a_labelling_opens_with_its_labels_its_history_and_its_audit(inputs, tmp_path):
    released = rows(common.unpack("labelling-1", tmp_path))
    with opened(inputs, tmp_path) as labelling:
        assert labelling.classes == ["=première", "second", "unused"]
        assert all(Path(path).is_relative_to(inputs) for path in labelling.labels)
        for now, then in zip(rows(tmp_path), released, strict=True):
            assert now.items() >= then.items()
        labelling.wait()
        status = labelling.status()
        assert (status.labelled, status.none, status.skipped) == (9, 1, 1)
        assert (status.audit.answered, status.audit.waiting) == (3, 1)
        assert len(labelling.undo()) == 3
        labelling.undo()
        assert len(labelling.classes) == 4


def write(work):
    inputs = common.unpack("inputs", work / "inputs")
    folders = sorted((inputs / "photos/train").iterdir())[:3]
    first, second, third = (sorted(folder.iterdir()) for folder in folders)
    given = [(first[0], "first"), (second[0], "second")]
    with opened(inputs, work / "out", labels=given) as labelling:
        labelling.assign({first[1]: "first", second[1]: "second", first[2]: None})
        labelling.assign({third[0]: "third", third[1]: "third"})
        labelling.undo(labelling.assign({first[1]: "mistake"}))
        labelling.skip(second[2])
        labelling.add_class("unused")
        labelling.rename_class("first", "=première")
        labelling.merge_classes("third", "second")
        labelling.assign(dict.fromkeys(labelling.audit(4)[:3], "second"))
    shutil.make_archive(common.HERE / "labelling-1", "zip", work / "out")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        write(Path(folder))
