"""`nucfl audit` gives a run's clinical metrics for any model's saved outputs."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from nucfl.cli import main
from nucfl.errors import InputError
from nucfl.use.audit import audit_file
from nucfl.use.audit.outputs import RiskOptions
from nucfl.use.audit.page import verdict_of


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    risk = expit(rng.normal(-0.5, 1.5, 600)).round(4)
    ill = rng.random(600) < risk
    frame = pd.DataFrame({"p_ill": risk, "true_label": np.where(ill, "ill", "well")})
    frame["Sex"] = rng.choice(["F", "f ", "M", ""], 600, p=[0.3, 0.2, 0.49, 0.01])
    frame["ward"], frame["id"], frame["age"] = "north", np.arange(600), rng.uniform(20, 90, 600)
    frame.loc[:14, ["p_ill", "true_label", "ward"]] = 0.65, "ill", "south"
    frame.loc[0, "true_label"] = "well"
    return frame


@pytest.fixture
def audit(tmp_path):
    def run(frame, **options):
        frame.to_csv(tmp_path / "outputs.csv", index=False)
        return audit_file(tmp_path / "outputs.csv", None, None, 20, RiskOptions(**options))

    return run


@pytest.mark.slow
def test_the_command_reports_risks_by_site_and_subgroup(frame, tmp_path, capsys):
    frame.to_csv(tmp_path / "outputs.csv", index=False)
    flags = ["--positive", "ILL", "--subgroup", "sex", "--site", "ward", "--out", tmp_path / "out"]
    with pytest.raises(SystemExit) as stop:
        main(["audit", *map(str, [tmp_path / "outputs.csv", *flags])])
    assert not stop.value.code
    clinical = json.loads((tmp_path / "out/audit.json").read_text())["clinical"]
    ill = frame.true_label == "ill"
    assert (clinical["positive"], clinical["observed"]) == ("ill", ill.sum())
    assert clinical["auroc"] == pytest.approx(roc_auc_score(ill, frame.p_ill), abs=1e-3)
    assert clinical["expected"] == pytest.approx(frame.p_ill.sum())
    shown = {name: each["rows"] for name, each in clinical["subgroups"]["sex"].items() if each}
    assert shown == {"f": frame.Sex.isin(["F", "f "]).sum()}  # "m" goes with the few blanks
    sentence = 'At "south", the predicted risk of "ill" may be too low: 65% on average, against 93%'
    assert sentence in capsys.readouterr().out
    page = (tmp_path / "out/report.html").read_text()
    assert all(words in page for words in ("withheld", "Net benefit", "twice the usual binary"))


@pytest.mark.parametrize("positive", ["ill", None])
def test_a_hospital_whose_risks_are_far_too_low_is_told_so(audit, frame, positive):
    verdict = verdict_of(audit(frame[:15], positive=positive))
    assert "is too low: 65% on average, against 93%" in " ".join(verdict.lines)
    assert "is too low" in verdict.headline and verdict.warns


def test_copies_of_each_patient_do_not_narrow_the_intervals(audit, frame):
    copies = frame.loc[frame.index.repeat(4)]
    once, grouped, naive = audit(frame), audit(copies, group="id"), audit(copies)
    for part, key in (("clinical", "auroc_interval"), ("all_rows", "ece_interval")):
        widths = [np.ptp(each[part][key]) for each in (once, grouped, naive)]
        assert widths[1] == pytest.approx(widths[0], rel=0.1)
        assert widths[2] < 0.7 * widths[0]


def test_one_class_of_many_is_taken_against_the_rest(tmp_path):
    rng = np.random.default_rng(0)
    probs, labels, old = (
        rng.dirichlet(np.ones(3), 300),
        rng.integers(0, 3, 300),
        np.arange(300) > 99,
    )
    np.savez(tmp_path / "x.npz", probs=probs, labels=labels, classes=["a", "b", "c"], old=old)
    found = audit_file(tmp_path / "x.npz", None, None, 20, RiskOptions("c", ["old"]))
    expected = roc_auc_score(labels[old] == 2, probs[old, 2])
    assert found["clinical"]["subgroups"]["old"]["True"]["auroc"] == pytest.approx(
        expected, abs=3e-3
    )
    assert "is worse than giving everyone the prevalence" in verdict_of(found).headline
    with pytest.raises(InputError, match="Give --positive"):
        audit_file(tmp_path / "x.npz", None, None, 20, RiskOptions(subgroups=["old"]))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"positive": "il"}, "no class il. Did you mean ill"),
        ({"subgroups": ["sx"]}, "no column sx"),
        ({"subgroups": ["age"]}, "600 values.*column of bands"),
        ({"group": "sex"}, "is empty"),
    ],
)
def test_a_bad_option_names_its_cause(audit, frame, options, cause):
    with pytest.raises(InputError, match=cause):
        audit(frame, **options)


@pytest.mark.parametrize("kind", [np.float32, np.float16])
@pytest.mark.parametrize("positive", [0, 1])
def test_a_narrow_risk_that_equals_a_threshold_reaches_it(tmp_path, kind, positive):
    rng = np.random.default_rng(0)
    tenths = rng.integers(1, 10, 600)
    labels = (rng.random(600) < tenths / 10).astype(int)
    np.savez(tmp_path / "a.npz", probs=(tenths / 10).astype(kind), labels=labels)
    frame = pd.DataFrame({"p_1": (tenths / 10).astype("f4"), "true_label": labels})
    frame.to_parquet(tmp_path / "a.parquet")
    cases = (tenths if positive else 10 - tenths)[labels == positive]
    for name in ("a.npz", "a.parquet"):
        result = audit_file(tmp_path / name, None, None, 20, RiskOptions(str(positive)))
        found = {row["threshold"]: row["sensitivity"] for row in result["clinical"]["thresholds"]}
        for tenth in (1, 3, 7, 9):
            assert found[tenth / 10] == pytest.approx((cases >= tenth).mean())
