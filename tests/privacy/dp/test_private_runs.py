"""Differential privacy through whole runs, at sites with a real gate and ledger."""

import json

import numpy as np
import pandas as pd
import pytest
from flwr.app import ConfigRecord
from real_sites import PRIVATE

from nucfl.calibration.calibrator import Calibrator
from nucfl.config.data import ReadOptions
from nucfl.data.dataset import Dataset
from nucfl.errors import InputError
from nucfl.privacy.dp.accounting import SiteBudget
from nucfl.privacy.dp.noise import SecretStream
from nucfl.privacy.dp.query import NoisedBins, TemperatureGaps
from nucfl.privacy.dp.scaling import check_agreed, declared_schema
from nucfl.protocol.answers import read_answer
from nucfl.protocol.messages import ENVELOPE, Instruction, encode_requests
from nucfl.protocol.records import (
    ARRAYS,
    METRICS,
    PENALTY,
    from_record,
    to_record,
)
from nucfl.runs.model import load_model
from nucfl.study.config import load_config


class StopError(Exception):
    pass


def stop_after(number):
    def on_round(record):
        if record["round"] == number:
            raise StopError

    return on_round


def spent(sites, name):
    return sites.ledger(name).spent()[0]


def update_in(reply):
    return from_record(reply.content[ARRAYS])["parameters"]


def description_in(reply):
    return json.loads(read_answer(reply, "description").text)


def test_a_private_run_learns_and_only_noised_or_declared_things_leave(run, rows, real_sites):
    sites = real_sites([rows(name, 3000, seed) for seed, name in enumerate("ab")])
    changes = {"training.batch_size": 200, "training.lr": 0.2, "decision.coverage": 0.9}
    summary = run(PRIVATE | changes, engine=sites).summary
    assert summary["raw"]["accuracy"] == pytest.approx(0.77, abs=0.07)
    assert summary["posthoc"]["rows"] == 600
    assert summary["decision"]["set_threshold"] is None

    assert not any("loss" in reply.content.get(METRICS, {}) for *_, reply in sites.exchanged)
    answered = {request for name in "ab" for request, _ in sites.answers(name)}
    assert answered == {"scaling", "temperature-gaps", "noised-bins"}
    assert all("noised" in line for line in sites.logs["a"][2:-1])
    assert spent(sites, "a") == 2


@pytest.mark.slow
def test_the_seed_does_not_repeat_a_private_run(run):
    assert not np.allclose(run(PRIVATE).vector, run(PRIVATE).vector, atol=1e-3)


def test_without_noise_clipping_or_sampling_it_is_plain_sgd(run, monkeypatch):
    monkeypatch.setattr(SecretStream, "add_noise", lambda _, g, __, then_scale: g.mul_(then_scale))
    shared = {"training.batch_size": 500, "calibration.loss": "none", "posthoc.method": "none"}
    shared |= {"data.classes": ["0", "1", "2"], "data.codes": [], "strategy.name": "scaffold"}
    private = run(shared | {"privacy.epsilon": 1, "privacy.clip": 1000})
    # Inputs without bounds are left as they are, so the plain run's must be too.
    monkeypatch.setattr("nucfl.data.schema.encoder.Encoder.forward", lambda _, raw: raw)
    np.testing.assert_allclose(private.vector, run(shared).vector, atol=1e-5)


def test_a_steps_noise_is_what_the_accountant_assumed(run, base, monkeypatch):
    monkeypatch.setattr("nucfl.privacy.dp.clipping.Clipper.accumulate", lambda *_: None)
    monkeypatch.setattr("nucfl.privacy.dp.clipping.why_dp_unsupported", lambda *_: None)
    changes = {"rounds": 1, "data.sites": base["data"]["sites"][:1], "model.name": "mlp"}
    changes |= {"training.momentum": 0, "training.weight_decay": 0, "privacy.clip": 0.5}
    first, second = run(PRIVATE | changes), run(PRIVATE | changes)
    budget = SiteBudget.of(load_config(first.path / "config.toml"), 36)
    assert budget.schedule.steps == 6
    expected = 0.05 * budget.multiplier * 0.5 / 16 * (2 * 6) ** 0.5
    assert (first.vector - second.vector).std() == pytest.approx(expected, rel=0.03)


def table(path, count, seed, extra=None):
    rng = np.random.default_rng(seed)
    age = rng.normal(60, 10, count).round()
    frame = pd.DataFrame({"age": age, "sex": rng.choice(["F", "M"], count)})
    frame["label"] = np.where(age + rng.normal(0, 5, count) > 60, "ill", "well")
    for column, value in (extra or {}).items():
        frame.loc[0, column] = value
    frame.to_csv(path, index=False)
    return str(path)


TABLE = {
    "privacy.epsilon": 5,
    "rounds": 1,
    "training.batch_size": 500,
    "data.classes": ["ill", "well", "unsure"],
    "data.bounds": {"age": [0, 120]},
    "data.categories": {"sex": ["F", "M", "X"]},
}


