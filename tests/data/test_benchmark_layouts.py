import csv
import pickle
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fieldmark.data.layouts import read_dataset
from fieldmark.data.layouts.catalogue import BENCHMARKS
from fieldmark.data.splits import make_splits
from fieldmark.errors import FieldmarkError
from tests import benchmark_sets as sets
from tests.photo_sets import snapshot

PLUMAGES = [f"{key:04}.{name}" for key, name in sets.PLUMAGES.items()]
EXPECTED = {
    "cub": (sets.SPECIES, (30, 0, 6)),
    "cars": (sets.CARS, (9, 0, 3)),
    "aircraft": (sets.VARIANTS, (6, 6, 6)),
    "nabirds": (PLUMAGES, (9, 0, 3)),
    "caltech101": (sets.THINGS, (6, 3, 3)),
    "cifar10": (sets.THINGS, (15, 0, 3)),
    "cifar100": (sets.THINGS, (9, 0, 3)),
    "vegfru": (sets.VEGETABLES + sets.FRUITS, (8, 4, 4)),
    "isic2018": (sets.DIAGNOSES, (18, 3, 3)),
    "waterbirds": (sets.SPECIES, (24, 6, 6)),
}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FIELDMARK_CACHE", str(folder))
    return folder


def counts(dataset):
    sizes = Counter(sample.split for sample in dataset.samples)
    return sizes["train"], sizes["val"], sizes["test"]


def labels(dataset):
    return {sample.label for sample in dataset.samples}


def touch(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).touch()


def is_partial(dataset):
    return any("This is part of" in note for note in dataset.notes)


@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_photo_gets_the_label_that_its_pixels_show(name, tmp_path):
    root = sets.WRITERS[name](tmp_path)
    before = snapshot(tmp_path)
    dataset = read_dataset(root)
    names, sizes = EXPECTED[name]
    assert (dataset.layout, counts(dataset)) == (name, sizes)
    for sample in dataset.samples:
        assert sample.label == names[sets.class_shown(dataset.root / sample.path)]
    assert is_partial(dataset)
    assert BENCHMARKS[name].source in dataset.notes[0]
    assert read_dataset(tmp_path) == dataset
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("cub", "train_test_split.txt"),
        ("cars", "cars_test_annos_withlabels.mat"),
        ("cars", "devkit/cars_meta.mat"),
        ("aircraft", "images_variant_test.txt"),
        ("nabirds", "classes.txt"),
        ("cifar10", "data_batch_3"),
        ("cifar100", "meta"),
        ("vegfru", "fru92_lists/fru_test.txt"),
        ("isic2018", "ISIC2018_Task3_Training_LesionGroupings.csv"),
        ("waterbirds", "metadata.csv"),
    ],
)
def test_a_damaged_or_absent_file_is_named_with_the_sets_source(name, file, tmp_path):
    root = sets.WRITERS[name](tmp_path)
    for spoil in (lambda path: path.write_text("oops\n"), Path.unlink):
        spoil(root / file)
        with pytest.raises(FieldmarkError) as refusal:
            read_dataset(root)
        assert file in str(refusal.value)
        assert BENCHMARKS[name].source in str(refusal.value)


def test_absent_and_unlisted_photos_are_named(tmp_path):
    root = sets.cars(tmp_path)
    (root / "cars_test/00002.jpg").rename(root / "cars_test/extra.jpg")
    dataset = read_dataset(root)
    assert counts(dataset) == (9, 0, 2)
    assert dataset.missing == ("cars_test/00002.jpg",)
    assert "absent: cars_test/00002.jpg" in dataset.notes[1]
    assert "no list: cars_test/extra.jpg" in dataset.notes[2]


def test_a_photo_in_two_splits_is_refused(tmp_path):
    root = sets.aircraft(tmp_path)
    shutil.copy(root / "images_variant_val.txt", root / "images_variant_test.txt")
    with pytest.raises(FieldmarkError, match=r"images/0000007\.jpg twice"):
        read_dataset(root)


def test_a_folder_of_several_benchmarks_is_refused(tmp_path):
    sets.cub(tmp_path), sets.cifar100(tmp_path)
    with pytest.raises(FieldmarkError, match=r"several benchmarks: CUB.*CIFAR-100"):
        read_dataset(tmp_path)


def test_class_folders_with_a_benchmarks_name_stay_class_folders(tmp_path):
    for k, name in enumerate(("nabirds", "vegfru", "data", "stanford_cars", "meta")):
        sets.draw(tmp_path / name / "a.jpg", k, 0)
    sets.write_lines(tmp_path / "metadata.csv", ["photo,camera"])
    sets.write_lines(tmp_path / "train.txt", ["nabirds/a.jpg"])
    assert read_dataset(tmp_path).layout == "class folders"


