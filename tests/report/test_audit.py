import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, softmax
from sklearn.metrics import brier_score_loss

from nucfl.calibration import ece, fit_temperature, sce
from nucfl.cli import main
from nucfl.errors import InputError
from nucfl.use.audit import audit_file
from nucfl.use.audit.page import metric_rows, write_audit

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(0, 4, (400, 3))
LABELS = (LOGITS / 2 + RNG.gumbel(size=(400, 3))).argmax(1)
PROBS = softmax(LOGITS, 1)
NAMES = np.array(["owl", "cat", "dog"])


@pytest.fixture
def audit(tmp_path):
    """Audits arrays as an .npz file, or a table's text or columns as a CSV file."""

    def run(content, kind=None, label=None, csv=None):
        path = tmp_path / "outputs.csv"
        if isinstance(content, str):
            path.write_text(content)
        elif csv is not None:
            pd.DataFrame(content).to_csv(path, **{"index": False, **csv})
        else:
            np.savez(path := path.with_suffix(".npz"), **content)
        return audit_file(path, kind, label, 15)

    return run


def assert_right(result, logits=LOGITS, labels=LABELS, cut=200):
    temperature = fit_temperature(logits[:cut], labels[:cut])
    assert result["temperature"] == pytest.approx(temperature)
    for stage, divisor in (("raw", 1), ("calibrated", temperature)):
        probs, truth = softmax(logits[cut:] / divisor, 1), labels[cut:]
        nll = -np.log(probs[np.arange(len(truth)), truth]).mean()
        found = [result[stage][key] for key in ("ece", "sce", "nll")]
        assert found == pytest.approx([ece(probs, truth, 15), sce(probs, truth, 15), nll])


def columns(scores, names):
    return dict(zip(names, scores.T, strict=True))


@pytest.mark.parametrize(
    ("arrays", "assumed"),
    [
        ({"logits": LOGITS, "labels": LABELS}, "logits, because rows do not sum to 1"),
        ({"predictions": PROBS, "ground_truth": LABELS[:, None]}, "because each row sums to 1"),
        ({"logits": PROBS, "y": 1.0 * LABELS}, "probabilities, because"),
        ({"log_probs": log_softmax(LOGITS, 1), "targets": np.eye(3)[LABELS]}, "are logits"),
        ({"probs": 100 * PROBS, "y_true": NAMES[LABELS], "classes": NAMES}, "percentages"),
    ],
)
def test_arrays_are_fitted_on_the_first_half_and_measured_on_the_second(audit, arrays, assumed):
    result = audit(arrays)
    assert_right(result)
    assert assumed in " ".join(result["assumptions"])
    assert result["all_rows"]["ece"] == pytest.approx(ece(PROBS, LABELS, 15))
    assert result["notes"] == []


@pytest.mark.parametrize("pattern", ["{part}_{name}", "{name}_{part}"])
def test_validation_rows_fit_and_test_rows_measure(audit, pattern):
    arrays = {
        pattern.format(part=part, name=name): values[rows]
        for part, rows in (("test", slice(120, None)), ("val", slice(120)))
        for name, values in (("logits", LOGITS), ("labels", LABELS))
    }
    assert_right(audit(arrays), cut=120)


def test_kind_and_label_settle_what_the_file_leaves_open(audit):
    assert_right(audit({"scores": PROBS, "grade": LABELS}, "logits", "grade"), logits=PROBS)


@pytest.mark.parametrize(
    "csv", [{}, {"index": True}, {"sep": ";", "decimal": ","}, {"sep": "\t", "encoding": "utf-16"}]
)
@pytest.mark.parametrize(
    "table",
    [
        {**columns(LOGITS[:, ::-1], ["logit_2", "logit_1", "logit_0"]), "label": LABELS},
        {"Target": LABELS + 1, **columns(PROBS, ["p1", "p2", "p3"]), "weight": PROBS[:, 0]},
        {"y": LABELS, **columns(PROBS, ["p1", "p2", "p3"])},
        {"id": np.arange(400.0), "file": "x.png", **columns(LOGITS, NAMES), "truth": NAMES[LABELS]},
        {
            "label": NAMES[PROBS.argmax(1)],
            "confidence": PROBS.max(1),
            **columns(PROBS, [f"p({name.upper()})" for name in NAMES]),
            "true label": NAMES[LABELS],
        },
    ],
)
def test_tables_give_the_same_result_as_arrays(audit, table, csv):
    assert_right(audit(table, csv=csv))


