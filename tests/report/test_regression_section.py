"""The regression's table, plot and equation, on the page and in the terminal."""

import html
import math
import re

import numpy as np
import pandas as pd
import pytest
from patients import patients, save

import nucfl
from nucfl.calibration.calibrator import Calibrator
from nucfl.cli.display import show_summary
from nucfl.report import write_report
from nucfl.report.regression.equation import write_equation
from nucfl.report.regression.forest import draw_forest
from nucfl.report.regression.table import list_lines, tabulate_briefly, tabulate_coefficients
from nucfl.runs.folder import RunFolder
from nucfl.runs.records import Coefficient, RegressionResult, Summary


@pytest.fixture
def base(tmp_path):
    tables = {name: patients(250, seed, visits=2) for seed, name in enumerate("ab")}
    for table in tables.values():
        table.loc[::7, "age"] = np.nan
        table.loc[::9, "ward"] = None
        table.loc[::5, "ward"] = "<b>$x^$"
        table["three"] = table["outcome"].where(table.index % 3 > 0, "gone")
    data = {"sites": save(tmp_path, **tables), "group": "mrn"}
    return {"data": data, "model": {"name": "regression", "splines": ["age"]}}


def work_out(equation, value_of):
    """The risks that a reader would get, by class."""
    names, risks = {"exp": math.exp}, {}
    for line in equation.replace("\n    ", " ").splitlines():
        if match := re.fullmatch(r'(?:risk of "(.*)"|(\w+)) = (.*)', line):
            formula = re.sub(r"\[(.*?)\]", lambda term: f"({value_of(term[1])})", match[3])
            (risks if match[1] else names)[match[1] or match[2]] = eval(formula, dict(names))
    return risks


@pytest.mark.slow
@pytest.mark.parametrize("label, other", [("outcome", "three"), ("three", "outcome")])
def test_the_pages_equation_gives_the_delivered_risks(run, base, capsys, label, other):
    done = run({"data.label": label, "data.ignore": [other]})
    page, model = write_report(done.path).read_text(), nucfl.load(done.path)
    equation = html.unescape(re.search(r'id="equation".*?<pre>(.*?)</pre>', page, re.S)[1])
    fill = float(re.search(r"training mean: age = ([\d.]+)", page)[1])
    rows = pd.read_csv(base["data"]["sites"][0])[:20]
    for (_, row), delivered in zip(rows.iterrows(), model.predict_proba(rows), strict=True):

        def value_of(term, row=row):
            column, verb, rest = re.fullmatch(r"(\w+) ?(=|above|is missing|) ?(.*)", term).groups()
            if verb in ("=", "is missing"):
                return row[column] == rest if verb == "=" else pd.isna(row[column])
            value = fill if pd.isna(row[column]) else row[column]
            return max(0, value - float(rest)) if verb else value

        risks = work_out(equation, value_of)
        expected = dict(zip(model.classes, delivered, strict=True))
        assert risks and risks == pytest.approx({name: expected[name] for name in risks}, abs=1e-5)
    assert "<b>" not in page and "1 (reference)" in page and "from one person" in page
    assert (done.path / "plots" / "odds-ratios.pdf").exists()
    show_summary(RunFolder(done.path).summary(), done.path)
    [own, *_] = (each for each in done.summary["coefficients"] if each["term"] == "creatinine")
    shown = re.search(r"creatinine .*?([\d.]+) +([\d.]+) to ([\d.]+)", capsys.readouterr().out)
    expected = [own["ratio"], *own["ratio_interval"]]
    assert list(map(float, shown.groups())) == pytest.approx(expected, rel=0.01)


