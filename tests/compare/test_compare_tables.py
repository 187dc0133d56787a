import csv
import re
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import ttest_rel

from nucfl.compare.formats import HEADINGS, format_row, write_tables
from nucfl.compare.results import RunResult, build_tables

ECES = {
    ("plain", ""): {0: 0.07, 1: 0.09, 2: 0.05, 3: 0.08},
    ("new", ""): {3: 0.071, 0: 0.06, 2: 0.042},
    ("plain", "T"): {0: 0.02, 1: 0.01},
    ("new", "T"): {0: 0.015, 1: 0.016},
}


def tables_of(eces, out):
    methods = dict.fromkeys(method for method, _ in eces)
    cells = [SimpleNamespace(setting="s", method=method, variants=["T"]) for method in methods]
    results = [
        RunResult("s", *key, seed, {"ece": ece, "accuracy": 0.9, "noise_floor": 0.01}, out / "run")
        for key, by_seed in eces.items()
        for seed, ece in by_seed.items()
    ]
    return build_tables(cells, results)


def test_differences_pair_the_seeds_that_both_have(tmp_path):
    write_tables(tables_of(ECES, tmp_path), [], tmp_path)
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [row["against"] for row in rows] == ["", "plain", "plain", "plain + T"]
    ours, theirs = [0.06, 0.042, 0.071], [0.07, 0.05, 0.08]
    found = [float(rows[1][key]) for key in ("ece", "ece_sd", "delta_ece_low", "delta_ece_high")]
    interval = ttest_rel(ours, theirs).confidence_interval()
    assert found == pytest.approx([np.mean(ours), np.std(ours, ddof=1), *interval])
    assert len((tmp_path / "runs.csv").read_text().splitlines()) == 1 + 11


def test_only_a_difference_beyond_its_interval_is_starred(tmp_path):
    changes = [format_row(row)[HEADINGS.index("ΔECE")] for row in tables_of(ECES, tmp_path)[0].rows]
    assert changes[:2] == ["", "-0.90 [-1.15, -0.65]*"]
    assert changes[3].endswith("]")


def test_one_seed_has_no_interval_and_a_failed_method_an_empty_row(tmp_path):
    eces = {("plain", ""): {0: 0.07}, ("new", ""): {0: 0.05}, ("failed", ""): {}}
    _, new, failed, *_ = map(format_row, tables_of(eces, tmp_path)[0].rows)
    assert new[:6] == ["new", "1", "90.00", "5.00", "", "-2.00"]
    assert failed == ["failed", "0", *[""] * 7]


def test_names_stay_text_in_every_format(tmp_path):
    write_tables(tables_of({("=a|b_1 & 5%\n<i>", ""): {0: 0.1}}, tmp_path), ["x failed"], tmp_path)
    markdown, latex, values = (
        " ".join((tmp_path / f"table.{kind}").read_text(encoding="utf-8").split())
        for kind in ("md", "tex", "csv")
    )
    assert r"| =a\|b_1 \& 5% \<i> | 1 |" in markdown
    assert "- x failed" in markdown
    assert r"=a\textbar{}b\_1 \& 5\% \textless{}i\textgreater{} & 1 &" in latex
    assert latex.isascii()
    assert re.findall(r"\\(\w+)rule", latex) == ["top", "mid", "mid", "bottom"]
    assert "s,\"'=a|b" in values
