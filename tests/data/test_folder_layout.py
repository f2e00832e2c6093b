import unicodedata

import pytest

from fieldmark.data.files import find_photos
from fieldmark.data.layouts import read_dataset
from fieldmark.errors import FieldmarkError


def tree(root, *paths):
    """Empty files, since reading decodes nothing; a final slash makes a folder."""
    for path in paths:
        if path.endswith("/"):
            (root / path).mkdir(parents=True)
        else:
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).touch()
    return root


def rows(dataset):
    return [(sample.path, sample.label, sample.split) for sample in dataset.samples]


def test_class_folders_without_splits(tmp_path):
    dataset = read_dataset(tree(tmp_path, "b/1.JPG", "a/2023/may/1.heic", "test tube/1.png"))
    assert (dataset.layout, dataset.root) == ("class folders", tmp_path)
    (note,) = dataset.notes
    assert "deeper levels, such as a/2023/may" in note
    assert rows(dataset) == [
        ("a/2023/may/1.heic", "a", "train"),
        ("b/1.JPG", "b", "train"),
        ("test tube/1.png", "test tube", "train"),
    ]


@pytest.mark.parametrize("val", ["val", "Valid", "VALIDATION"])
def test_split_folders(tmp_path, val):
    tree(tmp_path, "Train/a/1.jpg", "Train/train/1.jpg", f"{val}/a/1.jpg", "TEST/test/1.jpg")
    assert {row[1:] for row in rows(read_dataset(tmp_path))} == {
        ("a", "train"),
        ("train", "train"),
        ("a", "val"),
        ("test", "test"),
    }


def test_one_class_in_a_test_split_alone(tmp_path):
    assert rows(read_dataset(tree(tmp_path, "test/a/1.jpg"))) == [("test/a/1.jpg", "a", "test")]


@pytest.mark.parametrize(
    "paths",
    [
        ("train/1.jpg", "bus/1.jpg", "car/1.jpg"),
        ("train/1.jpg", "train/steam/1.jpg", "train/diesel/1.jpg", "bus/1.jpg"),
        ("valid/1.jpg", "invalid/1.jpg"),
        ("control/1.jpg", "test/1.jpg"),
    ],
)
def test_a_class_with_the_name_of_a_split(tmp_path, paths):
    assert rows(read_dataset(tree(tmp_path, *paths))) == sorted(
        (path, path.split("/")[0], "train") for path in paths
    )


@pytest.mark.parametrize("above", ["", "train/"])
def test_a_flat_test_folder_is_no_class(tmp_path, above):
    dataset = read_dataset(tree(tmp_path, f"{above}a/1.jpg", f"{above}b/1.jpg", "test/1.jpg"))
    assert [sample.label for sample in dataset.samples] == ["a", "b"]
    assert "1 unlabelled photo" in dataset.notes[0]


def test_what_is_left_out_is_noted_and_junk_is_not(tmp_path):
    junk = [".DS_Store", "__MACOSX/a/1.jpg", "train/a/._1.jpg", "train/a/Thumbs.db"]
    tree(tmp_path, "train/a/1.jpg", "val/a/1.jpg", "train/.ipynb_checkpoints/1.jpg", *junk)
    assert read_dataset(tmp_path).notes == ()
    tree(tmp_path, "train/loose.jpg", "train/empty/", "train/a/raw.cr2", "spare/1.jpg")
    dataset = read_dataset(tmp_path)
    assert len(dataset.samples) == 2
    for name in ("train/loose.jpg", "train/empty", "train/a/raw.cr2", "spare"):
        assert name in " ".join(dataset.notes)


def test_both_forms_of_an_accent_are_one_class(tmp_path):
    tree(tmp_path, "train/café/1.jpg", unicodedata.normalize("NFD", "test/café/1.jpg"))
    dataset = read_dataset(tmp_path)
    assert [sample.label for sample in dataset.samples] == ["caf\xe9"] * 2
    assert all((tmp_path / sample.path).exists() for sample in dataset.samples)


