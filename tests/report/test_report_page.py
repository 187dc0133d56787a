import html
import re
from types import SimpleNamespace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from scipy.stats import binomtest

import nucfl
from nucfl.errors import InputError
from nucfl.report import pages, write_report
from nucfl.report.plots import beta_by_site, error_by_coverage, reliability
from nucfl.tasks.classification.verdict import judge_confidence

DECISION = {
    "rows": 400,
    "max_error": 0.05,
    "accept_threshold": 0.9125,
    "coverage": 0.9,
    "set_threshold": 0.000012,
    "measured": {"count": 50, "accepted": 0.4, "error": 0.03, "covered": 0.92, "set_size": 1.5},
}


def words_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page.read_text(encoding="utf-8"))).split())


def plots_of(run):
    return {path.stem for path in (run / "plots").glob("*.svg")}


@pytest.fixture
def wording(make_run, monkeypatch):
    """The words of a run's page. Saving the plots is most of the time, and other tests do that."""
    monkeypatch.setattr(pages.Gallery, "add", lambda self, name, figure: figure and name)
    return lambda **changes: words_of(write_report(make_run(**changes)))


@pytest.mark.slow
@pytest.mark.renders
def test_a_real_run_ends_with_a_page_that_quotes_its_summary(tmp_path):
    settings = dict(matplotlib.rcParams)
    config = {"rounds": 3, "data.clients": 3, "data.holdout": 0.3, "decision.coverage": 0.8}
    summary = nucfl.run(config, out=tmp_path / "run", engine="inline")
    words = words_of(tmp_path / "run" / "report.html")
    assert (
        f"ECE went from {summary['raw']['ece']:.2%} to {summary['calibrated']['ece']:.2%}" in words
    )
    assert f"T = {summary['temperature']:.4f}" in words
    assert "holds the true class at least 80%" in words
    assert "assume that new data is like the federation's" in words
    assert len(plots_of(tmp_path / "run")) == 9
    for name in plots_of(tmp_path / "run"):
        assert (tmp_path / "run" / "plots" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    assert dict(matplotlib.rcParams) == settings


@pytest.mark.parametrize(
    ("temperature", "rows", "headline"),
    [
        (2, 4000, "is overconfident by"),
        (0.5, 4000, "is underconfident by"),
        (1, 4000, "matches its accuracy"),
        (1.2, 40, "too few rows"),
    ],
)
def test_the_verdict_names_the_direction_and_size(measured, temperature, rows, headline):
    raw = measured(temperature, rows)["raw"]
    found = judge_confidence(raw, None, "").headline
    assert headline in found
    assert (f"{100 * abs(raw['confidence'] - raw['accuracy']):.1f} " in found) == ("by" in headline)


def test_errors_that_cancel_are_not_called_calibrated(measured):
    raw = measured(2)["raw"]
    assert (
        "both directions"
        in judge_confidence({**raw, "confidence": raw["accuracy"]}, None, "").headline
    )


def test_noise_is_not_read_as_a_gain(measured):
    def change(raw, calibrated):
        return judge_confidence(raw, calibrated, "scaling").details[-1]

    stages = measured(2)
    assert "a gain larger than noise" in change(stages["raw"], stages["calibrated"])
    assert "worse" in change(stages["calibrated"], stages["raw"])
    for seed in range(10):
        assert "may be noise" in change(*(measured(1, 500, s)["raw"] for s in (seed, seed + 10)))


def test_the_diagram_shows_each_bins_accuracy_interval_and_count():
    bins = {"count": [0, 0, 10, 40], "confidence": [0, 0, 6, 36], "correct": [0, 0, 0, 30]}
    top, counts = reliability("", {"ece": 0.2, "bins": bins}, "red").axes
    assert top.lines[1].get_xydata().tolist() == [[60, 0], [90, 75]]
    strokes = [segment[:, 1] / 100 for segment in top.collections[0].get_segments()]
    assert np.allclose(strokes, [binomtest(*pair).proportion_ci() for pair in ((0, 10), (30, 40))])
    assert counts.patches[0].get_data().values[2:].tolist() == [10, 40]


def test_the_error_curve_ends_at_the_whole_models_error(measured):
    raw = measured(2)["raw"]
    points = error_by_coverage([("raw", raw, "red")], None).axes[0].lines[0].get_xydata()
    assert points[0] == pytest.approx([100, 100 * (1 - raw["accuracy"])])


def test_a_site_that_sat_out_a_round_has_no_beta_there():
    history = [
        SimpleNamespace(round=number, clients={n: SimpleNamespace(beta=b) for n, b in own.items()})
        for number, own in ((1, {"b": 0.2}), (2, {"a": 0.5, "b": 0.3}))
    ]
    assert beta_by_site(history).axes[0].images[0].get_array().tolist() == [[None, 0.5], [0.2, 0.3]]


def test_the_worst_site_is_marked_and_held_out_rows_are_explained(wording):
    words = wording(left_out={"north": "its update holds NaN"})
    assert "south (worst)" in words
    assert "more than chance usually gives" in words
    assert "These metrics are before temperature scaling, because" in words
    assert "north, in 3 rounds. In round 3: its update holds NaN" in words
    assert "It changed no prediction" in words


def test_changed_predictions_are_reported(wording):
    posthoc = {"method": "bbq", "source": "holdout.npz", "rows": 9, "changed_predictions": 1234}
    words = wording(posthoc=posthoc, temperature=None)
    assert "BBQ changed the predicted class of 1,234" in words
    assert "changed no prediction" not in words


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({}, ["at least 91.25%, and refer", "3.0% of those were wrong", "at least 0.00120%"]),
        ({"accept_threshold": 0.0, "measured": None}, ["Every prediction can be accepted"]),
        (
            {"accept_threshold": None, "set_threshold": None, "measured": None},
            ["No guarantee of at most 5% error", "No guarantee of 90% coverage"],
        ),
    ],
)
def test_guarantees_are_stated_or_withheld(wording, changes, phrases):
    words = wording(decision=DECISION | changes, notes=["Raise data.holdout."])
    assert [phrase for phrase in [*phrases, "Raise data.holdout."] if phrase not in words] == []


