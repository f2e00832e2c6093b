"""Tiny drawn sets in each benchmark's official layout.

Each writer takes the folder that an archive would be unpacked in, and returns the set's root.
A class has one colour, so a photo's pixels tell its true class.
"""

import struct

import numpy as np
from PIL import Image
from scipy.io import savemat

SPECIES = ("001.Auk", "002.Jay", "003.Owl")
VARIANTS = ("707-320", "727-200", "737-200", "737-300", "Cessna 172", "F/A-18")
CARS = ("Ram C/V Cargo Van 2012", "Audi TT 2011", "BMW M3 2012")
THINGS = ("ant", "Faces", "yin_yang")
PLUMAGES = {295: "Eider (Adult male)", 817: "Oak Titmouse", 1010: "Junco (Pink-sided)"}
VEGETABLES, FRUITS = ("leek", "celery"), ("plum", "fig")
DIAGNOSES = ("MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC")
COLOURS = np.array([[r, g, b] for r in (40, 210) for g in (40, 210) for b in (40, 210)])


def pixels(number, seed, size=(36, 40)):
    noise = np.random.default_rng([number, seed]).integers(-30, 30, (*size, 3))
    return (COLOURS[number] + noise).astype(np.uint8)


def class_shown(path):
    with Image.open(path) as photo:
        return int(np.abs(COLOURS - np.asarray(photo).mean((0, 1))).sum(1).argmin())


def draw(path, number, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels(number, seed)).save(path)


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def photos(classes, **counts):
    """(serial number from 1, class number, split) for `counts` photos of each class."""
    rows = [(k, split) for split, n in counts.items() for _ in range(n) for k in range(classes)]
    return [(serial, *row) for serial, row in enumerate(rows, start=1)]


def _four_lists(root, names, rows):
    """`rows` of (id, path, class id, split)."""
    write_lines(root / "classes.txt", (f"{key} {name}" for key, name in names.items()))
    write_lines(root / "images.txt", (f"{key} {path}" for key, path, _, _ in rows))
    write_lines(root / "image_class_labels.txt", (f"{r[0]} {r[2]}" for r in reversed(rows)))
    write_lines(root / "train_test_split.txt", (f"{r[0]} {int(r[3] == 'train')}" for r in rows))
    return root


def cub(folder):
    root, rows = folder / "CUB_200_2011", []
    for serial, k, split in photos(3, train=10, test=2):
        rows.append((serial, f"{SPECIES[k]}/bird_{serial}.jpg", k + 1, split))
        draw(root / "images" / rows[-1][1], k, serial)
    return _four_lists(root, dict(enumerate(SPECIES, start=1)), rows)


def waterbirds(folder):
    root = folder / "waterbird_complete95_forest2water2"
    lines = ["img_id,img_filename,y,split,place,place_filename"]
    for serial, k, code in photos(3, **{"0": 8, "1": 2, "2": 2}):
        path = f"{SPECIES[k]}/bird_{serial}.jpg"
        lines.append(f"{serial},{path},{int(k == 0)},{code},{serial % 2},/o/ocean/{serial}.jpg")
        draw(root / path, k, 1000 + serial)
    write_lines(root / "metadata.csv", lines)
    return root


def nabirds(folder):
    root, rows = folder / "nabirds", []
    for serial, k, split in photos(3, train=3, test=1):
        key, plumage = f"{serial:08x}-0000-4000-8000-{serial:012x}", list(PLUMAGES)[k]
        rows.append((key, f"{plumage:04}/{key.replace('-', '')}.jpg", plumage, split))
        draw(root / "images" / rows[-1][1], k, serial)
    write_lines(root / "hierarchy.txt", ["1 0", *(f"{key} 1" for key in PLUMAGES)])
    return _four_lists(root, {0: "Birds", 1: "Perching Birds", **PLUMAGES}, rows)


def aircraft(folder):
    root = folder / "fgvc-aircraft-2013b" / "data"
    rows = photos(len(VARIANTS), train=1, val=1, test=1)
    for serial, k, _ in rows:
        draw(root / "images" / f"{serial:07}.jpg", k, serial)
    makers = ("Boeing",) * 4 + ("Cessna", "McDonnell Douglas")
    for level, names in (("variant", VARIANTS), ("manufacturer", makers)):
        write_lines(root / f"{level}s.txt", dict.fromkeys(names))
        for part in ("train", "val", "trainval", "test"):
            lines = (f"{serial:07} {names[k]}" for serial, k, split in rows if split in part)
            write_lines(root / f"images_{level}_{part}.txt", lines)
    return root


def cars(folder):
    root = folder / "stanford_cars"
    (root / "devkit").mkdir(parents=True)
    savemat(root / "devkit/cars_meta.mat", {"class_names": np.array([CARS], object)})
    fields = [(name, object) for name in ("bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2")]
    fields += [("class", object), ("fname", object)]
    files = {"train": "devkit/cars_train_annos.mat", "test": "cars_test_annos_withlabels.mat"}
    for split, count in (("train", 3), ("test", 1)):
        rows = []
        for serial, k, _ in photos(3, any=count):
            k = k if split == "train" else 2 - k  # both folders have a 00001.jpg
            rows.append((1, 1, 40, 36, k + 1, f"{serial:05}.jpg"))
            draw(root / f"cars_{split}" / rows[-1][-1], k, serial)
        savemat(root / files[split], {"annotations": np.array([rows], fields)})
    return root


