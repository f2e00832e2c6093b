import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from fieldmark.data.class_list import read_class_list, readable_name
from fieldmark.data.names import normalise_label
from fieldmark.data.splits import MAX_CLASSES
from fieldmark.errors import FieldmarkError

NAMES = ["rook", "Audi A5 Coupe, 2012", "Grünfink; male"]
DESCRIBED = [("BLJA", "Blue jay, adult"), ("rook", "rook")]


@pytest.fixture
def read(tmp_path):
    def read(content, suffix=".csv"):
        path = tmp_path / f"classes{suffix}"
        if isinstance(content, dict):
            book = Workbook()
            for title, rows in content.items():
                sheet = book.create_sheet(title)
                for row in rows:
                    sheet.append(row)
            book.save(path := path.with_suffix(".xlsx"))
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_class_list(path).items())

    return read


@pytest.mark.parametrize(
    ("content", "suffix"),
    [
        ("\n".join(NAMES), ".txt"),
        ("\n".join(NAMES * 2), ""),
        ("\r\n\r\n".join(NAMES).encode("utf-8-sig"), ".txt"),
        ("\r".join(NAMES).encode("utf-16"), ".txt"),
        (" rook\t\nAudi\xa0A5  Coupe, 2012\nGru\u0308nfink; male\u200b\n", ".txt"),
        ("\n".join(["", "Class", *NAMES]), ".txt"),
        ("\n".join(["# Things", "", *NAMES]), ".txt"),
        ("\n".join(["Seen in 2024:", *NAMES]), ".txt"),
        ("\n".join(["Things", "======", *NAMES]), ".txt"),
        ("\n".join(["label", "", *NAMES]), ".txt"),
        ("\n".join(["label", *NAMES]), ".csv"),
        ('rook,,\n,,\n"Audi A5 Coupe, 2012",,\n"Grünfink; male",,', ".csv"),
        ("\n".join(["id\tspecies", *(f"7\t{name}" for name in NAMES)]), ".txt"),
        ({"a": [[name] for name in NAMES]}, ""),
        ({"notes": [["2024"]], "a": [[name] for name in ["Label", *NAMES]]}, ""),
    ],
)
def test_names_are_read_however_they_are_saved(read, content, suffix):
    assert read(content, suffix) == [(name, name) for name in NAMES]


@pytest.mark.parametrize("suffix", [".csv", ".txt"])
@pytest.mark.parametrize(
    "content",
    [
        'label,description\nBLJA,"Blue jay, adult"\nrook',
        "Birds, by class\n\nn;DESCRIPTION;Label\n1;Blue jay, adult;BLJA\n;;\n2;;rook\nend;;",
        "label\tdescription\r\nBLJA\tBlue jay, adult\r\nrook\t\r\n".encode("utf-16"),
        "Name, Latin;label;description\nx;BLJA;Blue jay, adult\ny;rook;",
        '```csv\nlabel,description\nBLJA,"Blue jay, adult"\nrook,\n```',
        "name|description\nBLJA|\nrook|\nname|description\n" + "BLJA|Blue jay, adult\n" * 2,
        {"notes": [["x"]], "a": [["Birds"], [], ["Class", "Description"], DESCRIBED[0], ["rook"]]},
    ],
)
def test_a_table_gives_descriptions(read, content, suffix):
    assert read(content, suffix) == DESCRIBED


@pytest.mark.parametrize(
    "names", [["jay"], ["Target", "species"], ["Target, 2012", "Category, other"], ['12" record']]
)
def test_unusual_names_are_classes(read, names):
    assert read("\n".join(names), ".txt") == [(name, name) for name in names]


def test_a_name_in_a_csv_list_is_not_taken_for_the_header(read):
    assert list(dict(read("label\njay\nCategory, other"))) == ["jay", "Category, other"]
    assert list(dict(read("jay,\nspecies,\nrook,"))) == ["jay", "species", "rook"]


def test_a_class_may_be_called_label_below_a_header(read):
    assert read("label\ncap\nlabel", ".txt") == [("cap", "cap"), ("label", "label")]