@pytest.mark.slow
def test_a_description_holds_nothing_from_inside_a_row(run, real_sites, tmp_path):
    odd = {"age": np.nan, "sex": "intersex", "label": "unsure"}
    sites = real_sites(
        [table(tmp_path / "a.csv", 4000, 1), table(tmp_path / "b.csv", 4000, 2, odd)]
    )
    result = run(TABLE, engine=sites)
    first, second = (description_in(sites.asked(name, "description")[0][1]) for name in "ab")
    assert first.pop("digest") != second.pop("digest")
    assert first == second

    schema = load_model(result.path / "model.safetensors")[1].data_schema
    assert schema.columns[1].categories == ["f", "m", "x"]
    assert schema.moments[0].mean == pytest.approx(60, abs=1.5)
    assert schema.moments[0].deviation == pytest.approx(10, abs=4)


@pytest.mark.slow
def test_the_hash_of_the_data_is_keyed_by_the_site(run, real_sites, tmp_path, monkeypatch):
    sites = real_sites()
    run(PRIVATE | {"rounds": 1}, engine=sites)
    message, reply = sites.asked("a", "description")[0]
    monkeypatch.setenv("NUCFL_HOME", str(tmp_path / "another home"))
    sites.folder = tmp_path / "another state"
    sites.start("a")
    digests = [description_in(each)["digest"] for each in (reply, sites.send_again("a", message))]
    assert digests[0] != digests[1]


def plan_with(message, key, **changes):
    plan = json.loads(Instruction.read(message).plan_json)
    return json.dumps(plan | {key: plan[key] | changes})


def test_the_hash_does_not_tell_whether_a_bound_moved_any_value(run, real_sites):
    sites = real_sites()
    run(PRIVATE | {"rounds": 1}, engine=sites)
    message, _ = sites.asked("a", "description")[0]
    unpaid, digests = json.loads(Instruction.read(message).plan_json) | {"experiment": "0"}, set()
    for high in (100, 200):
        unpaid["settings"]["data"]["bounds"] = {"*": [-100, high]}
        reply = sites.send_again("a", message, plan_json=json.dumps(unpaid))
        digests.add(description_in(reply)["digest"])
    assert len(digests) == 2


def test_a_schema_that_lacks_a_class_is_refused_whether_or_not_a_row_has_it(run, real_sites):
    sites = real_sites()
    run(PRIVATE | {"rounds": 1, "data.classes": ["0", "1", "2", "3"]}, engine=sites)
    message, _ = sites.asked("a", "delivery")[-1]
    plans = [
        plan_with(message, "data_schema", **changes)
        for name in "03"  # no row has the second
        for changes in (
            {"classes": ["x" if own == name else own for own in "0123"]},
            {"rare_classes": [name], "min_rows": 5},
        )
    ]
    for plan in plans:
        assert "does-not-fit" in sites.send_again("a", message, plan_json=plan).error.reason


def test_a_schema_cannot_ask_for_the_range_of_a_sites_pixels():
    x, reading = np.full((4, 2, 2), 200, np.float32), ReadOptions()
    train = Dataset(x, np.arange(4) % 2, ["0", "1"], "a", declared=True)
    own = declared_schema(train, reading, 4)
    check_agreed(own, own, "a")
    with pytest.raises(InputError, match="bytes"):
        check_agreed(own.model_copy(update={"pixel_range": "0 to 255"}), own, "a")


@pytest.mark.parametrize("key", ["data.classes", "data.bounds", "data.categories"])
def test_what_is_not_declared_is_refused_before_anything_is_spent(run, real_sites, tmp_path, key):
    sites = real_sites([table(tmp_path / "a.csv", 50, 1)])
    with pytest.raises(InputError, match=f"declare in advance.*{key}"):
        run({k: v for k, v in TABLE.items() if k != key}, engine=sites)
    assert spent(sites, "a") == 0


@pytest.mark.slow
def test_a_sites_cap_outlasts_runs_restarts_and_edits(run, rows, real_sites):
    sites = real_sites()
    sites.start("a", epsilon=3)
    with pytest.raises(InputError, match=r"a: it takes part only with differential privacy"):
        run(engine=sites)
    sites.start("a", epsilon=3)
    run(PRIVATE | {"rounds": 1}, engine=sites)
    rows("a", 61, 9)
    sites.start("a", epsilon=3)
    for changes, key in (({}, "epsilon"), ({"privacy.epsilon": 1, "privacy.delta": 1e-3}, "delta")):
        with pytest.raises(InputError, match=f"a: its privacy budget .*privacy.{key}"):
            run(PRIVATE | changes, engine=sites)
    assert spent(sites, "b") == 2
    with pytest.raises(InputError, match="only if its operator agrees"):
        run(PRIVATE | {"privacy.epsilon": 1, "data.missing": ["57"]}, engine=sites)
    run(PRIVATE | {"privacy.epsilon": 1, "rounds": 1}, engine=sites)
    assert spent(sites, "a") == 3