def test_a_single_column_is_the_second_of_two_classes(audit):
    logits, labels = np.column_stack([np.zeros(400), LOGITS[:, 1] / 2]), 1 * (LABELS == 1)
    chance, words = softmax(logits, 1)[:, 1], np.array(["well", "ill"])[labels]
    assert_right(audit({"logits": logits[:, 1], "labels": labels == 1}), logits, labels)
    assert_right(audit({"probability": chance, "label": labels}, csv={}), logits, labels)
    assert_right(audit({"p_ill": chance, "label": words}, csv={}), logits, labels)


@pytest.mark.parametrize(
    "table",
    [
        {"true_label": LABELS, "pred_label": 1.0 * PROBS.argmax(1), "confidence": PROBS.max(1)},
        {"Confidence": 100 * PROBS.max(1), "correct": PROBS.argmax(1) == LABELS},
    ],
)
def test_top_labels_are_measured_on_all_rows_with_no_temperature(audit, table):
    result = audit(table, csv={})
    assert result["raw"]["ece"] == pytest.approx(ece(PROBS, LABELS, 15))
    assert result["raw"]["risk_curve"]["errors"][0] == (PROBS.argmax(1) != LABELS).sum()
    assert result["temperature"] is result["calibrated"] is None


def test_a_rounded_zero_on_a_true_class_does_not_set_the_temperature(audit):
    rounded = PROBS.round(3)
    rounded[0] = np.eye(3)[LABELS[0] - 1]
    result = audit({"probs": rounded, "labels": LABELS})
    assert result["temperature"] == pytest.approx(fit_temperature(LOGITS[:200], LABELS[:200]), 0.15)
    assert "a probability of 0 is 0.0005" in " ".join(result["assumptions"])


def test_a_sorted_file_is_divided_at_random(audit):
    order = LABELS.argsort()
    result = audit({"logits": LOGITS[order], "labels": LABELS[order]})
    assert "drawn at random" in " ".join(result["assumptions"]) and not result["notes"]
    plain = audit({"logits": LOGITS, "labels": LABELS})
    assert result["temperature"] == pytest.approx(plain["temperature"], rel=0.15)
    assert result["raw"]["accuracy"] == pytest.approx(plain["all_rows"]["accuracy"], abs=0.05)


def test_predictions_taken_for_the_truth_are_pointed_out(audit):
    assert "own predictions" in audit({"logits": LOGITS, "labels": LOGITS.argmax(1)})["notes"][-1]


def test_a_column_or_prediction_that_no_label_names_is_pointed_out(audit):
    table = {**columns(LOGITS, NAMES), "age": PROBS[:, 0], "label": NAMES[LABELS]}
    assert "No row's label is age" in audit(table, csv={})["assumptions"][2]
    result = audit("label,pred,confidence\ncat,Cat,0.9\ndog,dgo,0.8\n")
    assert "No row's true label is dgo" in result["assumptions"][0]
    assert result["raw"]["accuracy"] == 0.5


def spoiled(scores, value):
    scores = scores.copy()
    scores[7, 1] = value
    return scores


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"x": LOGITS}, "holds x. It needs an array named logits"),
        ({"val_logits": LOGITS, "logits": LOGITS, "labels": LABELS}, "no val_labels"),
        ({"logits": LOGITS, "labels": LABELS[1:]}, r"\(399,\)"),
        ({"logits": LOGITS, "labels": LABELS + 1}, "3 is no class"),
        ({"logits": LOGITS, "labels": NAMES[LABELS]}, "needs an array `classes`"),
        ({"logits": LOGITS, "labels": LABELS.astype(object)}, "never unpickled"),
        ({"predictions": LABELS, "labels": LABELS}, "floating-point"),
        ({"logits": spoiled(LOGITS, np.nan), "labels": LABELS}, r"logits\[7\] holds NaN"),
        ({"scores": spoiled(PROBS, 3), "labels": LABELS}, r"scores\[7\]: .*--kind logits"),
        ({"scores": PROBS / 2, "labels": LABELS}, "sum to 0.5"),
        ({"logits": LOGITS[:1], "labels": LABELS[:1]}, "only row"),
        ("", "empty"),
        ("label,p0,p1\n", "no rows"),
        ("0,0.2,0.8\n1,0.3,0.7\n", "--label"),
        ("label,pred\n1,1\n0,1\n", "no outputs"),
        ("label,p0,p1\n0,0.2,0.8\n1,oops,0.7\n", "row 3, column p0: 'oops'"),
        ("label,p0,p1\n0,0.2,0.8\n,0.3,0.7\n", "row 3, column label"),
        ("label,p_a,p_b\na,0.2,0.8\nc,0.3,0.7\n", "row 3, column label: 'c' is no class"),
        ("label,p0,p1\n0,0.2,0.8\n1,0.3,0.3\n", "row 3: .* sum to 0.6"),
        ("label,prob\ncat,0.2\ndog,0.3\n", "not 0 or 1"),
        ("label,pred,confidence\n1,1,0.9\n0,1,1.7\n", "row 3, column confidence"),
        ("label,pred,confidence\n" + "cat,0,0.9\n" * 30, "no class in common"),
    ],
)
def test_bad_input_names_the_place_and_the_cause(audit, content, cause):
    with pytest.raises(InputError, match=cause):
        audit(content)


