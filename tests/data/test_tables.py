import csv
import gzip
import io
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from eqtrain import EqtrainWarning, InputError
from eqtrain.data import open_images, split, write_csv
from eqtrain.data.formats import delimited
from eqtrain.data.images.interpreting import read_parts
from eqtrain.data.images.readers.tables import Table
from eqtrain.data.options import Options
from tests.data.reading import column, shades

CLEAN = "file,age\na.png,1.5\nb.png,20\né.png,-3.25\n"


@pytest.fixture
def load(make_images):
    root = make_images("x/a.png", "x/deep/b.png", "y/é.png")

    def load(content, name="table.csv", **options):
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return open_images(root / name, **{"target_column": "age"} | options)

    return load


def with_ages(ages, delimiter=";"):
    rows = zip(["file", "a.png", "b.png", "é.png"], ["age", *ages], strict=False)
    return "".join(f'{file}{delimiter}"{age}"\n' for file, age in rows)


FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".5", ",5").replace(".25", ",25"),
    "quoted decimal commas": with_ages(["1,5", "20", "-3,25"], ","),
    "utf-8 with a mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed": CLEAN.replace("é", "e\u0301"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "titles": '"Ages" of 2024; all\nAge,\nExported by,me,today\n\n' + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n,\n \n"),
    "spaces and case": CLEAN.replace("file,age", " FILE,Age\xa0").replace(",", " , "),
    "spaces around quotes": CLEAN.replace("a.png,", ' "a.png" , '),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separator in the header": CLEAN.replace("age", "age,"),
    "repeated header": CLEAN.replace("b.png", "file,age\nb.png"),
    "index column": ",file,age\n0,a.png,1.5\n1,b.png,20\n2,é.png,-3.25",
    "notes over lines": 'file,note,age\na.png,"one,\n""two""",1.5\nb.png,,20\né.png,5" tall,-3.25',
    "paths": CLEAN.replace("a.png", "x\\a.png").replace("b.png", "C:/old/x/deep/b.png"),
    "other case, no suffix": CLEAN.replace("a.png", "A.PNG").replace("b.png", "b"),
}