def summarise(estimates, se, classes=("no", "yes"), penalty=0):
    coefficients = [
        Coefficient(
            term=f"x{place}" if place else "intercept",
            column=f"x{place}" if place else None,
            outcome=outcome,
            estimate=estimate,
            se=se,
            ratio=math.exp(estimate) if estimate < 700 else None,
            ratio_interval=(math.exp(estimate - 2 * se), math.exp(estimate + 2 * se))
            if se and estimate < 700
            else None,
        )
        for outcome in classes[1:]
        for place, estimate in enumerate(estimates)
    ]
    regression = RegressionResult(
        rows=500, terms=len(estimates), steps=5, reference_class=classes[0], penalty=penalty
    )
    return Summary(
        rounds=0, classes=classes, sites={}, regression=regression, coefficients=coefficients
    )


@pytest.mark.parametrize("classes", [("no", "yes"), ("a", "b", "c")])
def test_a_calibration_step_is_in_the_equation_unless_it_changes_nothing(classes):
    summary, count = summarise([-1.0, 0.5], 0.1, classes), len(classes)
    values = {"weight": np.linspace(0.5, 2, count).tolist(), "bias": [0.3, -1, 0][:count]}
    calibrator = Calibrator(method="vector", values=values)
    risks = work_out(write_equation(summary, calibrator), lambda term: 3)
    expected = calibrator(np.array([[0.0, 0.5, 0.5][:count]]))[0]
    assert risks[classes[-1]] == pytest.approx(expected[-1])
    unchanged = Calibrator(method="temperature", values={"temperature": [1.0]})
    assert "After" not in write_equation(summary, unchanged)
    steps = {"edges": [[0.0] * count, [0.4] * count], "heights": [[0.2] * count, [0.7] * count]}
    assert "no short formula" in write_equation(
        summary, Calibrator(method="histogram", values=steps)
    )


def test_a_penalised_fit_shows_no_interval_and_says_why():
    summary = summarise([0.2, 0.5, -0.3], None, penalty="auto")
    for table in tabulate_coefficients(summary), tabulate_briefly(summary):
        assert "95% interval" not in table.headings and "penalty has shrunk" in table.footnote
    exact = summarise([0.2, 0.5, -0.3], 0.1)
    strokes = [
        [line for line in figure.axes[0].lines if np.ptp(line.get_xdata()) > 0]
        for figure, _ in (
            draw_forest(list_lines(each), "Odds ratio", "no") for each in (summary, exact)
        )
    ]
    assert strokes[0] == []
    assert strokes[1][0].get_xdata() == pytest.approx([0.5 - 0.196, 0.5 + 0.196], abs=1e-4)


def test_many_terms_are_cut_to_the_clearest_and_extreme_ones_stay_legible():
    summary = summarise([0, 0.00012, 900, *np.linspace(-1, 1, 97)], 0.00001)
    brief, whole = tabulate_briefly(summary), tabulate_coefficients(summary)
    assert len(whole.rows) == 100 and len(brief.rows) == 20 and "20 of 99" in brief.footnote
    assert {"x2", "x3", "x99"} <= {row[0] for row in brief.rows}
    assert [row[1:3] for row in whole.rows[1:3]] == [
        ["1.00012", "1.00010 to 1.00014"],
        ["too large", "unbounded"],
    ]
    assert "beyond the axis" in draw_forest(list_lines(summary), "Odds ratio", "no")[1]


def test_a_spline_is_shown_whole_or_not_at_all():
    summary = summarise([0, 0.001, 9, *np.linspace(1, 2, 40)], 0.1)
    summary.coefficients[2].term, summary.coefficients[2].column = "x1 above 5", "x1"
    assert [row[0] for row in tabulate_briefly(summary).rows[:2]] == ["x1", "x1 above 5"]


def test_without_the_models_file_the_equation_says_what_it_lacks(make_run):
    summary = summarise([-1.0, 0.5], 0.1, ("a", "b", "c", "north"))
    run = make_run(regression=summary.regression, coefficients=summary.coefficients)
    assert "the risk before any calibration" in write_report(run).read_text()


def test_the_bending_regression_shows_no_ratios(make_run):
    regression = summarise([0.0], None, penalty="auto").regression
    page = write_report(make_run(regression=regression)).read_text()
    assert "has no ratios or intervals" in page and "Forest plot" not in page
