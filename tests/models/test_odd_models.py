import numpy as np
import pytest
from sklearn.metrics import log_loss

import nucfl
from nucfl import InputError, RunError
from nucfl.models.trial import try_model

HARMLESS = ["Squeezes", "ReturnsATuple", "ReturnsANamedTuple", "ReturnsAnObject", "ReturnsADict"]


@pytest.mark.slow
@pytest.mark.parametrize("model", [*HARMLESS, "EditsItsInput", "scripted"])
def test_it_trains_as_the_plain_model_does_and_predicts_one_row(run, model):
    settings = {"strategy.name": "fedsam", "training.batch_size": 35}  # a last batch of one row
    odd, plain = run({**settings, "model.name": f"odd_models:{model}"}), run(settings)
    assert np.array_equal(odd.vector, plain.vector) and not odd.summary["notes"]
    row = np.ones((1, 4), "f4")
    assert nucfl.load(odd.path).predict_proba(row) == pytest.approx(
        nucfl.load(plain.path).predict_proba(row)
    )
    assert (row == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "model, words",
    [
        ("EndsInSoftmax", "ends in a softmax"),
        ("EndsInSigmoid", "ends in a sigmoid"),
        ("AlwaysDrops", "partly random"),
        ("CentresItsBatch", "other rows in its batch"),
    ],
)
def test_odd_outputs_stop_the_run_until_they_are_confirmed(run, tmp_path, model, words):
    changes = {"model.name": f"odd_models:{model}", "rounds": 1}
    with pytest.raises(InputError, match=rf'(?s){words}.*confirm = \["model"\]'):
        run(changes, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert run({**changes, "data.confirm": ["model"]}).summary["rounds"] == 1


@pytest.mark.parametrize(
    "model",
    [
        "EndsInLogSoftmax",
        "LogsItsSoftmax",
        "ShrinksItsLogits",
        "ScalesACosine",
        "StartsFromAFreshState",
    ],
)
def test_sound_logits_pass_the_trial(model):
    assert not try_model(f"odd_models:{model}", (4,), 3, None, False, False).problems


@pytest.mark.parametrize(
    "model, words",
    [
        ("TrainsOnSoftmax", "ends in a softmax"),
        ("EndsInTanh", "ends in a tanh"),
        ("PredictsWithSigmoid", "ends in a sigmoid"),
        ("SpellsOutASigmoid", "a sigmoid or the like"),
        ("NormalisesTwice", "a softmax, a sigmoid or the like"),
        ("MixesRowsBehindAZero", "other rows in its batch"),
        ("KeepsAPlainWeight", "not registered"),
        ("TakesARoot", "negative inputs"),
        ("RunsAlongItsBatch", "batch_first"),
        ("ListsALayer", "nn.ModuleList"),
    ],
)
def test_the_trial_notices_quieter_mistakes(model, words):
    [problem] = try_model(f"odd_models:{model}", (4,), 3, None, False, False).problems
    assert words in problem


@pytest.mark.parametrize(
    "model, words",
    [
        ("FailsInTraining", "fails in training mode: RuntimeError"),
        ("SqueezesItsInput", "fails in evaluation mode on one row"),
        ("Detaches", "no gradient"),
        ("Predicts", "tensor of floats"),
        ("Transposes", r"shape \(3, 2\)"),
        ("ProjectsUnseeded", "two copies"),
        ("HasExtraState", "holds _extra_state"),
        ("KeepsItsBatch", "shape of its buffer batch"),
    ],
)
def test_what_cannot_work_is_refused_before_round_1(run, tmp_path, model, words):
    with pytest.raises(InputError, match=words) as raised:
        run({"model.name": f"odd_models:{model}"}, tmp_path / "out")
    assert "resume" not in str(raised.value) and not (tmp_path / "out").exists()


def test_a_model_that_needs_two_rows_is_refused_only_if_a_batch_has_one(run):
    model = {"model.name": "odd_models:NeedsTwoRowsToTrain"}
    assert run(model).summary["raw"]["accuracy"] > 0.5
    with pytest.raises(InputError, match=r"another training\.batch_size"):
        run({**model, "training.batch_size": 35})


def test_a_loss_that_is_not_a_mean_is_refused(run):
    with pytest.raises(InputError, match="batch's mean"):
        run({"calibration.loss": "odd_models:row_losses"})


def test_a_failure_that_every_site_has_does_not_advise_a_resume(run, rows):
    data = {"sites": [rows("ill", 7)], "holdout": 0, "test": 0}
    with pytest.raises(RunError, match="ValueError") as raised:
        run({"data": data, "calibration.loss": "toys:fails_on_seven_rows"})
    assert "resume" not in str(raised.value)


def test_the_server_measures_the_model_that_predict_loads(run, rows):
    test = rows("test", 200, 8)
    result = run({"model.name": "odd_models:Projects", "data.test_source": test})
    probs = nucfl.load(result.path).predict_proba(np.load(test)["x"])
    assert result.summary["calibrated"]["nll"] == pytest.approx(
        log_loss(np.load(test)["y"], probs), abs=1e-5
    )


def test_a_parameter_without_a_gradient_that_training_changes_still_travels(run):
    assert np.abs(run({"model.name": "odd_models:KeepsAnAverage"}).weights["average"]).min() > 0


def test_evaluation_leaves_no_trace_in_a_sites_update(run):
    model = {"model.name": "odd_models:CountsItsRows"}
    assert run(model).weights["seen"] == run({**model, "evaluation.every": 0}).weights["seen"]