def caltech101(folder):
    root = folder / "101_ObjectCategories"
    for k, name in enumerate((*THINGS, "BACKGROUND_Google")):
        for serial in range(1, 5):
            draw(root / name / f"image_{serial:04}.jpg", k, serial)
    (root / "BACKGROUND_Google" / "tmp").touch()
    return root


def python2_pickle(value):
    """The opcodes that Python 2 wrote for such values. Python 3 has no way to write its strings."""

    def dump(value):
        if isinstance(value, dict):
            return b"}(" + b"".join(dump(k) + dump(v) for k, v in value.items()) + b"u"
        if isinstance(value, list):
            return b"](" + b"".join(map(dump, value)) + b"e"
        if isinstance(value, tuple):
            return b"(" + b"".join(map(dump, value)) + b"t"
        if isinstance(value, int):
            return b"J" + struct.pack("<i", value)
        if isinstance(value, np.ndarray):
            empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R"
            kind = b"cnumpy\ndtype\nU\2u1K\0K\1\x87R(K\3U\1|NNN" + dump(-1) * 2 + b"K\0tb"
            state = dump(1) + dump(value.shape) + kind + b"\x89" + dump(value.tobytes())
            return empty + b"(" + state + b"tb"
        raw = value.encode() if isinstance(value, str) else value
        return b"T" + struct.pack("<i", len(raw)) + raw

    return b"\x80\2" + dump(value) + b"."


def _batches(root, sizes, meta, level):
    root.mkdir(parents=True)
    (root / meta).write_bytes(python2_pickle({f"{level}label_names": list(THINGS)}))
    for seed, (name, count) in enumerate(sizes.items()):
        rows = photos(3, any=count)
        data = [pixels(k, 100 * seed + n, (32, 32)).transpose(2, 0, 1).ravel() for n, k, _ in rows]
        batch = {"data": np.stack(data), f"{level}labels": [k for _, k, _ in rows]}
        if level:
            batch["coarse_labels"] = [0] * len(rows)
        (root / name).write_bytes(python2_pickle(batch))
    return root


def cifar10(folder):
    sizes = dict.fromkeys([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], 1)
    return _batches(folder / "cifar-10-batches-py", sizes, "batches.meta", "")


def cifar100(folder):
    return _batches(folder / "cifar-100-python", {"train": 3, "test": 1}, "meta", "fine_")


def vegfru(folder):
    root = folder / "vegfru"
    for part, names, first in (("veg200", VEGETABLES, 0), ("fru92", FRUITS, 2)):
        lines = {"train": [], "val": [], "test": []}
        for serial, k, split in photos(2, train=2, val=1, test=1):
            path = f"{names[k]}/{part[0]}_01_0{k}_{serial:04}.jpg"
            draw(root / f"{part}_images" / path, first + k, serial)
            lines[split].append(f"{path} {k}")
        for split, each in lines.items():
            write_lines(root / f"{part}_lists" / f"{part[:3]}_{split}.txt", each)
    return root


def isic2018(folder):
    root, rows = folder / "isic2018", photos(3, Training=6, Validation=1, Test=1)
    for part in ("Training", "Validation", "Test"):
        stem, lines = f"ISIC2018_Task3_{part}", [",".join(("image", *DIAGNOSES))]
        for serial, k, _ in (row for row in rows if row[2] == part):
            draw(root / f"{stem}_Input" / f"ISIC_{serial:07}.jpg", k, serial)
            lines.append(",".join((f"ISIC_{serial:07}", *(str(float(k == n)) for n in range(7)))))
        write_lines(root / f"{stem}_GroundTruth" / f"{stem}_GroundTruth.csv", lines)
    pairs = (f"ISIC_{n:07},HAM_{k}{(n - 1) // 6},histopathology" for n, k, _ in rows[:18])
    header = "image,lesion_id,diagnosis_confirm_type"
    write_lines(root / "ISIC2018_Task3_Training_LesionGroupings.csv", [header, *pairs])
    return root


def list_files(folder):
    root, lines = folder / "listed", {"train": [], "test": []}
    for serial, k, split in photos(3, train=4, test=1):
        lines[split].append(f"{split}/class {k}/photo {serial}.jpg {k}")
        draw(root / lines[split][-1].rpartition(" ")[0], k, serial)
    write_lines(root / "image_list/train_100.txt", lines["train"])
    write_lines(root / "image_list/train_50.txt", lines["train"][:6])
    write_lines(root / "image_list/test.txt", lines["test"])
    return root


WRITERS = {
    writer.__name__: writer
    for writer in (
        *(cub, cars, aircraft, nabirds, caltech101),
        *(cifar10, cifar100, vegfru, isic2018, waterbirds),
    )
}