def test_the_command_prints_writes_and_spares_other_folders(tmp_path, monkeypatch, capsys):
    def status(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["audit", *arguments])
        return ended.value.code

    monkeypatch.chdir(tmp_path)
    np.savez("net.npz", logits=LOGITS, labels=LABELS)
    assert status("net.npz", "--bins", "15") == 0
    result = json.loads((tmp_path / "net-audit" / "audit.json").read_text())
    assert_right(result)
    shown = capsys.readouterr().out
    assert "Assumed: The outputs are logits" in shown
    assert "The model is overconfident" in shown
    page = (tmp_path / "net-audit" / "report.html").read_text(encoding="utf-8")
    assert f"T = {result['temperature']:.4f}" in page
    assert status("net.npz", "--out", ".") == status("gone.npz") == 2
    assert status("net.npz", "--kind", "probabilities") == 2


def test_the_brier_score_of_two_classes_is_marked_as_twice_the_usual_one(audit):
    risks, ill = PROBS[:, 0], (LABELS == 0).astype(int)
    rows = metric_rows(audit({"probs": risks, "labels": ill}))
    [(name, *_, shown)] = [row for row in rows if "Brier" in row[0]]
    assert "twice" in name
    assert float(shown) == pytest.approx(2 * brier_score_loss(ill, risks), abs=1e-4)


@pytest.mark.slow
def test_an_audit_does_not_load_pytorch(tmp_path):
    np.savez(tmp_path / "x.npz", logits=np.eye(2)[[0, 1] * 20], labels=[0, 1, 1, 1] * 10)
    command = [sys.executable, "-X", "importtime", "-m", "nucfl", "audit", "x.npz"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "matplotlib" in imported and "torch" not in imported


def test_a_risk_also_gets_a_slope_and_an_intercept(audit, tmp_path):
    rng = np.random.default_rng(1)
    truth = rng.normal(-1.5, 1.5, 4000)
    labels, margins = (truth + rng.logistic(size=4000) > 0).astype(int), 4 * (truth + 1)
    result = audit({"logits": np.column_stack([0 * margins, margins]), "labels": labels})
    fit = result["logistic"]
    assert (fit["slope"], fit["intercept"]) == pytest.approx((0.25, -1), rel=0.1)
    assert fit["calibrated"]["nll"] < result["calibrated"]["nll"] - 0.03
    assert f"Slope {fit['slope']:.4f}, intercept {fit['intercept']:+.4f}" in metric_rows(result)[0]
    assert f"add <strong>{fit['intercept']:.4f}" in write_audit(result, tmp_path / "a").read_text()
    assert audit({"logits": LOGITS, "labels": LABELS})["logistic"] is None


def test_unrelated_columns_are_not_scored_as_logits(audit):
    table = {"y_true": LABELS, "risk": LOGITS[:, 0], "bmi": LOGITS[:, 1], "age": LOGITS[:, 2]}
    with pytest.raises(InputError, match=r"nothing shows that risk, bmi.* are the outputs"):
        audit(table, csv={})
    numbered = dict(zip(["y_true", "z0", "z1", "z2"], table.values(), strict=True))
    assert audit(table, "logits", csv={})["raw"] == audit(numbered, csv={})["raw"]