def test_a_private_run_resumes_within_its_budget_and_keeps_its_rounds(run, real_sites, tmp_path):
    sites, out = real_sites(), tmp_path / "out"
    changes = PRIVATE | {"strategy.name": "scaffold"}
    with pytest.raises(StopError):
        run(changes, out, sites, on_round=stop_after(1))
    for key, value in (("rounds", 4), ("privacy.epsilon", 3), ("decision.coverage", 0.9)):
        with pytest.raises(InputError, match=f"{key} was .* cannot become"):
            run(changes | {key: value}, out, sites, resume=True)
    for name in "abc":
        sites.start(name)
    finished = run(changes, out, sites, resume=True)
    assert [len(line["clients"]) for line in finished.history] == [3, 3, 3]
    assert run(changes, out, sites, resume=True).summary["raw"] == finished.summary["raw"]
    assert spent(sites, "a") == 2


def test_a_server_that_asks_for_more_gets_nothing_new(run, real_sites):
    sites = real_sites()
    sites.start("a", share="samples")
    run(PRIVATE, engine=sites)
    message, reply = sites.asked("a", "update")[-1]
    sites.start("a", share="samples")
    np.testing.assert_array_equal(update_in(sites.send_again("a", message)), update_in(reply))
    assert "budget-spent" in sites.send_again("a", message, round=4).error.reason

    message, _ = sites.asked("a", "delivery")[-1]
    exact = dict.fromkeys(("slopes", "gap", "samples"), "{}") | {"test": '{"bins": 5}'}
    again = encode_requests([NoisedBins(bins=7, calibrator=Calibrator())])
    reply = sites.send_again("a", message, requests=exact | again)
    assert dict(reply.content[ENVELOPE]) == {"noised-bins.refusal": "budget-spent"}

    plan = json.loads(Instruction.read(message).plan_json)
    for settings, code in (
        ({"seed": 1}, "terms-changed"),
        ({"calibration": {"loss": "dca"}}, "not-private"),
    ):
        other = json.dumps(plan | {"settings": plan["settings"] | settings})
        assert code in sites.send_again("a", message, plan_json=other).error.reason


def test_a_model_that_overflows_gets_the_same_kind_of_answer(run, real_sites):
    sites = real_sites()
    with pytest.raises(StopError):
        run(PRIVATE, engine=sites, on_round=stop_after(1))
    message, _ = sites.asked("a", "update")[-1]
    arrays = from_record(message.content[ARRAYS])
    message.content[ARRAYS] = to_record({k: np.full_like(a, 3e38) for k, a in arrays.items()})
    query = TemperatureGaps()
    reply = sites.send_again("a", message, round=2, requests=encode_requests([query]))
    assert np.isfinite(read_answer(reply, query.name).sums["gaps"]).all()


def test_a_penalty_that_only_the_message_names_is_refused(run, real_sites):
    sites = real_sites()
    with pytest.raises(StopError):
        run(PRIVATE, engine=sites, on_round=stop_after(1))
    message, _ = sites.asked("a", "update")[-1]
    message.content[PENALTY] = ConfigRecord({"loss": "dca", "weight": 1.0, "factor": 1.0})
    assert "not-implied" in sites.send_again("a", message, round=2).error.reason


def test_global_dca_is_steered_by_a_noised_gap_or_refused(run, rows, real_sites):
    changes = PRIVATE | {"calibration.loss": "global-dca", "training.batch_size": 1000}
    sites = real_sites()
    with pytest.raises(InputError, match=r"noise would move the gap .* Use \"none\""):
        run(changes, engine=sites)
    assert spent(sites, "a") == 0
    result = run(changes, engine=real_sites([rows("d", 6000)]))
    assert result.history[-1]["pressure"] != 0
    assert result.history[-1]["clients"]["d"]["beta"] > 0
    assert result.summary["temperature"]


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        *(("calibration.loss", name, "couples the rows") for name in ("dca", "mdca", "mmce")),
        ("calibration.loss", "toys:scaled", "per_row"),
        *(("strategy.name", name, "more than one gradient") for name in ("fedsam", "fedspeed")),
        ("strategy.name", "fedlc", "class counts"),
        ("strategy.name", "ccvr", "cannot be noised"),
        ("posthoc.method", "fedcal", "no noised form"),
        ("posthoc.source", "donated", "single rows"),
        ("training.keep", "best", "exact loss"),
        ("model.name", "toys:normed", "BatchNorm"),
    ],
)
def test_an_invalid_choice_is_refused_with_an_alternative(run, key, value, reason):
    with pytest.raises(InputError, match=rf"{key} = '{value}' cannot go .*{reason}.*\. Use "):
        run(PRIVATE | {key: value})


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"privacy.secure_aggregation": True, "strategy.name": "scaffold"},
        {"strategy.name": "fedmr", "model.name": "toys:with_dropout"},
        {"strategy.name": "feddyn", "model.name": "toys:partly_frozen", "training.batch_size": 1},
    ],
)
def test_other_valid_choices_run(run, changes):
    assert np.isfinite(run(PRIVATE | changes | {"rounds": 2, "training.epochs": 1}).vector).all()


def test_with_no_loss_chosen_a_valid_one_is_picked_and_named(caplog):
    assert load_config({"privacy.epsilon": 1}).calibration.loss == "none"
    assert "dca, is not private" in caplog.text
    with pytest.raises(InputError, match="do nothing without"):
        load_config({"privacy.delta": 1e-6})