@pytest.mark.parametrize("image_column", [None, "file"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same(form, image_column, load):
    source = load(FORMS[form], image_column=image_column).train
    assert shades(source) == [0, 1, 2]
    assert column(source, "target").tolist() == [1.5, 20, -3.25]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    ages=st.lists(st.integers(-(10**6), 10**6).map(lambda n: n / 4), min_size=3, max_size=3),
    notes=st.lists(st.text(' ,;\t|"\n\raé€1.'), min_size=3, max_size=3),
    order=st.permutations(range(3)),
    delimiter=st.sampled_from(",;\t"),
    decimal=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    titles=st.lists(st.sampled_from([[], ["Study, part 1; final"], ["Date", "today"]]), max_size=3),
    trailing=st.lists(st.just(""), max_size=2),
)
def test_whatever_the_csv_module_writes_is_read_back(
    load, ages, notes, order, delimiter, decimal, encoding, quoting, titles, trailing
):
    texts = [str(age).replace(".", decimal) for age in ages]
    rows = [("File", "AGE ", "note"), *zip(["a.png", "b.png", "é.png"], texts, notes, strict=True)]
    writer = csv.writer(buffer := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows(titles + [[row[i] for i in order] + trailing for row in rows])
    source = load(buffer.getvalue().encode(encoding)).train
    assert (shades(source), source.targets.tolist()) == ([0, 1, 2], ages)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(st.integers(0, len(CLEAN)), st.binary(max_size=4) | st.text(',;"\n\0 .-e').map(str.encode))
def test_damage_gives_data_or_a_message(load, position, junk):
    content = CLEAN.encode()
    try:
        source = load(content[:position] + junk + content[position:]).train
    except InputError as error:
        assert "table.csv" in str(error)
    else:
        assert shades(source) == [0, 1, 2] and np.isfinite(source.targets).all()


@pytest.mark.parametrize(
    "ages, delimiter, options, expected",
    [
        (["058Y", "018M", "001D"], ",", {}, [58, 1.5, 1 / 365.25]),
        (["1.234,5", "1.000", "\N{MINUS SIGN}2"], ";", {}, [1234.5, 1000, -2]),
        (["1,234.5", "1,000", "1e-2"], ",", {}, [1234.5, 1000, 0.01]),
        (["1\xa0234,5", "1'000", "+,5"], ";", {}, [1234.5, 1000, 0.5]),
        (["\uff11\uff0e\uff15"], ",", {}, [1.5]),
        (["1,234", "0,125"], ";", {}, [1.234, 0.125]),
        (["1.234", "5"], ",", {}, [1.234, 5]),
        (["1.234", "5"], ";", {"decimal": ","}, [1234, 5]),
        (["1,234", "5"], ";", {"decimal": ","}, [1.234, 5]),
    ],
)
def test_numbers(ages, delimiter, options, expected, load):
    np.testing.assert_allclose(
        load(with_ages(ages, delimiter), **options).train.targets, expected, rtol=1e-6
    )


@pytest.mark.parametrize(
    "content, message",
    [
        (with_ages(["5", "1,234"]), "1,234 in row 3.*decimals or thousands"),
        (with_ages(["1.234", "5"]), r"1\.234 in row 2.*decimals or thousands"),
        (with_ages(["1.5", "2,5"]), r"mixes.*1\.5 in row 2.*2,5 in row 3"),
        (with_ages(["5M", "1"]), "row 2: age is '5M', which is no number"),
        (with_ages(["inf", "1e99", "1_0"]), "3 of the 3 rows"),
        ("file,age\na.png,1,5\n", "Row 2 .* has 3 cells"),
        ("file,age,\na.png,1,5\n", "Row 2 .* has 3 cells"),
        ('file,age,note\na.png,1,"open\nb.png,2,\n', "Row 2 .*quote"),
        ("file,ages\na.png,1\n", "no column 'age'. Did you mean 'ages'"),
        ("file,Age,AGE\na.png,1,2\n", "2 columns 'age'"),
        ("file,mask,age\na.png,b.png,1\n", "image_column to one of: 'file', 'mask'"),
        ("file,age\ny/a.png,1\n", "row 2: there is no image 'y/a.png'"),
        (CLEAN.replace("20", "2\0"), "zero byte in line 3"),
        (CLEAN.encode("utf-16-be"), "UTF-16 without a byte order mark. Save it as UTF-8"),
        ("file,age\n", "empty below its header"),
        ("\n\n", "is empty"),
        (b"file,age\n\x81\x8d,1", "no text in UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "Could not read"),
    ],
)
def test_ambiguous_or_broken_tables_are_refused(content, message, load):
    with pytest.raises(InputError, match=message) as error:
        load(content)
    assert "table.csv" in str(error.value)


def test_bad_rows_are_reported_by_number_and_skipped_only_on_request(load):
    content = "Title\n\nfile,age\na.png,1\nlost.png,2\n\nb.png\né.png,411\n,3\n"
    report = (
        "(?s)4 of the 5 rows.*row 5: there is no image 'lost.png'.*row 7: age is missing"
        ".*row 8: age is '411', which is outside 0 to 120.*row 9: no image is named"
    )
    with pytest.raises(InputError, match=report):
        load(content, target_range=(0, 120))
    with pytest.warns(EqtrainWarning, match=report):
        assert shades(load(content, target_range=(0, 120), skip_bad_rows=True).train) == [0]
    with pytest.raises(InputError, match="1 of the 1 rows"):
        load("file,age\nlost.png,1", skip_bad_rows=True)


def test_a_name_in_two_folders_is_not_guessed(load, make_images):
    root = make_images("z/other.png", "z/a.png")
    with pytest.raises(InputError, match=r"row 2: 'a\.png' could be any of x/a\.png, z/a\.png"):
        load(CLEAN)
    assert shades(load("file,age\na.png,1", image_folder=root / "z").train) == [1]
    assert shades(load(f"file,age\n{root}/z/a.png,1\nx/a.png,2").train) == [1, 0]


def test_labels_groups_and_splits(load):
    content = "id;Label;patient;split\na;dog;007;train\nb;cat;7;Train\né;dog;8;val\n"
    data = load(content, target_column=None, group_column="Patient")
    assert (shades(data.train), shades(data.valid)) == ([0, 1], [2])
    assert (data.train.labels.tolist(), data.valid.labels.tolist()) == ([1, 0], [1])
    assert data.valid.classes == ("cat", "dog") and len(set(data.train.groups)) == 1
    assert shades(pickle.loads(pickle.dumps(data.train))) == [0, 1]
    with pytest.raises(InputError, match="row 3: Label is missing"):
        load(content.replace("cat", ""), target_column=None)
    with pytest.raises(InputError, match=r"Row 4 .* the split 'vl'"):
        load(content.replace("val", "vl"), target_column=None)


def test_doubts_are_reported(load):
    with pytest.warns(EqtrainWarning, match=r"a\.png \(rows 2 and 5\)"):
        load(CLEAN + "a.png,7\n")
    with pytest.raises(InputError, match="or of its groups"):
        load("file,age,who,split\na,1,ann,train\nb,2,Ann,test", group_column="who")


def test_spellings_of_one_class_are_one_but_symbols_keep_their_case(load):
    for cells, classes in (
        [("cat", "Cat."), ("cat",)],
        [("cat", "\uff43at"), ("cat",)],
        [("a", "A"), ("A", "a")],
    ):
        table = "file,label\na.png,{}\nb.png,{}".format(*cells)
        found = load(table, target_column=None)
        assert getattr(found, "train", found).classes == classes


def test_other_refusals(load, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="no header"):
        load("a.png,1\nb.png,2\n", target_column=None)
    with pytest.raises(InputError, match="Save its sheet as CSV"):
        load(b"PK\3\4", name="table.xls")
    monkeypatch.setattr(delimited, "MAX_TABLE_BYTES", 500)
    for content in CLEAN * 100, gzip.compress(CLEAN.encode() * 100):
        with pytest.raises(InputError, match="limit of 500 bytes"):
            load(content)


def test_the_early_nih_layout(make_images):
    root = make_images(
        "images_001/images/00000001_000.png",
        "images_001/images/00000001_001.png",
        "images_002/images/00000002_000.png",
    )
    (root / "Data_Entry_2017.csv").write_bytes(
        b"Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,"
        b"View Position,OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y],\r\n"
        b"00000001_000.png,Mass,000,00000001,058Y,M,PA,2000,2500,0.143,0.143\r\n"
        b"00000001_001.png,Mass|Edema,001,00000001,059Y,M,PA,2000,2500,0.143,0.143\r\n"
        b"00000002_000.png,No Finding,000,00000002,018M,F,AP,2000,2500,0.168,0.168\r\n"
    )
    source = open_images(root, target_column="Patient Age", group_column="Patient ID").train
    assert source.targets.tolist() == [58, 59, 1.5]
    assert sorted(map(shades, split(source, 0.3))) == [[0, 1], [2]]


@pytest.mark.skipif(
    not os.environ.get("EQTRAIN_NIH_TABLE"),
    reason="EQTRAIN_NIH_TABLE does not name a copy of Data_Entry_2017_v2020.csv",
)
def test_the_real_nih_table(tmp_path):
    options = Options(target_column="Patient Age", group_column="Patient ID", image_folder=tmp_path)
    (read,) = read_parts({"train": Table(Path(os.environ["EQTRAIN_NIH_TABLE"]), options)}, options)
    ages, patients = read.annotations.found["targets"], read.annotations.found["groups"]
    assert (len(ages), ages.min(), ages.max(), len(set(patients))) == (112_120, 0, 95, 30_805)
    assert (ages.mean(), ages.std()) == pytest.approx((46.63, 16.60), abs=0.01)
    rest, held_out = (set(patients[part.indices]) for part in split(ages, 0.1, groups=patients))
    assert not rest & held_out


def test_written_text_stays_text_and_comes_back(tmp_path):
    risky = ["=1+1", "+49 30", "-a", "@cell", " =A1", "007", "1e5", "1.50", "3-4", "SEPT2", "'=x"]
    plain = ["cat", "7", "007.png", "'s Hertogenbosch", 'a,"b"\nc', "猫"]
    write_csv(path := tmp_path / "new/a.csv", ["text", "value"], [(x, -1.5) for x in risky + plain])
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    with path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert rows == [[text, "-1.5"] for text in [f"'{x}" for x in risky] + plain]
    table = delimited.read_table(path, header, lambda *_: False)
    assert [delimited.clean(cells[0]) for _, cells in table.rows()] == risky + plain


def test_write_csv_keeps_numbers_and_spoils_nothing(tmp_path):
    write_csv(path := tmp_path / "a.csv", "abc", [(np.float32(0.1), np.float64(-2), None)])
    with pytest.raises(InputError, match=r"Row 2 .* 1 values"):
        write_csv(path, "abc", [[1]])
    assert path.read_bytes() == b"a,b,c\r\n0.1,-2.0,\r\n"
