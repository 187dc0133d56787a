"""A laboratory's values keep their column, and bands stay categories."""

import tomllib

import numpy as np
import pandas as pd
import pytest

from nucfl.config.data import ReadOptions
from nucfl.data import read, read_site
from nucfl.data.findings import Mend
from nucfl.errors import InputError

NUMBERS = [f"{n}.25" for n in range(1, 41)]


@pytest.fixture
def save(tmp_path):
    def save(values, sep=","):
        frame = pd.DataFrame({"crp": np.resize(values, 120), "label": np.arange(120) // 7 % 2})
        frame.to_csv(tmp_path / "lab.csv", index=False, sep=sep)
        return tmp_path / "lab.csv"

    return save


LIMITS = {
    **dict.fromkeys(["<0.5", "< 0.5", "<.5", "<=0.5", "=<0.5", "\u2264\xa00.5", "&lt;0.5"], 0.5),
    **dict.fromkeys(["\uff1c0.5", "\uff1c\uff10.\uff15", "\u2a7d0.5", "\u22660.5", "<5e-1"], 0.5),
    **dict.fromkeys([">1000", ">= 1000", "\u22651000", "\uff1e1000", ">1 000", ">1,000"], 1000),
    "<-3": -3,
}


@pytest.mark.parametrize(("text", "number"), LIMITS.items())
def test_a_limit_is_read_as_its_number(save, text, number):
    found = read_site(save([text, *NUMBERS]), ReadOptions())
    np.testing.assert_array_equal(found.x[:, 0], np.resize([number, *map(float, NUMBERS)], 120))
    [mend] = found.findings
    assert isinstance(mend, Mend) and str(mend).startswith("In crp, a number after <")


@pytest.mark.parametrize(
    ("values", "numbers"),
    [
        (["<0,5", "1,25", "3"], [0.5, 1.25, 3]),
        (["<0,5", "1,250", ">1.000"], [0.5, 1.25, 1000]),
        (["<5"] * 9 + ["12"], [5] * 9 + [12]),
        (["<0.01", ""], [0.01, np.nan]),
    ],
)
def test_limits_follow_the_decimal_mark_and_may_be_most_of_a_column(save, values, numbers):
    found = read_site(save(values, ";"), ReadOptions())
    np.testing.assert_array_equal(found.x[: len(values), 0], np.float32(numbers))


@pytest.mark.parametrize(
    "bands",
    [["<18", "18-65", ">65"], ["<65", ">=65"], [">7", ">8", "norm"], ["<0.5", ">0.5"], [">65"]],
)
def test_bands_stay_categories(save, bands):
    found = read_site(save(bands), ReadOptions())
    assert (set(found.columns[0].categories), found.findings) == (set(bands), ())


@pytest.mark.parametrize("bands", [["0", "1", "2", ">2"], ["0", "<5", ">5"]])
def test_a_band_is_not_merged_with_another_answer(save, bands):
    with pytest.raises(InputError, match=r'(?s)is a band.*categorical = \["crp"\]'):
        read_site(save(bands), ReadOptions())


def test_settings_go_before_the_limit(save):
    path = save(["<0.5", *NUMBERS])
    assert np.isnan(read_site(path, ReadOptions(missing=["<0.5"])).x[0, 0])
    # A run that began when such a column was a category resumes with that.
    assert read_site(save(["<0.01"]), ReadOptions(confirm=["*"])).columns[0].categories == ["<0.01"]


def test_new_rows_may_hold_limits(save):
    schema = read_site(save(NUMBERS), ReadOptions()).describe()
    assert read(pd.DataFrame({"crp": ["<0.5"]}), ReadOptions(), schema, keep="inputs").x == 0.5
    rows = read(save(["<0.5", ">90"]), ReadOptions(), schema)
    assert rows.x[:2, 0].tolist() == [0.5, 90]
    assert "In crp, a number after < or >" in str(rows.notes)


def test_a_limit_is_converted_with_its_column(save):
    path = save(["\u2264 0,5", "&gt;2", "1,5"], ";")
    found = read_site(path, own := ReadOptions(map={"crp": {"factor": 2.002}}), own=own)
    np.testing.assert_array_equal(found.x[:3, 0], np.float32([1.001, 4.004, 3.003]))


WORDS = [
    {"<LOD": 1.25, "n.d.": 1.25, ">ULOQ": 40.25},
    {"negative": 0, "trace": 1.25, "haemolysed": np.nan},
    {"55.5 H": 55.5, "0.2 (L)": 0.2, "61*": 61, "70\u2191": 70, "~12": 12, "<0.5": 0.5},
    {"7O": 70, "5-10": 7.5},
    {"7.5 mg/L": 7.5, "<0.5 mg/L": 0.5, "86 mg/L H": 86},
]


@pytest.mark.parametrize("words", WORDS)
@pytest.mark.parametrize("repeats", [1, 30], ids=["a few", "most"])
@pytest.mark.parametrize("factor", [1, 10])
def test_the_mapping_to_paste_keeps_every_result(save, words, repeats, factor):
    path = save([*words, *NUMBERS, *[*words] * repeats])
    entry = {"factor": factor} if factor != 1 else {}
    with pytest.raises(InputError, match=r"data\.map") as caught:
        read_site(path, own := ReadOptions(map={"crp": entry}), own=own)
    pasted = tomllib.loads(str(caught.value).partition("\n[data]")[2])
    assert set(pasted) == {"map"}
    found = read_site(path, own := ReadOptions(map={"crp": entry | pasted["map"]["crp"]}), own=own)
    expected = np.array([*words.values(), *map(float, NUMBERS)]) * factor
    np.testing.assert_allclose(found.x[: len(expected), 0], expected, rtol=1e-6)


@pytest.mark.parametrize(
    "levels",
    [["0", "1", "1", "2-5", ">5"], ["1", "2", "2a"], ["1:80", "1:160"], ["0", "0", "0", "+", "2+"]],
)
def test_bands_stages_titres_and_grades_are_offered_as_categories(save, levels):
    with pytest.raises(InputError, match=r'categorical = \["crp"\]'):
        read_site(save(levels), ReadOptions())


def test_a_result_that_no_number_fits_is_never_called_missing(save):
    with pytest.raises(InputError) as caught:
        read_site(save(["negative", "positive", *NUMBERS]), ReadOptions())
    assert str(caught.value).endswith("map.crp.values = { negative = 0 }")