def test_a_training_list_chooses_the_variant_of_a_benchmark(tmp_path):
    planes, plants = sets.aircraft(tmp_path), sets.vegfru(tmp_path)
    assert counts(read_dataset(planes / "images_variant_trainval.txt")) == (12, 0, 6)
    makers = read_dataset(planes / "images_manufacturer_train.txt")
    assert labels(makers) == {"Boeing", "Cessna", "McDonnell Douglas"}
    vegetables = read_dataset(plants / "veg200_lists/veg_train.txt")
    assert (labels(vegetables), counts(vegetables)) == (set(sets.VEGETABLES), (4, 2, 2))


def test_vegfru_takes_its_classes_from_the_numbers_in_the_joint_lists(tmp_path):
    root = sets.vegfru(tmp_path)
    stray = "veg200_images/leek/v_01_00_0003.jpg"
    number = {name: k for k, name in enumerate(sets.VEGETABLES + sets.FRUITS)}
    samples = read_dataset(root).samples
    for split in ("train", "test"):
        rows = [(s.path, number[s.label]) for s in samples if s.split == split]
        lines = [f"{path} {1 if path == stray else k}" for path, k in rows]
        sets.write_lines(root / f"vegfru_{split}.txt", lines)
    joint = read_dataset(root)
    assert counts(joint) == (8, 0, 4)
    assert {s.path: s.label for s in joint.samples}[stray] == "celery"


def test_caltech_has_the_protoreg_papers_counts_and_every_class_in_each_split(tmp_path):
    root = tmp_path / "101_ObjectCategories"
    sizes = [800, 798, *[71] * 98, 121]
    for k, size in enumerate(sizes):
        touch(root / f"class{k}", (f"image_{n:04}.jpg" for n in range(size)))
    dataset = read_dataset(root)
    assert counts(dataset) == (4338, 2169, 2170)
    assert not is_partial(dataset)
    shares = Counter((sample.label, sample.split) for sample in dataset.samples)
    for k, size in enumerate(sizes):
        for split, share in (("train", 0.5), ("val", 0.25), ("test", 0.25)):
            assert abs(shares[f"class{k}", split] - share * size) <= 1 + size / 100


def test_cifar_pictures_equal_what_numpy_reads(tmp_path):
    root = sets.cifar100(tmp_path)
    rows = pickle.loads((root / "train").read_bytes(), encoding="latin1")["data"]
    dataset = read_dataset(root)
    photo = np.asarray(Image.open(dataset.root / "train/00004.png"))
    assert photo[2, 5].tolist() == [rows[4, 1024 * channel + 2 * 32 + 5] for channel in range(3)]


def test_cifar_is_unpacked_once_mended_and_keyed_by_content(tmp_path, cache):
    root = sets.cifar10(tmp_path / "a")
    unpacked = read_dataset(root).root
    assert unpacked.parent == cache
    whole = snapshot(unpacked)
    kept, lost, emptied = sorted(whole)[:3]
    written = kept.stat().st_mtime_ns, kept.stat().st_ino
    lost.unlink(), emptied.write_bytes(b"")
    assert read_dataset(shutil.copytree(root, tmp_path / "b")).root == unpacked
    assert snapshot(unpacked) == whole
    assert (kept.stat().st_mtime_ns, kept.stat().st_ino) == written
    shutil.copy(root / "data_batch_1", root / "test_batch")
    assert read_dataset(root).root != unpacked


def test_cifar_refuses_a_cache_that_it_cannot_or_must_not_write(tmp_path, monkeypatch):
    root = sets.cifar10(tmp_path)
    (tmp_path / "file").touch()
    for folder, cause in ((root / "cache", "inside the data"), (tmp_path / "file", "Cannot unp")):
        monkeypatch.setenv("FIELDMARK_CACHE", str(folder))
        with pytest.raises(FieldmarkError, match=f"{cause}.*FIELDMARK_CACHE"):
            read_dataset(root)


def test_a_cifar_batch_runs_no_code(tmp_path):
    root, mark = sets.cifar10(tmp_path), tmp_path / "ran"
    (root / "test_batch").write_bytes(f"cos\nmkdir\n(V{mark}\ntR.".encode())
    with pytest.raises(FieldmarkError, match=r"test_batch .* os\.mkdir, which was not run"):
        read_dataset(root)
    assert not mark.exists()
    pickle.loads((root / "test_batch").read_bytes())
    assert mark.exists()


def test_isic_refuses_two_diagnoses_for_a_photo(tmp_path):
    root = sets.isic2018(tmp_path)
    (truth,) = root.glob("*Test_GroundTruth/*.csv")
    truth.write_text(truth.read_text().replace("1.0,0.0", "1.0,1.0", 1))
    with pytest.raises(FieldmarkError, match=r"line 2: .* exactly one diagnosis"):
        read_dataset(root)


