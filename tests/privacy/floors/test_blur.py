"""What real sites send cannot be solved for their rows. Each attempt works without the blur."""

from collections import defaultdict

import numpy as np
import pytest
from patients import STUDY, floored_sites, patients, save
from scipy.optimize import least_squares
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from nucfl.calibration.query import BlurredPredictions, StoredPredictions
from nucfl.client.gate import Protection
from nucfl.data.schema.encoder import Encoder
from nucfl.privacy.blur import Blur, blur_logits
from nucfl.protocol.answers import read_answer
from nucfl.protocol.messages import Instruction
from nucfl.protocol.records import UPDATE_NORM, from_record
from nucfl.protocol.requests import BETA, LOSS
from nucfl.strategies.updates import read_metrics
from nucfl.tasks import known_queries


@pytest.fixture
def base():
    return STUDY | {"privacy": {"secure_aggregation": "updates"}}


@pytest.fixture(params=[True, False], ids=["blurred", "exact"])
def is_blurred(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(Blur, "answer", Protection.answer)
    return request.param


def start(tmp_path, size=100):
    return floored_sites(save(tmp_path, a=patients(size, 0), b=patients(size, 1)), tmp_path)


def sent_weights(message):
    return from_record(message.content["arrays"])["parameters"].astype(float)


def linear_margin(message):
    """The weights and the bias of the first class's log-odds."""
    weights, bias = np.split(sent_weights(message), [-2])
    return np.append(np.subtract(*weights.reshape(2, -1)), np.subtract(*bias))


def own_rows(sites, name, split):
    rows = sites.sites[name]._admitted[-1]
    raw, labels = rows.tensors(split)
    return Encoder(rows.plan.agreed)(raw).double().numpy(), labels.numpy()


def blur(margins, labels, strength, seed, people=None):
    logits = np.column_stack([np.zeros(len(margins)), margins])
    people = np.arange(len(labels)) if people is None else people
    return np.diff(blur_logits(logits, labels, people, 5, strength, np.random.default_rng(seed)))[
        :, 0
    ]


@pytest.mark.slow
def test_the_rounds_sums_do_not_pin_down_five_test_rows(run, tmp_path, is_blurred):
    """The solver is given the labels and the wards, and starts beside the truth."""
    changes = {"rounds": 15, "data.test": 0.05, "evaluation.every": 1, "training.batch_size": 5}
    run(changes | {"training.lr": 0.2}, engine=(sites := start(tmp_path)))
    (x, labels), replies = own_rows(sites, "a", "test"), sites.asked("a", "test")
    models = np.array([linear_margin(message) for message, _ in replies])
    sums = [read_answer(reply, "test").sums for _, reply in replies]
    seen, is_first = [[own["by_class"][1, 0].sum(), *own["losses"]] for own in sums], labels == 0

    def misfit(numbers):
        z = models @ np.column_stack([numbers.reshape(5, 3), x[:, 3:], np.ones(5)]).T
        parts = expit(z), np.logaddexp(0, z) - z * is_first, 2 * (expit(z) - is_first) ** 2
        return (np.sum(parts, 2).T - seen).ravel()

    errors = abs(least_squares(misfit, x[:, :3].ravel() + 0.01).x - x[:, :3].ravel())
    assert errors.mean() > 0.3 if is_blurred else errors.max() < 0.001


def test_the_last_replies_do_not_give_the_logit_of_the_only_case(run, tmp_path, is_blurred):
    """Near weights of 0, the log loss less the summed probabilities is that logit."""
    table = patients(100, 0).assign(outcome="well")
    table.loc[:7, "outcome"] = "ill"
    sites = floored_sites(save(tmp_path, a=table, b=patients(100, 1)), tmp_path)
    one_case = {"data.test": 0.15, "data.group": "none"}  # this split has a single case
    run(one_case | {"training.lr": 1e-7, "posthoc.method": "none"}, engine=sites)
    (x, labels), [(message, reply)] = own_rows(sites, "a", "test"), sites.asked("a", "assessment")
    logits, sums = (
        np.c_[x, np.ones(15)] @ linear_margin(message),
        read_answer(reply, "assessment").sums,
    )
    found = 2 * sums["raw/by_class"][1, 0].sum() - 15 - sums["raw/losses"][0] + 15 * np.log(2)
    error = abs(found - logits[labels == 0].item()) / logits.std()
    assert error > 0.01 if is_blurred else error < 1e-4


@pytest.mark.slow
def test_a_unit_that_one_patient_activates_does_not_give_their_row(run, tmp_path, is_blurred):
    changes = {"model.name": "mlp", "rounds": 5, "data": {"limit": 12, "holdout": 0, "test": 0}}
    run(changes | {"training": {"lr": 0.3, "weight_decay": 0}}, engine=(sites := start(tmp_path)))
    changes = np.diff([sent_weights(message) for message, _ in sites.asked("a", "update")], axis=0)
    weights, bias = changes[:, :1000].reshape(-1, 5), changes[:, 1000:1200].ravel()
    guesses = weights[bias != 0] / bias[bias != 0, None]
    rows = np.concatenate([own_rows(sites, name, "train")[0] for name in "ab"])
    nearest = abs(guesses[:, None] - rows).max(2).min()
    assert nearest > 0.03 if is_blurred else nearest < 1e-4


@pytest.mark.slow
def test_a_linear_update_is_exact_and_the_figures_beside_it_are_not(run, tmp_path, monkeypatch):
    changes, sent = {"rounds": 2, "training.epochs": 2, "training.keep": "last"}, []
    for folder in (tmp_path / "blurred", tmp_path / "exact"):
        folder.mkdir()
        vector = run(changes, engine=(sites := start(folder, 30))).vector
        details = read_metrics(sites.asked("a", "update")[-1][1])
        sent.append((vector, np.array([details[key] for key in (LOSS, BETA, UPDATE_NORM)])))
        monkeypatch.setattr(Blur, "answer", Protection.answer)
    assert np.array_equal(sent[0][0], sent[1][0])
    moved = abs(sent[0][1] / sent[1][1] - 1)
    assert moved.min() > 0 and moved.max() < 0.2


@pytest.mark.slow
def test_whatever_is_asked_of_model_after_model_is_blurred_fully_and_repeats(run, tmp_path):
    sites = start(tmp_path)
    changes = {"rounds": 4, "evaluation.every": 1, "calibration.loss": "global-dca"}
    changes |= {"model.name": "mlp", "training.keep": "best", "strategy.name": "scaffold"}
    changes |= {"data.sites": list(map(str, sites.paths.values())), "data.holdout": 0.3}
    real, simulated = run(changes, engine=sites), run(changes)
    assert np.array_equal(real.vector, simulated.vector)
    assert real.summary["raw"] == simulated.summary["raw"]
    models = defaultdict(set)
    for _, message, _ in sites.exchanged:
        for name in Instruction.read(message).requests if "arrays" in message.content else ():
            models[name].add(sent_weights(message).tobytes())
    repeated = [query for query in known_queries() if len(models[query.name]) > 1]
    assert len(repeated) == 3 and {query.blurred for query in repeated} == {"fully"}
    assert "test rows, in cells of at least 5 people and blurred" in str(sites.logs["a"])


def test_a_large_splits_final_loss_is_exact(run, tmp_path):
    sites = start(tmp_path)
    run({"data.test": 0.4, "posthoc.method": "none"}, engine=sites)
    (x, labels), [(message, reply)] = own_rows(sites, "a", "test"), sites.asked("a", "assessment")
    logits = np.c_[x, np.ones(40)] @ linear_margin(message)
    loss = read_answer(reply, "assessment").sums["raw/losses"][0]
    assert loss == pytest.approx((np.logaddexp(0, logits) - logits * (labels == 0)).sum(), rel=1e-6)
    assert sites.sites["a"]._admitted[-1].floor == 5


def test_a_last_digit_of_the_rate_changes_no_noise(run, tmp_path):
    """Machines round differently, and a simulation must still give a real run's weights."""
    changes = {
        "model.name": "mlp",
        "rounds": 2,
        "data.sites": list(map(str, start(tmp_path).paths.values())),
    }
    first, second = (run(changes | {"training.lr": rate}) for rate in (0.05, 0.0500001))
    assert 0 < abs(first.vector - second.vector).max() < 1e-5
    assert first.summary["temperature"] == pytest.approx(second.summary["temperature"], rel=1e-3)


def test_each_class_gets_the_same_noise_in_all_however_few_hold_it():
    margins, labels = np.random.default_rng(0).normal(size=200), np.arange(200) < 1
    noise = np.array([blur(margins, 1 * labels, "fully", seed) - margins for seed in range(300)])
    assert [noise[:, own].sum(1).std() for own in (labels, ~labels)] == pytest.approx(
        [0.7, 0.7], abs=0.12
    )


def test_one_persons_rows_do_not_average_their_noise_away():
    margins, people = np.random.default_rng(0).normal(size=60), np.arange(60) // 10
    noise = (blur(margins, people % 2, "fully", 0, people) - margins).reshape(6, 10)
    assert np.ptp(noise, axis=1).max() < 1e-9 < abs(noise).min()


def test_final_figures_survive_small_sites_and_a_wild_value():
    rng = np.random.default_rng(0)
    margins = rng.normal(-1, 1.5, (200, 30))
    labels = 1 * (rng.random(margins.shape) < expit(margins))
    margins[:, 0] = 1e6
    blurred = [
        blur(*site, "lightly", seed) for seed, site in enumerate(zip(margins, labels, strict=True))
    ]
    exact, shown = (roc_auc_score(labels.ravel(), np.ravel(own)) for own in (margins, blurred))
    assert 0 < abs(exact - shown) < 0.001


def test_final_figures_keep_the_logits_that_many_share():
    margins, labels = np.array([-1.0] * 20 + [1.0] * 20 + [0.5]), np.arange(41) % 2
    assert np.flatnonzero(blur(margins, labels, "lightly", 0) != margins).tolist() == [40]
    assert np.array_equal(blur(margins[:40], labels[:40], "lightly", 0), margins[:40])
    assert (blur(margins, labels, "fully", 0) != margins).all()


def test_what_a_network_adds_is_blurred_by_its_own_size():
    rng, labels = np.random.default_rng(0), np.arange(20) % 2
    alone, added = rng.normal(size=(20, 2)), 0.001 * rng.normal(size=(20, 2))
    shown = BlurredPredictions(
        StoredPredictions(alone + added, labels, regression_logits=alone),
        lambda logits, _: blur_logits(logits, labels, np.arange(20), 5, "fully", rng),
    )
    assert (shown.regression_logits - alone).std() > 0.05
    assert 0.0001 < (shown.logits - shown.regression_logits - added).std() < 0.001
