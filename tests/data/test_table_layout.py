import unicodedata

import pytest
from openpyxl import Workbook

from fieldmark.data.dataset import Sample
from fieldmark.data.layouts import read_dataset, workbook
from fieldmark.errors import FieldmarkError

CLEAN = (Sample("img/a.jpg", "Grey moth"), Sample("img/b.JPG", "café", "test"))


@pytest.fixture
def read(tmp_path):
    (tmp_path / "img").mkdir()
    for sample in CLEAN:
        (tmp_path / sample.path).touch()

    def read(text, encoding="utf-8", **columns):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return read_dataset(tmp_path, **columns)

    return read


def table(header="image,label,split", a="img/a.jpg", b="img/b.JPG"):
    return f"{header}\n{b},café,test\n{a},Grey moth,train\n"


@pytest.mark.parametrize(
    "text",
    [
        table(),
        table().replace(",", ";"),
        table().replace(",", "\t"),
        table().replace(",", " , ").replace("Grey ", "Grey\xa0 "),
        table().replace(",", ";").replace("café", '"café"'),
        table().replace("\n", "\r"),
        table().replace("\n", ",,\r\n,,,,\r\n"),
        table().replace("train", "").replace("test", "TEST"),
        "\ufeff" + table(),
        table().replace("moth", "moth\0"),
        "Moths, 2024; by site\nLabel\n\n" + table(),
        unicodedata.normalize("NFD", table()),
        table("File Name,SPECIES,Set"),
        table(a=r".\IMG\a.JPG", b=r"img\b.jpg"),
        table(a=r"C:\Users\Ana\moths\img\a.jpg", b=r"C:\Users\Ana\moths\img\b.JPG"),
        table("id,class,split", a="img/a", b="img/b"),
        table("image_id,dx,split", a="a", b="b"),
        table() + "./img/a.jpg,Grey moth,train\n",
    ],
)
def test_tables_as_people_save_them(read, text):
    dataset = read(text)
    assert (dataset.layout, dataset.samples) == ("table", CLEAN)


@pytest.mark.parametrize("label", ["NA", "007", "1.0", "None", "F/A-18", "a;b"])
def test_labels_stay_as_typed(read, label):
    assert read(f"image,label\nimg/a.jpg,{label}\n").samples == (Sample("img/a.jpg", label),)


def test_groups_and_absolute_paths(read, tmp_path):
    dataset = read(f"image,label,Lesion ID\n{tmp_path}/img/a.jpg,x,7\nimg/b.JPG,x,\n")
    assert dataset.samples == (
        Sample(f"{tmp_path}/img/a.jpg", "x", group="7"),
        Sample("img/b.JPG", "x"),
    )


def test_notes_name_what_was_not_used(read):
    notes = " ".join(read("id,photo,label,species\n1,img/a.jpg,x,y\n").notes)
    assert "'photo' as image" in notes
    assert "not used: id, species" in notes
    assert "does not list: img/b.JPG" in notes


def test_labels_that_differ_in_case_are_noted(read):
    assert "'Jay' / 'jay'" in read("image,label\nimg/a.jpg,jay\nimg/b.JPG,Jay\n").notes[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (",x,train", "No image: line 4"),
        ("img/b.JPG,x,spare", r"Unknown split: line 4 \('spare'\)"),
        ("img/b.JPG,x,not test", r"Unknown split: line 4 \('not test'\)"),
        ("img/b.JPG,x,", "Unknown split: line 4"),
        ("img/c.jpg,x,train", r"No such file: line 4 \(img/c.jpg\)"),
        ("elsewhere/b.JPG,x,train", "No such file: line 4"),
        ("img/a,y,train", "two labels: lines 2 and 4"),
        ("img/../img/a.jpg,x,test", "two splits: lines 2 and 4"),
        ("img/b.JPG,moth, grey,train", "More cells than the header has: line 4"),
        ('img/b.JPG,"x,train\nimg/a.jpg,x,train', "line 4: the quotes"),
    ],
)
def test_a_bad_row_is_named_by_line(read, row, message):
    with pytest.raises(FieldmarkError, match=message):
        read(f"image,label,split\nimg/a.jpg,x,train\n\n{row}\n")


@pytest.mark.parametrize("row", ["img/b.JPG, ,train", "img/b.JPG", "img/b.JPG,,spare"])
def test_a_blank_label_is_an_unlabelled_photo(read, row):
    dataset = read(f"image,label,split\nimg/a.jpg,x,train\n\n{row}\nimg/a.jpg,,\n")
    assert dataset.samples == (Sample("img/a.jpg", "x"),)
    assert dataset.notes == ("Left out 1 unlabelled photo: line 4 (img/b.JPG).",)


def test_an_id_that_fits_two_files_is_refused(read, tmp_path):
    (tmp_path / "img/a.png").touch()
    with pytest.raises(FieldmarkError, match=r"img/a\.jpg or img/a\.png"):
        read("image,label\nimg/a,x\n")


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (table(), "cp1252", "CSV UTF-8"),
        (table(), "utf-16", "CSV UTF-8"),
        ("", "utf-8", "no readable rows"),
        ("image,label\n", "utf-8", "no rows below"),
        ("image,label\nimg/a.jpg,\n", "utf-8", "no labelled photo.*1 unlabelled photo"),
        ("img/a.jpg,x\n", "utf-8", "needs a header row"),
        ("image;Art\nimg/a.jpg;x\n", "utf-8", "'image', 'Art'.*--set label_column=NAME"),
        ("image,label,Label\nimg/a.jpg,x,y\n", "utf-8", "'label' or 'Label'"),
    ],
)
def test_unusable_tables_are_refused(read, text, encoding, message):
    with pytest.raises(FieldmarkError, match=message):
        read(text, encoding)


