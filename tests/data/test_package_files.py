"""A file of Stata, SAS or SPSS gives the rows that its CSV gives."""

import bz2
import gzip
import lzma
import struct
import tomllib
from functools import partial

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from sas_files import sas7bcat, sas7bdat

from nucfl.config.data import ReadOptions
from nucfl.data import read, read_site
from nucfl.data.findings import Mend
from nucfl.data.tables import packages, table
from nucfl.errors import InputError
from nucfl.privacy.dp.marks import read_marks

RNG, ROWS = np.random.default_rng(0), np.arange(60)
FRAME = pd.DataFrame(
    {
        "age": RNG.integers(20, 90, 60).astype(float),
        "crp": np.where(ROWS % 7, RNG.gamma(2, 3, 60).round(1), np.nan),
        "ward": RNG.choice(["north", "south", ""], 60),
        "sex": RNG.integers(1, 3, 60).astype(float),
        "label": RNG.integers(0, 2, 60).astype(float),
    }
)
CRASHES = packages._crashes
SEX = {1: "male", 2: "female"}
WORDED = FRAME.assign(sex=FRAME["sex"].map(SEX))
WRITERS = {
    "dta 8": partial(pyreadstat.write_dta, version=8),
    "dta 13": partial(pyreadstat.write_dta, version=13),
    "dta 15": pyreadstat.write_dta,
    "sav": pyreadstat.write_sav,
    "sav, compressed": partial(pyreadstat.write_sav, row_compress=True),
    "zsav": partial(pyreadstat.write_sav, compress=True),
    "por": pyreadstat.write_por,
    "xpt 5": partial(pyreadstat.write_xport, file_format_version=5),
    "xpt 8": pyreadstat.write_xport,
    "sas7bdat": lambda frame, path, variable_format=None: path.write_bytes(
        sas7bdat(frame, variable_format)
    ),
}


@pytest.fixture(autouse=True)
def no_trial(monkeypatch):
    """The trial in another process takes longer than a test, so only its own test has it."""
    monkeypatch.setattr(packages, "_crashes", lambda form, content: False)


@pytest.fixture
def save(tmp_path):
    """The name says nothing of the format."""

    def save(form, frame=FRAME, labels=None, **arguments):
        arguments |= {"variable_value_labels": labels} if labels else {}
        WRITERS[form](frame, tmp_path / "site.data", **arguments)
        return tmp_path / "site.data"

    return save


def assert_as_csv(path, frame, **options):
    frame.to_csv(csv := path.with_name("same.csv"), index=False)
    found, expected = (
        read_site(path, ReadOptions(**options)),
        read_site(csv, ReadOptions(**options)),
    )
    assert (found.columns, found.classes) == (expected.columns, expected.classes)
    np.testing.assert_array_equal(found.x, expected.x)
    np.testing.assert_array_equal(found.y, expected.y)
    return found


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_rows_are_the_csvs(save, form, pack):
    (path := save(form)).write_bytes(pack(path.read_bytes()))
    found = assert_as_csv(path, FRAME)
    np.testing.assert_array_equal(found.x[:, 1], FRAME["crp"].astype(np.float32))


@pytest.mark.parametrize("form", ["dta 8", "dta 15", "sav", "zsav"])
def test_codes_are_read_as_their_labels(save, form):
    outcome = {0: "well", 1: "ill"}
    path = save(form, labels={"sex": SEX, "label": outcome})
    assert_as_csv(path, WORDED.assign(label=FRAME["label"].map(outcome)))


@pytest.mark.parametrize("form", ["sas7bdat", "xpt 8"])
@pytest.mark.parametrize("catalog", ["site.sas7bcat", "FORMATS.sas7bcat"])
def test_sas_takes_its_labels_from_a_catalog_beside_it(save, form, catalog):
    path = save(form, variable_format={"sex": "SEXF"})
    assert_as_csv(path, FRAME)
    (catalog := path.with_name(catalog)).write_bytes(sas7bcat("SEXF", SEX))
    assert_as_csv(path, WORDED)
    with pytest.raises(InputError, match="a SAS catalog of labels, with no data"):
        read_site(catalog, ReadOptions())
    catalog.write_bytes(catalog.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"sas7bcat is a SAS catalog.*damaged"):
        read_site(path, ReadOptions())


@pytest.mark.parametrize(
    "options",
    [{"numeric": ["sex"]}, {"categories": {"sex": [1, 2]}}, {"bounds": {"sex": [1, 2]}}],
)
def test_settings_that_speak_of_codes_get_the_codes(save, options):
    path = save("sav", labels={"sex": SEX, "label": {0: "well", 1: "ill"}})
    assert_as_csv(path, FRAME, label_map={0: "no", 1: "yes"}, **options)


@pytest.mark.parametrize("values", [{1: "m", 2: "f"}, {"Male": "m", "Female": "f"}])
def test_a_mapping_may_speak_of_codes_or_of_labels(save, values):
    options = ReadOptions(map={"gender": {"from": "sex", "values": values}})
    found = read(save("sav", labels={"sex": SEX}), options)
    assert found.columns[3].categories == ["f", "m"]
    np.testing.assert_array_equal(found.x[:, 3], FRAME["sex"] == 1)


