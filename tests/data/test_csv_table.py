import openpyxl
import pytest

from cdfsl_jax import InputError
from tests.data.spreadsheets import VARIANTS, save
from tests.helpers import contents, load, touch

PATHS = ("img/cat/1.jpg", "img/cat/é, (2).JPG", "img/dog/1.jpg")
LABELS = ("cat; grey", "cat; grey", "dog")


@pytest.fixture
def root(tmp_path):
    touch(tmp_path / "data", [*PATHS, "img/fox/1.jpg", "img/fox/7.jpg"])
    return tmp_path / "data"


def rows(paths=PATHS):
    return [["path", "label"], *map(list, zip(paths, LABELS, strict=True))]


def assert_is_clean(dataset):
    assert (dataset.ids, tuple(dataset.class_names[label] for label in dataset.labels)) == (PATHS, LABELS)


@pytest.mark.parametrize("variant", VARIANTS)
def test_tables_as_spreadsheets_save_them(root, variant):
    assert_is_clean(load("csv", save(root / "labels.csv", rows(), variant)))


@pytest.mark.parametrize(
    "spell",
    [
        lambda path, root: path.replace("/", "\\"),
        lambda path, root: "C:\\Users\\me\\" + path.replace("/", "\\").upper(),
        lambda path, root: f"/elsewhere/{path}",
        lambda path, root: f"./{path}",
        lambda path, root: f"{root}/{path}",
        lambda path, root: path.removeprefix("img/")[:-4],
        lambda path, root: path.replace("é", "e\u0301"),
    ],
)
def test_ways_to_write_a_path(root, spell):
    save(root / "labels.csv", rows([spell(path, root) for path in PATHS]))
    assert_is_clean(load("csv", root))


def test_a_table_apart_from_its_images(root, tmp_path):
    assert_is_clean(load("csv", root, table=save(tmp_path / "tables/mine.csv", rows())))


@pytest.mark.parametrize("prefix", ["", "/elsewhere/"])
def test_a_missing_image_is_never_taken_from_another_split(tmp_path, prefix):
    touch(tmp_path, ["train/cat/1.jpg", "train/cat/2.jpg", "test/cat/1.jpg"])
    save(tmp_path / "labels.csv", [["path", "label"], *([f"{prefix}test/cat/{i}.jpg", "cat"] for i in (1, 2))])
    with pytest.raises(InputError, match=f"not under .*: {prefix}test/cat/2.jpg\\. "):
        load("csv", tmp_path)


def test_a_root_above_the_table(root, tmp_path):
    save(root / "labels.csv", rows())
    assert load("csv", tmp_path).ids == tuple(f"data/{path}" for path in PATHS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("img/cat/1.jpg,cat", "no header row with the columns path, label"),
        ("path,label", "no rows"),
        ("file,image,label\na,b,c", "path could be any of file, image"),
        ("path,label\nimg/cat/1.jpg,", "Line 2 .* has no label"),
        ("path,label\nimg/cat/1.jpg,cat\nimg/cat/1.jpg,dog", "Line 3 .* an earlier line has 'cat'"),
        ("path,label\nimg/cat/1.jpg,cat\nimg/dog/1.jpg,Cat", "'Cat' and 'cat'"),
        ("path,label\nimg/cat/1.jpg,cat\nimg/dog/1.jpg,cat.", "'cat' and 'cat.'"),
        ("path,label\nimg/cat/1.jpg,cat, grey", "Line 2 .* more cells"),
        ("path,label,\nimg/cat/1.jpg,cat, grey", "Line 2 .* more cells"),
        ('path,label\nimg/cat/1.jpg,"cat\nimg/dog/1.jpg,dog', "stray quote"),
        ('path,label,note\nimg/cat/1.jpg,cat,"big\nimg/dog/1.jpg,dog,', "stray quote"),
        ("path,label\nimg/cat/7.jpg,cat", "not under .*: img/cat/7.jpg"),
        ("path,label\n1.jpg,cat", "could be any of img/cat/1.jpg, img/dog/1.jpg"),
        ("path,label\n/a/cat/1.jpg,cat\n/b/cat/1.jpg,dog", "both match img/cat/1.jpg"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(root, text, message):
    (root / "labels.csv").write_text(text + "\n")
    with pytest.raises(InputError, match=message):
        load("csv", root)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_excels_encodings_are_read_and_named(root, encoding, caplog):
    (root / "labels.csv").write_text("path,label\nimg/cat/1.jpg,café\n", encoding)
    assert load("csv", root).class_names == ("café",)
    assert f"is read as {encoding.replace('cp', 'windows-')}" in caplog.text


def test_a_workbook_with_a_title_numbers_and_other_sheets(root):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Labels")
    for row in (["My photos"], [], [None, "Image", "Class"], [None, "img/cat/1.jpg", 7]):
        sheet.append(row)
    sheet["XFD900"].number_format = "0.0"
    book.save(root / "labels.xlsx")
    assert contents(load("csv", root / "labels.xlsx")) == [("7", ["1.jpg"])]
    book.copy_worksheet(sheet)
    book.save(root / "labels.xlsx")
    with pytest.raises(InputError, match="each of the sheets Labels, Labels Copy"):
        load("csv", root / "labels.xlsx")