@pytest.mark.parametrize(
    ("content", "suffix", "message"),
    [
        (" \n", ".txt", "lists no classes"),
        ("label,description\n", ".csv", "lists no classes"),
        ({}, "", "lists no classes"),
        (b"\xff\xd8\xff\xe0\x00\x10JFIF", ".jpg", "not UTF-8"),
        (bytes(100), ".txt", "binary"),
        ("Grünfink".encode("cp1252"), ".txt", "not UTF-8"),
        ('["jay", "rook"]', ".json", "not a plain text file"),
        ("label,description\n,a bird", ".csv", "line 2.*has no label"),
        ("label,description\na,x\nb,y\na,z", ".csv", "lines 2 and 4.*'x' and 'z'"),
        ("label,description\na,x, y", ".csv", "line 2: more cells"),
        ('label,description\na,"x\nb,y', ".csv", "line 2: the quotes"),
        ('label\n"Blue\njay"', ".csv", "line 2: a quote is not closed"),
        ("class,species\nAves,jay", ".csv", "'class' or 'species'"),
        ("BLJA,Blue jay", ".csv", "line 1.*no header"),
        ("BLJA\tBlue jay", ".txt", "line 1.*no header"),
        ({"a": [["BLJA", "Blue jay"]]}, "", "line 1.*no header"),
        ("Birds\nlabel\njay", ".txt", "line 2.*a header or a class"),
        ("Birds\n\njay\nrook\nowl", ".txt", "line 1: 'Birds' could be a title or a class"),
        ("Species list\njay\nrook", ".txt", "line 1.*a title or a class"),
        ("Crows:\njay\nOwls:\nbarn owl", ".txt", "line 1.*a title or a class"),
        ({"a": [["Birds"], ["2024"], [], ["a"], ["b"], ["c"]]}, "", "line 1.*a title or a class"),
        ({"a": [["jay"]], "b": [["rook"]]}, "", "'a' or 'b'"),
        ({"a": [["label", "description"], ["jay", "#N/A"]]}, "", "line 2.*#N/A"),
    ],
)
def test_an_unusable_file_is_named_with_the_cause(read, content, suffix, message):
    with pytest.raises(FieldmarkError, match=f"classes.*{message}"):
        read(content, suffix)


def test_a_path_that_is_no_file_is_refused(tmp_path):
    with pytest.raises(FieldmarkError, match="is a folder"):
        read_class_list(tmp_path)
    with pytest.raises(FieldmarkError, match="does not exist"):
        read_class_list(tmp_path / "absent.txt")


def test_the_number_of_classes_is_limited(read):
    names = "".join(f"{i}\n" for i in range(MAX_CLASSES))
    assert len(read(names + "0")) == MAX_CLASSES
    with pytest.raises(FieldmarkError, match="more than 20,000 classes"):
        read(names + "jay")


CELLS = st.text("abé1 ,;|\"'\t\n", min_size=1).map(normalise_label).filter(bool)


@given(st.dictionaries(CELLS, CELLS, min_size=1), st.sampled_from(",;\t"))
def test_a_written_table_reads_back(tmp_path_factory, classes, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("label", "description"), *classes.items()])
    path = tmp_path_factory.mktemp("list") / "classes.csv"
    path.write_bytes(text.getvalue().encode())
    assert list(read_class_list(path).items()) == list(classes.items())


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("001.Black_footed_Albatross", "Black footed Albatross"),
        ("200.Common_Yellowthroat", "Common Yellowthroat"),
        ("3. Élan", "Élan"),
        ("03-rook", "rook"),
        ("012_BlueJay", "Blue Jay"),
        ("greatGreyOwl", "great Grey Owl"),
        ("1_euro", "1 euro"),
        ("50_cent", "50 cent"),
        ("0.05_euro", "0.05 euro"),
    ],
)
def test_a_label_becomes_words(label, expected):
    assert readable_name(label) == expected


@pytest.mark.parametrize(
    "label",
    ["737-800", "3 Series", "1.8T", "007", "01-02", "McLaren", "MacBook", "BMW", "iPhone", "_"],
)
def test_a_name_keeps_what_belongs_to_it(label):
    assert readable_name(label) == label


@given(st.text("01._- aBcé"))
def test_a_readable_name_keeps_every_letter_and_is_never_blank(label):
    name = readable_name(label)
    assert name.strip()
    if label.strip():
        assert list(filter(str.isalpha, name)) == list(filter(str.isalpha, label))
