"""Tables in workbooks, in JSON Lines and between spaces."""

import json

import pytest

from eqtrain import InputError
from eqtrain.data import open_images
from eqtrain.data.formats import delimited
from tests.data.reading import shades

ROWS = [["file", "age"], ["a.png", 1.125], ["007.png", 20], ["é.png", -3.25]]


@pytest.fixture
def load(make_images):
    root = make_images("a.png", "007.png", "é.png", "my pic.png")

    def load(name, text=None, **options):
        if text is not None:
            (root / name).write_text(text, encoding="utf-8")
        source = open_images(root / name, **{"target_column": "age"} | options).train
        return shades(source), None if source.targets is None else source.targets.tolist()

    return load


EXPECTED = [0, 1, 2], [1.125, 20, -3.25]
JSON_LINES = "".join(json.dumps(dict(zip(ROWS[0], row, strict=True))) + "\n" for row in ROWS[1:])


@pytest.mark.parametrize(
    "name, text",
    [
        ("t.txt", "file age\na.png 1.125\n007.png 20\né.png -3.25\n"),
        ("t.txt", '  file    age \r\n\r\n "a.png"  1.125\r\n007.png\t20\r\né.png   -3.25 \r\n'),
        ("t.txt", "file age\na.png 1,125\n007.png 20\né.png -3,25\n"),
        ("t.txt", "3\nBald age \na.png -1  1.125\n007.png  1 20\né.png 1 -3.25\n"),
        ("t.csv", "id age\na 1.125\n007 20\né -3.25\n"),
        ("t.jsonl", JSON_LINES),
        ("t.ndjson", "\ufeff" + JSON_LINES.replace("}\n", ', "box": {"x": [1]}}\r\n\n', 1)),
        ("t.csv", "A note\n" * 100 + "file,age\na.png,1.125\n007.png,20\né.png,-3.25"),
    ],
)
def test_every_format_gives_the_same(name, text, load):
    assert load(name, text) == EXPECTED


def test_a_single_column_may_hold_spaces(load):
    assert load("t.txt", "Image Index\nmy pic.png\n", target_column=None) == ([3], None)


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("t.txt", "file n age\na.png 1 2\n007.png 3\n", "Row 3 .* between spaces"),
        ("t.jsonl", JSON_LINES + "\n{'file': 1}", "Line 5 .* no JSON object"),
        ("t.jsonl", "[" * 100_000, "Line 1 .* no JSON object"),
        ("t.jsonl", '{"age": 1, "age": 2}', "'age' stands twice"),
        ("t.jsonl", JSON_LINES + '\n{"file": "my pic.png"}', "row 5: age is missing"),
        ("t.jsonl", "\n", "is empty"),
    ],
    ids=range(6),
)
def test_refusals(name, text, message, load):
    with pytest.raises(InputError, match=message):
        load(name, text)


@pytest.mark.parametrize("target_column", [None, "age"])
@pytest.mark.parametrize("note", ["A note", "Note,one", "Image list"])
def test_a_header_past_the_limit(note, target_column, load):
    with pytest.raises(InputError, match="row 151, but the limit is 100 rows"):
        load("t.csv", f"{note}\n" * 150 + "file,n,age\na.png,0,1\n", target_column=target_column)


def test_sparse_json_lines_are_limited(load, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_TABLE_BYTES", 2000)
    with pytest.raises(InputError, match="limit of 2,000 bytes"):
        load("t.jsonl", "".join(f'{{"{n}": 1}}\n' for n in range(100)))


def test_workbooks(load, tmp_path, monkeypatch):
    openpyxl = pytest.importorskip("openpyxl")
    book = openpyxl.Workbook()
    book.active.append(["Notes on this study"])
    sheet = book.create_sheet("Ages")
    for row in ["A title"], [], *ROWS:
        sheet.append(row)
    sheet["A5"], sheet["D4"] = 7, "a remark"
    sheet["A5"].number_format = "000"
    book.save(tmp_path / "t.xlsx")
    assert load("t.xlsx") == load("t.xlsx", decimal=",") == load("") == EXPECTED

    sheet["B4"], sheet["B6"] = "1.125", 3  # As text, this may be 1125.
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="decimals or thousands"):
        load("t.xlsx")
    sheet["B4"], sheet["B6"] = 1, "=1+1"  # No program has computed this.
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="row 6: age is missing"):
        load("t.xlsx")
    book.copy_worksheet(sheet)
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match=r"Several sheets .* 'Ages', 'Ages Copy'"):
        load("t.xlsx")
    with pytest.raises(InputError, match="Could not read the workbook"):
        load("damaged.xlsx", "PK\3\4")
    monkeypatch.setattr(delimited, "MAX_TABLE_BYTES", (tmp_path / "t.xlsx").stat().st_size)
    with pytest.raises(InputError, match="over the limit"):
        load("t.xlsx")