def test_no_setting_makes_the_rows_look_like_other_peoples(save):
    path = save("sav", labels={"sex": SEX, "label": {0: "well", 1: "ill"}})
    both = ReadOptions(), ReadOptions(numeric=["sex"], classes=[0, 1])
    np.testing.assert_array_equal(*(read_site(path, each).checksums.cells for each in both))
    np.testing.assert_array_equal(*(read_marks(path, each, b"key").rows for each in both))


@pytest.mark.parametrize("trained", [FRAME, WORDED], ids=["codes", "labels"])
def test_new_rows_are_read_as_the_model_knows_them(save, tmp_path, trained):
    trained.to_csv(tmp_path / "old.csv", index=False)
    old = read_site(tmp_path / "old.csv", ReadOptions())
    path = save("dta 15", labels={"sex": SEX, "label": {0: "well", 1: "ill"}})
    new = read(path, ReadOptions(), old.describe())
    np.testing.assert_array_equal(new.x, old.x)
    np.testing.assert_array_equal(new.y, old.y)


@pytest.mark.parametrize("form", ["dta 15", "sav"])
def test_a_measurement_stays_a_number_and_its_refusals_are_missing(save, form):
    frame = FRAME.assign(age=FRAME["age"].mask(ROWS < 6, 999).mask(ROWS > 56, 99))
    path = save(form, frame, {"age": {999: "Refused", 998: "Don't know", 99: "99 or older"}})
    found = assert_as_csv(path, frame.replace(999, np.nan))
    assert [f.columns for f in found.findings if isinstance(f, Mend)] == [(1,)]
    assert_as_csv(path, frame, confirm=["age"])


@pytest.mark.parametrize(
    "labels",
    [
        {0: "no pain", 9: "worst"},
        {0: "no pain", 9: "worst"} | {n: str(n) for n in range(1, 9)},
        {0: "none"},
    ],
)
def test_a_scale_with_labelled_ends_is_a_number(save, labels):
    frame = FRAME.assign(pain=ROWS % 10.0)
    assert not assert_as_csv(save("sav", frame, {"pain": labels}), frame).findings


def test_not_done_is_an_answer_beside_done(save):
    frame, labels = FRAME.assign(biopsy=ROWS % 2.0), {0: "not done", 1: "done"}
    path = save("sav", frame, {"biopsy": labels})
    assert_as_csv(path, frame.assign(biopsy=frame["biopsy"].map(labels)))
    assert_as_csv(path, frame, numeric=["biopsy"])


def test_a_labelled_scale_is_categories_unless_it_is_said_to_be_numeric(save):
    scale = {1: "poor", 2: "fair", 3: "good", 9: "don't know"}
    frame = FRAME.assign(health=np.resize([1.0, 2, 3, 9], 60))
    path = save("sav", frame, {"health": scale})
    assert_as_csv(path, frame.assign(health=frame["health"].map(scale)))
    assert_as_csv(
        path, frame.assign(health=frame["health"].replace(9, np.nan).map(scale)), missing=9
    )
    assert_as_csv(path, frame.replace({"health": {9: np.nan}}), numeric=["health"])


def test_labels_that_only_a_person_can_read_stop_a_column_that_is_used(save):
    frame = FRAME.assign(age=FRAME["age"].mask(ROWS < 6, 99), race=ROWS % 4 + 1.0)
    path = save("sav", frame, {"age": {99: "weiß nicht"}, "race": {1: "a", 2: "b", 3: "c"}})
    with pytest.raises(
        InputError, match=r"(?s)99 has the label 'weiß nicht'.*4 has none"
    ) as caught:
        read_site(path, ReadOptions())
    pasted = tomllib.loads(str(caught.value).partition("[data]")[2])
    assert pasted == {"map": {"age": {"missing": ["99"]}}, "categorical": ["race"]}
    found = read(path, ReadOptions(**pasted))
    np.testing.assert_array_equal(found.x[:, 0], frame["age"].replace(99, np.nan))
    assert found.columns[-1].categories == ["4", "a", "b", "c"]
    assert_as_csv(path, frame, ignore=["age", "race"])
    assert_as_csv(path, frame, confirm=["age", "race"])


def test_user_defined_and_tagged_missing_values_are_missing(save):
    frame = FRAME.assign(crp=FRAME["crp"].fillna(-8), ward=FRAME["ward"].replace("", "X"))
    ranges = {"crp": [{"lo": -9, "hi": -1}], "ward": ["X"]}
    assert_as_csv(save("sav", frame, missing_ranges=ranges), FRAME)
    frame = FRAME.assign(crp=FRAME["crp"].astype(object).fillna("a"))
    labels, tags = {"crp": {"a": "haemolysed"}}, {"crp": ["a"]}
    assert_as_csv(save("dta 15", frame, labels, missing_user_values=tags), FRAME)


