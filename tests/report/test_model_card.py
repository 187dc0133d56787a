"""The model card holds the run's own figures, and claims nothing that the run does not show."""

import html
import re

import numpy as np
import pandas as pd
import pytest
from patients import patients, save
from sklearn.metrics import roc_auc_score

import nucfl
from nucfl.evaluation.risk_metrics import Agreement
from nucfl.report import write_report
from nucfl.report.risk_distribution import plot_risks_by_outcome
from nucfl.use.adapt import adapt_model


@pytest.fixture
def base(tmp_path):
    tables = {name: patients(300, seed) for seed, name in enumerate(["north", "<b>south"])}
    data = {"sites": save(tmp_path, **tables), "label": "outcome", "ignore": ["mrn"]}
    return {"data": data, "model": {"name": "regression"}, "training": {"device": "cpu"}}


def card_of(folder):
    page = write_report(folder).read_text()
    card = re.search(r'id="model-card">(.*?)</section>', page, re.DOTALL)[1]
    assert "<b>" not in card
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", card)).split())


@pytest.mark.slow
def test_a_risks_card_agrees_with_its_test_set_and_with_what_predict_refers(run, tmp_path):
    test, new = save(tmp_path, test=patients(150, 8), new=patients(120, 9))
    changes = {"data.test_source": test, "data.units": {"age": "years"}}
    done = run(changes | {"evaluation.positive": "ill"})
    words, model, rows = card_of(done.path), nucfl.load(done.path), pd.read_csv(test)
    is_ill = rows.outcome == "ill"
    auroc = roc_auc_score(is_ill, model.predict_proba(rows)[:, 0])
    assert float(re.search(r"chance\) (\S+) \S+ to", words)[1]) == pytest.approx(auroc, abs=0.01)
    for expected in (
        'the risk that outcome is "ill"',
        "trained on 540 rows from 2 sites (<b>south, north)",
        f"measured on 150 rows: {is_ill.sum()} events",
        "a test set at the server",
        "did not validate it at any site",
        "declares no unit (data.units) for creatinine, pressure.",
        *done.summary["identity"].values(),
    ):
        assert (expected or "") in words
    high = float(re.search(r"age a number in years, from \S+ to (\S+)", words)[1])
    reasons = model.reasons_to_refer(rows[:2].assign(age=[high - 1, high + 1]))
    assert not reasons[0] and "age" in reasons[1]

    card, _ = adapt_model(done.path, type(tmp_path)(new), tmp_path / "own", [])
    words = card_of(tmp_path / "own")
    assert "like those of new." in words and "measured on 120 rows" in words
    assert card.identity.model_id in words and done.summary["identity"]["model_id"] in words


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes, said, unsaid",
    [
        ({"evaluation.folds": 3}, ["cut into 3 folds", "measured on 600 rows"], "test rows"),
        (
            {"model.name": "given", "model.risk_column": "risk", "data.holdout": 0},
            ["checked on 600 rows", "trained nothing", "measured on 600 rows"],
            "was trained on",
        ),
        (
            {
                "model.name": "linear",
                "rounds": 1,
                "privacy.epsilon": 5,
                "data.classes": ["ill", "well"],
                "data.bounds": {"*": [0, 250]},
                "data.categories": {"ward": ["east", "west"]},
            },
            ["noised", "Accuracy", "from 0 to 250", "could not be reported"],
            "Observed to expected",
        ),
    ],
)
def test_the_card_says_how_each_kind_of_run_was_measured(run, base, changes, said, unsaid):
    for path in base["data"]["sites"] if "model.risk_column" in changes else ():
        pd.read_csv(path).eval("risk = 1 / (1 + exp((age - 55) / 15))").to_csv(path, index=False)
        changes = changes | {"evaluation.positive": "well"}
    words = card_of(run(changes).path)
    assert all(each in words for each in said) and unsaid not in words, words


def test_the_risks_of_each_outcome_add_up_to_all_its_rows():
    bands = [
        Agreement.model_construct(rows=100, observed=cases, mean_risk=cases / 100)
        for cases in (10, 20, 70)
    ]
    others, cases = plot_risks_by_outcome(bands).axes[0].containers
    assert np.allclose([others.datavalues, cases.datavalues], [[45, 40, 15], [10, 20, 70]])