def test_links_are_followed_but_never_loop_or_shift_a_label(tmp_path):
    tree(tmp_path, "data/a/1.jpg", "data/b/sub/2.jpg", "store/c/3.jpg", "store/more/4.jpg")
    links = {
        "data/c": "store/c",
        "data/a/more": "store/more",
        "data/a/root": "data",
        "data/a/above": ".",
        "data/a/other": "data/b/sub",
        "data/b/other": "data/a",
        "data/again": "data",
        "data/a/self": "data/a/self",
        "store/more/again": "store/more",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert [row[:2] for row in rows(read_dataset(tmp_path / "data"))] == [
        ("a/1.jpg", "a"),
        ("a/more/4.jpg", "a"),
        ("b/sub/2.jpg", "b"),
        ("c/3.jpg", "c"),
    ]


def test_a_validation_split_linked_to_the_test_split_is_refused(tmp_path):
    tree(tmp_path, "train/a/1.jpg", "test/a/2.jpg")
    (tmp_path / "val").symlink_to("test")
    with pytest.raises(FieldmarkError, match="links to one folder"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ((), "no class folders"),
        (("1.jpg", "2.jpg"), "2 unlabelled photos"),
        (("train/1.jpg", "test/1.jpg"), "no class folders"),
        (("a/train/1.jpg", "a/test/1.jpg", "b/train/1.jpg"), "splits above the classes"),
        (("unzipped/train/a/1.jpg", "unzipped/test/a/1.jpg"), "give that folder"),
        (("a/1.jpg", "b/1.jpg", "test/a/1.jpg"), "a split or a class"),
        (("train/a/1.jpg", "train/b/1.jpg", "spare/1.jpg"), "a split or a class"),
    ],
)
def test_unusable_trees_are_refused(tmp_path, paths, message):
    with pytest.raises(FieldmarkError, match=message):
        read_dataset(tree(tmp_path, *paths))


def test_a_wrong_path_is_refused(tmp_path):
    with pytest.raises(FieldmarkError, match="does not exist"):
        read_dataset(tmp_path / "nowhere")
    with pytest.raises(FieldmarkError, match="unpack an archive"):
        read_dataset(tree(tmp_path, "photos.zip") / "photos.zip")


def test_find_photos(tmp_path):
    tree(tmp_path, "in/b.PNG", "in/a/z.jpg", "in/notes.txt", "in/.hidden.jpg", "scan.dat", "none/")
    (tmp_path / "in/a/loop").symlink_to(tmp_path / "in")
    found = find_photos(tmp_path / name for name in ("scan.dat", "in", "gone.jpg", "none"))
    for name in ("scan.dat", "in/a/z.jpg", "in/b.PNG", "gone.jpg"):
        assert next(found) == tmp_path / name
    with pytest.raises(FieldmarkError, match="holds no photos"):
        next(found)


@pytest.fixture
def cub(tmp_path):
    root = tree(tmp_path / "CUB_200_2011", "images/001.Auk/a.jpg", "images/002.Jay/b.jpg")
    (root / "images.txt").write_text("1 001.Auk/a.jpg\n2 002.Jay/b.jpg\n3 003.Owl/c.jpg\n")
    (root / "classes.txt").write_text("1 001.Auk\n2 002.Jay\n3 003.Owl\n")
    (root / "image_class_labels.txt").write_text("3 3\n2 2\n1 1\n\n")
    (root / "train_test_split.txt").write_text("2 0\r\n1 1\r\n3 1\r\n")
    return root


def test_cub_joins_on_ids_and_says_what_is_absent(cub):
    dataset = read_dataset(cub.parent)
    assert dataset == read_dataset(cub)
    assert dataset.layout == "cub"
    assert rows(dataset) == [
        ("images/001.Auk/a.jpg", "001.Auk", "train"),
        ("images/002.Jay/b.jpg", "002.Jay", "test"),
    ]
    assert "2 of 200 classes" in dataset.notes[0]
    assert "003.Owl/c.jpg" in dataset.notes[1]


def test_cub_with_a_broken_list_is_refused(cub):
    (cub / "train_test_split.txt").write_text("1 1\n3 1\n")
    with pytest.raises(FieldmarkError, match=r"train_test_split\.txt .* id 2"):
        read_dataset(cub)
    (cub / "classes.txt").unlink()
    with pytest.raises(FieldmarkError, match=r"lacks classes\.txt"):
        read_dataset(cub)


@pytest.mark.parametrize(
    ("name", "layout", "classes", "train", "test"),
    [
        ("birds", "cub", 50, 1500, 1389),
        ("cars", "table", 27, 568, 552),
        ("aircraft", "class folders", 20, 1331, 669),
    ],
)
def test_public_sets(public_data, name, layout, classes, train, test):
    dataset = read_dataset(public_data / name)
    splits = [sample.split for sample in dataset.samples]
    assert (dataset.layout, splits.count("train"), splits.count("test")) == (layout, train, test)
    assert len({sample.label for sample in dataset.samples}) == classes