def test_float32_and_whole_numbers_are_spelt_as_in_a_csv(tmp_path):
    frame = FRAME.assign(dose=np.resize([0.1, 0.7], 60))
    single = frame.astype({"dose": "float32", "crp": "float32", "age": "int8"})
    single.to_stata(path := tmp_path / "site.dta", write_index=False)
    found = assert_as_csv(path, frame, categorical=["dose"], ignore=["sex"])
    assert found.columns[-1].categories == ["0.1", "0.7"]
    [sex] = read(path, ReadOptions(), found.describe()).unused[:1]
    assert set(sex.spellings) == {"1", "2"}


@pytest.mark.parametrize(
    ("form", "display", "number", "text"),
    [
        ("dta 15", "%tdDD/NN/CCYY", 21915, "2020-01-01"),
        ("dta 8", "%tm", 721, "2020-02-01"),
        ("dta 15", "%tc", 1000, "1960-01-01T00:00:01"),
        ("sav", "EDATE10", 13797216000, "2020-01-01"),
        ("sav", "TIME8", 3600, "1:00:00"),
        ("xpt 8", "YYMMDD10.", 21915, "2020-01-01"),
        ("sas7bdat", "MONYY", 21915, "2020-01-01"),
    ],
)
def test_dates_are_refused_as_in_a_csv(save, form, display, number, text):
    frame = FRAME.assign(seen=np.where(ROWS < 59, number + ROWS % 3 * 1000, 1e15))
    path = save(form, frame, variable_format={"seen": display})
    with pytest.raises(InputError, match=f"(?i)row 1, column seen: '{text}.*' is a date"):
        read_site(path, ReadOptions())
    assert_as_csv(path, frame, ignore=["seen"])


def test_dates_that_pandas_wrote_are_refused(tmp_path):
    frame = FRAME.assign(seen=pd.Timestamp("2020-01-01"))
    frame.to_stata(tmp_path / "site.dta", write_index=False)
    with pytest.raises(InputError, match="'2020-01-01' is a date"):
        read_site(tmp_path / "site.dta", ReadOptions())


@pytest.mark.parametrize("form", ["dta 8", "dta 13", "dta 15", "sav", "xpt 8", "sas7bdat"])
@pytest.mark.parametrize("encoding", [None, "cp1251"])
def test_unicode_is_read_whatever_the_format_says_of_it(save, form, encoding):
    frame = FRAME.assign(ward=np.resize(["Zürich", "voilà", "Київ"], 60))
    assert_as_csv(save(form, frame), frame, encoding=encoding)


@pytest.mark.parametrize("version", [114, 117])
def test_an_old_file_names_no_encoding(tmp_path, version):
    path, frame = tmp_path / "site.dta", FRAME.assign(ward=np.resize(["Zürich", "Genève"], 60))
    frame.to_stata(path, write_index=False, version=version)
    assert_as_csv(path, frame)
    frame = FRAME.assign(ward=np.resize(["север", "юг"], 60))
    as_bytes = frame["ward"].str.encode("cp1251").str.decode("latin-1")
    frame.assign(ward=as_bytes).to_stata(path, write_index=False, version=version)
    with pytest.raises(InputError, match='encoding = "cp1251"'):
        read_site(path, ReadOptions())
    assert_as_csv(path, frame, encoding="cp1251")


@pytest.mark.parametrize("form", WRITERS)
def test_a_file_that_is_cut_short_says_so(save, form):
    whole = (path := save(form)).read_bytes()
    for length in (len(whole) * 3 // 4 + 1, len(whole) // 2 + 1, 501):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"site\.data is an? S.* damaged or cut short"):
            read_site(path, ReadOptions())


def test_damage_that_crashes_the_library_is_an_error_too(save, monkeypatch):
    path = save("sav", labels={"sex": SEX})
    monkeypatch.setattr(packages, "_crashes", CRASHES)
    assert_as_csv(path, WORDED)
    # The labels now belong to a column that is not there.
    owner = struct.pack("<3i", 4, 1, 4)
    path.write_bytes(path.read_bytes().replace(owner, struct.pack("<3i", 4, 1, 99)))
    with pytest.raises(InputError, match="an SPSS file, but is damaged"):
        read_site(path, ReadOptions())


@pytest.mark.parametrize("form", ["dta 15", "por", "xpt 8"])
def test_too_many_cells_are_refused(save, monkeypatch, form):
    monkeypatch.setattr(table, "MAX_CELLS", 100)
    with pytest.raises(InputError, match="past the limit"):
        read_site(save(form), ReadOptions())


def test_a_transport_file_of_two_data_sets_is_refused(save):
    (path := save("xpt 5")).write_bytes(path.read_bytes() + path.read_bytes()[240:])
    with pytest.raises(InputError, match="several data sets"):
        read_site(path, ReadOptions())


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize(
    "start",
    [b"X\n\0\0\0\3\0\4\3\1", b"A\n3\n262913\n197888\n", b"RDX3\nX\n\0\0\0\3", b"RDA2\nA\n2\n"],
)
def test_files_of_r_are_named_and_refused(tmp_path, pack, start):
    (tmp_path / "site.data").write_bytes(pack(start + bytes(40)))
    with pytest.raises(InputError, match=r"is an R (object|workspace).*Save it as CSV"):
        read_site(tmp_path / "site.data", ReadOptions())
