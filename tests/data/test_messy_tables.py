"""A table as people save it gives the clean file's rows, or an error that points at the cause."""

import io
import warnings
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nucfl import data
from nucfl.config.data import Data, ReadOptions
from nucfl.data import read_site
from nucfl.data.simulation import read_simulated_data
from nucfl.data.tables import formats, table
from nucfl.errors import InputError

HEADER = "age,blood pressure,city,label\n"
BODY = "63,120.5,Zürich,1\n41,,Genève,0\n57,1300.25,Zürich,0\n"
CLEAN = HEADER + BODY
EXPECTED = {"age": [63, 41, 57], "blood_pressure": [120.5, np.nan, 1300.25], "city": [1, 0, 1]}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "site.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_site(path, ReadOptions(**options))

    return read


def assert_clean(dataset):
    values = {column.name: dataset.x[:, i] for i, column in enumerate(dataset.columns)}
    np.testing.assert_equal(values, EXPECTED)
    assert [c.categories for c in dataset.columns if c.categories] == [["genève", "zürich"]]
    assert (dataset.classes, dataset.y.tolist()) == (["0", "1"], [1, 0, 0])


def saved(writer, **options):
    buffer = io.BytesIO()
    getattr(pd.read_csv(io.StringIO(CLEAN)), writer)(buffer, **options)
    return buffer.getvalue()


def workbook(edit):
    book = openpyxl.load_workbook(io.BytesIO(saved("to_excel", index=False)))
    edit(book)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def open_document():
    """The least that calamine opens as an ODS workbook, for which it knows no merged cells."""
    sheet = '<table:table table:name="Sheet1"></table:table>'
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f"<office:spreadsheet>{sheet}</office:spreadsheet>")
    return buffer.getvalue()