def test_named_columns_settle_ambiguity(read):
    text = "photo,file,species,class,group\nimg/a.jpg,img/b.JPG,jay,Aves,crows\n"
    with pytest.raises(FieldmarkError, match=r"'photo' or 'file'.*--set image_column=NAME"):
        read(text)
    assert read(text, image_column="FILE", label_column="group").samples == (
        Sample("img/b.JPG", "crows"),
    )
    with pytest.raises(FieldmarkError, match="no 'genus' column"):
        read(text, image_column="file", label_column="genus")


def test_a_workbook_gives_what_its_cells_show(tmp_path):
    book = Workbook()
    book.active.append(["About these photos"])
    sheet = book.create_sheet("Photos")
    sheet.append(["Survey"])
    sheet.append([])
    sheet.append(["Image", "Label"])
    cells = [(7, "000"), (1, "0.0"), (12, "General"), ("NA", "General"), (1.25, "0.0")]
    for number, (value, number_format) in enumerate(cells):
        (tmp_path / f"{number}.jpg").touch()
        sheet.append([number, value])
        sheet.cell(sheet.max_row, 2).number_format = number_format
    book.save(tmp_path / "survey.xlsx")
    dataset = read_dataset(tmp_path / "survey.xlsx")
    assert [sample.label for sample in dataset.samples] == ["007", "1.0", "12", "NA", "1.25"]

    sheet["B5"] = "#N/A"
    book.save(tmp_path / "survey.xlsx")
    with pytest.raises(FieldmarkError, match="for the label, split or group: line 5"):
        read_dataset(tmp_path / "survey.xlsx")


def test_a_damaged_workbook_is_refused(tmp_path):
    (tmp_path / "labels.xlsx").write_text("image,label\n")
    with pytest.raises(FieldmarkError, match="not a readable workbook"):
        read_dataset(tmp_path)


@pytest.fixture
def merged(tmp_path):
    def merged(rows, *ranges):
        book = Workbook()
        for row in [["Survey"], ["image", "label", "split", "group", "remarks"], *rows]:
            book.active.append(row)
        for cells in ("A1:E1", *ranges):
            book.active.merge_cells(cells)
        book.save(tmp_path / "labels.xlsx")
        for name in "abcd":
            (tmp_path / f"{name}.jpg").touch()
        return read_dataset(tmp_path).samples

    return merged


def test_merged_cells_count_for_each_of_their_rows(merged):
    rows = [["a", "x", None, "g"], ["b", "x", "test", "h"], [], ["c", "x", "test", "h"], ["d", "y"]]
    clean = merged(rows)
    assert clean[2] == Sample("c.jpg", "x", "test", "h")
    assert merged(rows, "B3:B6", "C4:C6", "D4:E6", "C7:D7") == clean


@pytest.mark.parametrize("cells", [["#N/A", "g"], ["test", "#REF!"]])
def test_an_error_cell_is_not_an_empty_split_or_group(merged, cells):
    with pytest.raises(FieldmarkError, match=r"split or group: line 4 \(b\)"):
        merged([["a", "x", None, None, "#N/A"], ["b", "x", *cells]])


def test_formulas_that_were_never_worked_out_get_a_note(merged, tmp_path):
    merged([["a", "x", "test", "=A3"], ["b", "x", "train", "=A4"]])
    (note,) = (note for note in read_dataset(tmp_path).notes if "formulas" in note)
    assert note.startswith("The group column is empty")


def test_a_header_merged_downwards_is_no_row(merged):
    samples = merged([[], ["a", "x"]], "A2:A3", "B2:B3")
    assert samples == (Sample("a.jpg", "x"),)


@pytest.mark.parametrize("cells", ["A3:B3", "B3:C4", "C3:D3"])
def test_cells_merged_into_a_used_column_are_refused(merged, cells):
    with pytest.raises(FieldmarkError, match=f"merged cells {cells} .*Unmerge"):
        merged([["a", "x", "test", "g"], ["b", "x", "test", "g"]], cells)


def test_merged_cells_belong_to_their_own_sheet_and_may_reach_its_last_row(tmp_path):
    book = Workbook()
    book.active.merge_cells("A2:C3")
    sheet = book.create_sheet("Photos")
    for row in (["image", "label"], ["a", "x"], ["b"]):
        sheet.append(row)
        (tmp_path / f"{row[0]}.jpg").touch()
    sheet.merged_cells.add("B2:B1048576")
    book.save(tmp_path / "labels.xlsx")
    assert read_dataset(tmp_path).samples == (Sample("a.jpg", "x"), Sample("b.jpg", "x"))


def test_too_many_merged_cells_are_refused(merged, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_LINES", 1)
    with pytest.raises(FieldmarkError, match="more than 1 merged cells"):
        merged([["a", "x"], ["b"]], "B3:B4")