@pytest.mark.renders
def test_one_round_and_one_site_with_no_posthoc_step_or_penalty(make_run):
    run = make_run(["only"], 1, calibrated=None, posthoc=None, temperature=None, mean_beta=0.0)
    (run / "plots").mkdir()
    (run / "plots" / "reliability-after.svg").write_text("from an earlier report")
    words = words_of(write_report(run))
    assert "The model is overconfident by" in words
    assert "(worst)" not in words
    assert plots_of(run) == {"reliability-before", "ece", "error-coverage", "sites"}


def test_a_run_with_no_metrics_says_so(wording):
    sites = {"north": {"examples": 9, "rows": None, "raw": None, "calibrated": None}}
    words = wording(raw=None, calibrated=None, evaluated_on=None, sites=sites, decision=DECISION)
    assert "The model was not evaluated" in words
    assert "No site shared metrics" in words


def test_one_test_row(wording, measured):
    assert "too few rows" in wording(**measured(1, rows=1))


@pytest.mark.slow
@pytest.mark.renders
def test_a_thousand_sites_make_a_small_page(make_run):
    page = write_report(make_run([f"site-{n}" for n in range(1000)], rounds=20))
    assert "site-999 (worst)" in words_of(page)
    assert page.read_text(encoding="utf-8").count("<bdi>site-") == 1 + 1000
    assert page.stat().st_size < 2e6


@pytest.mark.filterwarnings("error")
@pytest.mark.renders
def test_hostile_names_stay_text(make_run, hostile_names):
    run = make_run(hostile_names, notes=hostile_names)
    page = write_report(run)
    assert not re.search("<script|<img src=x", page.read_text(encoding="utf-8"))
    assert all(" ".join(name.split()) in words_of(page) for name in hostile_names)
    for plot in (run / "plots").glob("*.svg"):
        assert not any("script" in element.tag for element in ElementTree.parse(plot).iter())


def test_a_folder_with_no_run_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="holds no finished run"):
        write_report(tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_site_beyond_noise_is_marked_before_one_with_a_higher_ece_by_chance(wording, measured):
    def site(metrics):
        return {"examples": 9, "rows": "holdout", "raw": metrics["raw"]}

    tiny, off = measured(1, rows=12, seed=1), measured(1.5, rows=3000)
    assert tiny["raw"]["ece"] > off["raw"]["ece"]
    assert "large (worst)" in wording(sites={"tiny": site(tiny), "large": site(off)})
    words = wording(sites={"tiny": site(tiny), "large": site(measured(1, rows=3000))})
    assert "(worst)" not in words
    assert "No site is beyond noise" in words


def test_the_first_screen_names_the_model_and_the_sites_behind_each_result(wording):
    scope = {"evaluation": {"sites": ["north", "south"], "missing": []}}
    scope["decision"] = {"sites": ["north"], "missing": ["south"]}
    words = wording(scope=scope, evaluated_on="sites", decision=DECISION)
    first_screen = words[words.rindex("Calibration report") : words.index("Does its confidence")]
    assert "A model that tells 4 classes apart" in first_screen
    assert (
        "metrics rest on rows from north, south. The guarantees rest on rows from north." in words
    )
    assert not re.search("SCE|β", first_screen)