SAME = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "German thousands": GERMAN.replace("1300", "1.300"),
    "French thousands": GERMAN.replace("1300", "1\u202f300"),
    "English thousands": CLEAN.replace("1300.25", '"1,300.25"'),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "aligned with spaces": CLEAN.replace(" ", "_").replace(",,", ",?,").replace(",", "   "),
    "sep line": "sep=;\n" + GERMAN,
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows-1252": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "UTF-16, big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "old Mac lines": CLEAN.replace("\n", "\r"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308", 1),
    "upper case": CLEAN.upper(),
    "one value retyped": CLEAN.replace("Zürich", " ZÜRICH.\xa0", 1),
    "full-width digits": CLEAN.replace("63", "\uff16\uff13"),
    "spaces": CLEAN.replace(",", " , "),
    "title": "Export, by label\nLabel,,,\n\n" + CLEAN,
    "empty rows": HEADER + "\n,,,\n" + BODY.replace("\n", "\n \n") + ",,,\n\x1a",
    "header as a comment": "# " + CLEAN,
    "comment": CLEAN + "# end\n",
    "header repeated": CLEAN.replace("57", "\ufeff" + HEADER + "57"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "question mark": CLEAN.replace(",,", ",?,"),
    "NA": CLEAN.replace(",,", ",NA,"),
    "dash": CLEAN.replace(",,", ",-,"),
    "1.0 beside 1": CLEAN.replace("Genève,0", "Genève,0.0").replace("63", "+6.3e1"),
    "column order": saved(
        "to_csv", index=False, columns=["label", "city", "blood pressure", "age"]
    ),
    "quoted": saved("to_csv", index=False, quoting=1),
    "pandas index": saved("to_csv"),
    "xlsx": saved("to_excel", index=False),
    "xlsx, offset": saved("to_excel", index=False, startrow=3, startcol=2),
    "xlsx, cover sheet": workbook(lambda book: book.create_sheet("Read me", 0).append(["Hello"])),
    "xlsx, number as text": workbook(lambda book: book.active.cell(2, 2, "120,5")),
    "parquet": saved("to_parquet"),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_same_as_the_clean_file(read, content):
    assert_clean(read(content))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("words", [("€5", "±"), ("ÄÖÜ", "°C"), ("µg", "Œuf"), ("½", "²\xd7")])
def test_tiny_files_of_symbols_are_decoded_exactly(read, encoding, words):
    text = f"age,city,label\n17,{words[0]}x,0\n18,x{words[1]},1\n"
    found = read(text.encode(encoding), label="city", ignore=["label"]).classes
    assert set(found) == {f"{words[0]}x", f"x{words[1]}"}


def test_a_named_encoding_does_not_spoil_a_unicode_file(read):
    text = "n,label\n1,東京\n2,大阪\n"
    for encoding in ("shift_jis", "utf-8"):
        assert set(read(text.encode(encoding), encoding="Shift-JIS").classes) == {"東京", "大阪"}


@pytest.mark.parametrize("content", [BODY, CLEAN, "Ward 3\n" + GERMAN.partition("\n")[2]])
def test_named_columns_with_or_without_a_header(read, content):
    assert_clean(read(content, columns=HEADER.strip().split(",")))


def test_decimal_commas_are_not_separators_in_a_file_without_a_header(read):
    assert read("1,5;2,5;0\n3,5;4,5;1\n", columns="a,b,label").x.tolist() == [
        [1.5, 2.5],
        [3.5, 4.5],
    ]


def test_declared_missing_values_encoding_and_sheet(read):
    assert_clean(read(CLEAN.replace(",,", ",-9.0,"), missing=[-9]))
    assert_clean(read(CLEAN.replace(",,", ",Refused,"), missing=["refused"]))
    assert_clean(read(GERMAN.replace("\n", "\r\n").encode("cp1252"), encoding="windows-1252"))
    assert_clean(read(CLEAN.encode("mac_roman"), encoding="mac_roman"))
    assert_clean(read(workbook(lambda book: book.copy_worksheet(book.active)), sheet="sheet1"))


REFUSED = [
    (CLEAN.replace("41", "forty"), "row 3, column age: 'forty' is not a number"),
    (CLEAN.replace("41", "inf"), "row 3, column age: 'inf'"),
    (CLEAN.replace("41", "1e99"), "row 3, column age.*past the limit"),
    (CLEAN.replace("Genève", "12"), "row 3, column city: '12' is a number in a column of text"),
    (CLEAN.replace("Genève,0", "Genève,"), "row 3, column label: the empty cell is no label"),
    (CLEAN.replace("Genève,0", "Genève,maybe"), "row 3, column label: 'maybe'"),
    (CLEAN.replace("120.5", "120,5"), "5 values in row 2, but 4 columns"),
    ("ward,n,label\nx,1,1\ny,1,1\nTotal,2,2\n", "row 4, column ward.*row of totals"),
    (CLEAN[:-10], "2 values in row 4"),
    (CLEAN.replace("Genève,0", 'Genève,"0'), "row 3 that is never closed"),
    (CLEAN.replace("age", "City"), "two columns named city"),
    (CLEAN.replace("city", ""), "no name in column 3"),
    (CLEAN.replace("label", "lable"), "no column named label.*Did you mean lable"),
    (BODY, r"data\.columns if there is no header"),
    (GERMAN.replace("120,5", "120.5"), "column blood pressure.*decimal mark"),
    ("n;label\n1,234;a\n2;b\n", r"row 2, column n: '1,234'.*data\.decimal"),
    ("n;label\n1.234;a\n2;b\n", r"row 2, column n: '1.234'.*data\.decimal"),
    ("seen,label\n2024-03-01,a\n2024-03-01,b\n", "row 2, column seen.*date"),
    ("weight,label\n70 kg,a\n70 kg,b\n", "row 2, column weight.*unit"),
    (CLEAN.replace("Gen", "G\0en"), "NUL character in row 3"),
    (b"\xd0\xcf\x11\xe0" + bytes(100), "Save it as CSV"),
    ("n,label\n1,あ、\n2,い\n".encode("shift-jis"), "neither Unicode nor cp1252.*data.encoding"),
    (CLEAN.encode("utf-16-be"), "UTF-16 with no byte-order mark"),
    ("n,label\n1,a\n".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
    (CLEAN.encode() + BODY.encode("cp1252"), "only partly UTF-8"),
    (CLEAN.encode("utf-8-sig") + b"1,2,\xe9,0\n", "only partly UTF-8"),
    (b"PK\x03\x04 and so on", "not an xlsx workbook"),
    (open_document(), "not an xlsx workbook.*save it as xlsx"),
    (b"PAR1 and so on", "not a Parquet file"),
    (HEADER, "no rows"),
    ("", "is empty"),
    (workbook(lambda book: book.copy_worksheet(book.active)), r"several sheets.*data\.sheet"),
    (workbook(lambda book: book.active.cell(2, 1, "=60+3")), "no saved result in cell A2"),
    (workbook(lambda book: book.active.cell(2, 1, "#DIV/0!")), "row 2, column age: '#DIV/0!'"),
    (workbook(lambda book: book.active.cell(10**6, 16000, "x")), "stray values.*row 1000000"),
    (workbook(lambda book: book.active.merge_cells("A2:A3")), "merged cells in rows 2 to 3"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[m for _, m in REFUSED])
def test_refused_with_the_place_and_the_cause(read, content, message):
    with pytest.raises(InputError, match=rf"site\.csv.*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("content", "decimal", "value"),
    [
        ("n;label\n1,234;a\n", ",", 1.234),
        ("n;label\n1,234;a\n", ".", 1234),
        ("n;label\n1,234;a\n0,5;b\n", ".", 1.234),
        ("n;m;label\n1.234;0,5;a\n", None, 1234),
        ("n;m;label\n1,234;0,5;a\n", None, 1.234),
        ("n,label\n1.234,a\n", ",", 1.234),
    ],
)
def test_ambiguous_numbers_follow_column_then_file_then_setting(read, content, decimal, value):
    assert read(content, decimal=decimal).x[0, 0] == np.float32(value)


@pytest.mark.parametrize("writer", ["to_excel", "to_parquet"])
def test_typed_numbers_keep_their_value_beside_german_text(read, writer):
    frame = pd.DataFrame({"typed": [9.171], "text": ["9.171"], "comma": ["0,5"], "label": ["a"]})
    getattr(frame, writer)(buffer := io.BytesIO(), index=False)
    assert read(buffer.getvalue()).x[0].tolist() == pytest.approx([9.171, 9171, 0.5])


@pytest.mark.slow
@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.floats(width=32, allow_infinity=False), max_size=8), st.sampled_from(".,"))
def test_numbers_that_pandas_wrote_come_back_exactly(tmp_path_factory, numbers, decimal):
    path = tmp_path_factory.getbasetemp() / "numbers.csv"
    frame = pd.DataFrame({"n": [0.5, *numbers], "label": "a"})
    frame.to_csv(path, sep=";", decimal=decimal, index=False)
    np.testing.assert_array_equal(read_site(path, ReadOptions(numeric=["n"])).x[:, 0], frame["n"])


def test_labels_merge_across_case_and_by_the_map(read):
    assert read("n,label\n1,Yes\n2,yes \n3,Yes\n4,No\n").classes == ["No", "Yes"]
    rows = read("n,label\n1,0\n2,1.0\n3,2\n", label_map={"0": "well", "1": "ill", "2": "ill"})
    assert [rows.classes[k] for k in rows.y] == ["well", "ill", "ill"]
    letters = "n,label\n" + "".join(f"1,{letter}\n" for letter in "abcdefgABCDEFG1" * 2)
    assert len(read(letters).classes) == 15


def test_none_is_an_answer_among_words_and_a_gap_among_numbers(read):
    rows = read("pain,n,label\nNone,None,a\nmild,2,b\n")
    assert rows.columns[0].categories == ["mild", "none"]
    assert np.isnan(rows.x).tolist() == [[False, True], [False, False]]


def with_column(name, values):
    labels = ["a", "b"] * (len(values) // 2)
    return pd.DataFrame({name: values, "n": 0.5, "label": labels}).to_csv(index=False)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("who", [f"Secret{n}" for n in range(6)]),
        ("who", [f"Secret{n // 5}" for n in range(400)]),
        ("who", ["secret@example.org"] * 10),
        ("surname", ["Secret", "Other", "Other", "Other"]),
        ("extra", ["Secret called in sick on that day", *[""] * 29]),
        ("PatientID", [7001 + 13 * n for n in range(12)]),
        ("nr", list(range(30))),
    ],
)
def test_identifiers_and_free_text_are_caught(read, name, values):
    with pytest.raises(InputError, match=rf"{name}, that looks like an ident.*data\.ignore"):
        read(with_column(name, values))
    rows = read(with_column(name, values), ignore=[name], group="none")
    assert [c.name for c in rows.columns] == ["n"]


def test_no_setting_turns_names_into_categories_or_classes(read, tmp_path):
    content = with_column("who", [f"Person{n}" for n in range(30)])
    for options in ({"categorical": ["who"]}, {"label": "who"}):
        with pytest.raises(InputError, match="looks like an identifier"):
            read(content, **options)
    assert len(data.read(tmp_path / "site.csv", ReadOptions(), test=True)) == 30


def test_a_declaration_lifts_a_mere_suspicion(read):
    wards = with_column("ward", [f"W{n // 5}" for n in range(400)])
    assert len(read(wards, categorical=["ward"]).columns[0].categories) == 80
    assert read(with_column("day", range(30)), numeric=["day"]).x[-1, 0] == 29


def test_misspelt_and_contradictory_settings(read):
    with pytest.raises(InputError, match="Did you mean city"):
        read(CLEAN, categorical=["citty"])
    with pytest.raises(InputError, match=r"both data\.ignore and data\.numeric"):
        read(CLEAN, ignore=["age"], numeric=["Age"])
    with pytest.raises(InputError, match=r"the 2 columns that data\.columns names"):
        read(BODY, columns=["age", "label"])
    with pytest.raises(InputError, match=r"no column agee, .* and age would be an input"):
        read(CLEAN, ignore=["agee"])


def test_one_file_split_by_a_column(tmp_path):
    path = tmp_path / "all.csv"
    path.write_text("Hospital,n,label\nNorth,1,a\nSouth,2,b\nnorth ,3,b\nNorth,4,a\n")
    sites = read_simulated_data(Data(source=str(path), site_column="hospital"), seed=0).sites
    rows = {name: site.x.tolist() for name, site in sites.items()}
    assert rows == {"North": [[1], [3], [4]], "South": [[2]]}


def test_rows_stay_aligned_across_chunks(read):
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 9, (3000, 150))).add_prefix("c")
    np.testing.assert_array_equal(read(frame.assign(label="a").to_csv(index=False)).x, frame)


@pytest.mark.parametrize("form", ["clean", "xlsx", "parquet"])
@pytest.mark.parametrize(("module", "limit"), [(table, "MAX_CELLS"), (formats, "MAX_FILE_BYTES")])
def test_size_limits(read, monkeypatch, form, module, limit):
    monkeypatch.setattr(module, limit, 10)
    with pytest.raises(InputError, match="limit"):
        read(SAME[form])


@pytest.mark.parametrize("kind", [DeprecationWarning, PendingDeprecationWarning, FutureWarning])
def test_a_librarys_notice_about_a_call_of_ours_fails_a_test(read, monkeypatch, kind):
    monkeypatch.setattr(formats, "read_workbook", lambda *_: warnings.warn("", kind, stacklevel=2))
    with pytest.raises(kind):
        read(SAME["xlsx"])