def test_list_files(tmp_path):
    root = sets.list_files(tmp_path)
    dataset = read_dataset(root)
    assert (dataset.layout, dataset.root, counts(dataset)) == ("list", root, (12, 0, 3))
    assert all(s.label == str(sets.class_shown(root / s.path)) for s in dataset.samples)
    assert counts(read_dataset(root / "image_list/train_50.txt")) == (6, 0, 3)
    assert counts(read_dataset(root / "image_list/test.txt")) == (0, 0, 3)

    file = root / "image_list/train_100.txt"
    lines = file.read_text().replace("/", "\\").replace(".jpg ", ".jpg\t").splitlines()
    file.write_bytes("\r\n".join(["", *lines, lines[0] + " ", ""]).encode("utf-8-sig"))
    assert read_dataset(root) == dataset


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train/gone.jpg 1", r"lacks 1 listed photo: train/gone\.jpg \(train_100\.txt line 13\)"),
        ("train/class 0/photo 1.jpg 2", r"two labels .* line 1 and train_100\.txt line 13"),
        ("test/class 0/photo 13.jpg 0", r"two splits, in train_100\.txt line 13 and test\.txt"),
        ("train/class 0/photo 1.jpg", "line 13: expected a photo and a label"),
    ],
)
def test_a_faulty_line_of_a_list_is_named(line, message, tmp_path):
    root = sets.list_files(tmp_path)
    with (root / "image_list/train_100.txt").open("a") as file:
        file.write(line)
    with pytest.raises(FieldmarkError, match=message):
        read_dataset(root)


def copy_of(public_data, name, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for file in (public_data / "label-files" / name).iterdir():
        shutil.copyfile(file, folder / file.name)
    return folder


def sampled(dataset):
    return [len(make_splits(dataset, seed=0, rate=rate).train) for rate in (0.15, 0.3, 0.5, 1)]


def test_the_official_aircraft_lists(public_data, tmp_path):
    root = copy_of(public_data, "aircraft", tmp_path)
    lines = [line for file in root.glob("images_*") for line in file.read_text().splitlines()]
    touch(root / "images", {f"{line[:7]}.jpg" for line in lines})
    dataset = read_dataset(root)
    assert counts(dataset) == (3334, 3333, 3333)
    assert labels(dataset) == set((root / "variants.txt").read_text().splitlines())
    assert not is_partial(dataset)
    assert sampled(dataset) == [500, 1000, 1634, 3334]
    assert counts(read_dataset(root / "images_variant_trainval.txt")) == (6667, 0, 3333)


def test_the_official_cars_lists(public_data, tmp_path):
    copy_of(public_data, "cars", tmp_path / "devkit")
    for split, count in (("train", 8144), ("test", 8041)):
        touch(tmp_path / f"cars_{split}", (f"{n:05}.jpg" for n in range(1, count + 1)))
    dataset = read_dataset(tmp_path)
    assert (counts(dataset), len(labels(dataset)), dataset.notes) == ((8144, 0, 8041), 196, ())
    label_of = {sample.path: sample.label for sample in dataset.samples}
    assert label_of["cars_train/00001.jpg"] == "Audi TTS Coupe 2012"
    assert label_of["cars_test/00001.jpg"] == "Suzuki Aerio Sedan 2007"
    assert len(make_splits(dataset, seed=0).val) == 1635
    assert sampled(dataset) == [961, 1936, 3261, 6509]


def test_the_official_isic_labels_and_no_lesion_on_two_sides(public_data, tmp_path):
    root = copy_of(public_data, "isic", tmp_path)
    rows = list(csv.DictReader((root / "HAM10000_metadata_kaggle.csv").read_text().splitlines()))
    lines = [",".join(("image", *sets.DIAGNOSES))]
    for row in rows:
        marks = (str(float(row["dx"].upper() == name)) for name in sets.DIAGNOSES)
        lines.append(",".join((row["image_id"], *marks)))
    sets.write_lines(root / "ISIC2018_Task3_Training_GroundTruth.csv", lines)
    touch(root / "ISIC2018_Task3_Training_Input", (f"{row['image_id']}.jpg" for row in rows))

    training = read_dataset(root)
    assert counts(training) == (10_015, 0, 0)
    assert len({sample.group for sample in training.samples}) == 7470
    splits = make_splits(training, seed=0)
    assert not {s.group for s in splits.train} & {s.group for s in splits.val}
    assert len(splits.val) == pytest.approx(2003, abs=10)

    truth = (root / "ISIC2018_Task3_Validation_GroundTruth.csv").read_text().splitlines()
    touch(root / "ISIC2018_Task3_Validation_Input", (f"{line[:12]}.jpg" for line in truth[1:]))
    val = Counter(s.label for s in read_dataset(root).samples if s.split == "val")
    sums = np.loadtxt(truth, delimiter=",", skiprows=1, usecols=range(1, 8)).sum(0)
    assert (val.total(), val) == (193, dict(zip(sets.DIAGNOSES, sums, strict=True)))


def test_the_test_birds_of_waterbirds_are_test_birds_of_cub(public_data):
    shifted, birds = (read_dataset(public_data / name) for name in ("waterbirds", "birds"))
    assert (shifted.layout, counts(shifted)) == ("waterbirds", (50, 0, 599))
    originals = {(s.path, s.label, s.split) for s in birds.samples}
    assert {(f"images/{s.path}", s.label, s.split) for s in shifted.samples} <= originals
