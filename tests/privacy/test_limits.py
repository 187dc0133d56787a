"""What a real site refuses, whatever its operator has approved."""

import json
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord
from patients import STUDY, floored_sites, patients, save, sent_moments

from nucfl import InputError, RunError
from nucfl.client.training import Batches
from nucfl.config.data import ReadOptions
from nucfl.data import read_site
from nucfl.data.schema.encoder import Encoder
from nucfl.errors import Fault
from nucfl.privacy.limits import check_limits
from nucfl.protocol.faults import read_error
from nucfl.protocol.messages import Instruction
from nucfl.protocol.records import PENALTY, from_record
from nucfl.strategies.algorithms import ALGORITHMS, choose_algorithm
from nucfl.study.config import load_config, load_real_config

EXAMPLES = Path(__file__).parents[2] / "examples"
MASKED = {"privacy.secure_aggregation": "updates"}
FORGETFUL = {"training.lr": 0.01, "training.momentum": 0}


@pytest.fixture
def base():
    return STUDY


@pytest.fixture
def sites(tmp_path):
    return floored_sites(save(tmp_path, a=patients(60, 0), b=patients(600, 1)), tmp_path / "state")


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"training.batch_size": 1, "training.weight_decay": 100}, "training.batch_size"),
        ({"training.weight_decay": 100}, "training.weight_decay"),
        ({"training.weight_decay": 100, "training.optimizer": "adamw"}, "training.weight_decay"),
        ({"strategy.name": "fedprox", "strategy.mu": 100}, "strategy"),
        ({"strategy.name": "fedprox", "strategy.mu": 5, "training.optimizer": "adamw"}, "strategy"),
        ({"strategy.name": "feddyn", "strategy.alpha": 100}, "strategy"),
        ({"strategy.name": "fedspeed", "strategy.alpha": 100}, "strategy"),
        ({"training.lr": 3}, "training.lr"),
        ({"calibration.loss": "focal", "calibration.gamma": 50}, "calibration.gamma"),
        ({"calibration.loss": "mbls", "calibration.margin": 0.3125}, "calibration.loss"),
        ({"calibration.loss": "flsd"}, "calibration.loss"),
    ],
)
def test_a_setting_that_makes_an_update_one_row_is_refused_on_both_sides(run, sites, changes, key):
    with pytest.raises(InputError, match="a real site takes"):
        load_real_config(FORGETFUL | changes)
    with pytest.raises(InputError, match=f"no approval lifts .{key}"):
        run(FORGETFUL | changes, engine=sites)
    assert all(reply.has_error() for *_, reply in sites.exchanged)


def test_no_default_or_example_is_refused():
    studies = [{"strategy.name": name} for name in ALGORITHMS]
    studies += [path for path in EXAMPLES.glob("*.toml") if "[base" not in path.read_text()]
    studies.append({"strategy.name": "fedprox", "training.optimizer": "adamw"})
    studies.append({"calibration.loss": "mmce", "calibration.coefficient": 4})
    for config in map(load_config, studies):
        check_limits(config, choose_algorithm(config.strategy))
    assert len(studies) > 15


def test_feddyns_pull_is_limited_at_a_site_that_is_small(run, sites):
    with pytest.raises(RunError, match="a: a setting is past a limit"):
        run(FORGETFUL | {"strategy.name": "feddyn", "strategy.alpha": 9}, engine=sites)
    assert [sites.asked(name, "update")[0][1].has_error() for name in "ab"] == [True, False]


WHOLE = {"data.holdout": 0, "data.test": 0, "privacy.secure_aggregation": "updates"}


def with_one_case(**values):
    """A site whose first patient alone is ill, and has these values."""
    table = patients(60, 0).assign(outcome=["ill"] + ["well"] * 59)
    table.loc[0, list(values)] = list(values.values())
    return table


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "is_refused"),
    [
        ({"privacy.secure_aggregation": False}, True),
        ({"strategy.fraction": 0.7}, True),
        ({}, False),
    ],
)
def test_among_many_sites_a_class_of_one_needs_a_masked_sum_of_all(
    run, tmp_path, changes, is_refused
):
    others = {name: patients(30, seed) for seed, name in enumerate("bcdefghij", 1)}
    sites = floored_sites(save(tmp_path, a=with_one_case(age=50), **others), tmp_path)
    with pytest.raises(InputError, match=r"a: .*class of so few") if is_refused else nullcontext():
        run(WHOLE | changes, engine=sites)
    assert bool(sites.asked("a", "update")) != is_refused


def test_among_few_sites_a_class_of_one_gives_its_label_and_none_of_its_inputs(run, tmp_path):
    """One step from weights of 0 shows the summed gradient, which has a closed form."""
    table = with_one_case(age=86)
    sites = floored_sites(save(tmp_path, a=table, b=patients(60, 1)), tmp_path)
    step = {"training.batch_size": 100, "calibration.loss": "none", "training.lr": 0.3}
    run(WHOLE | step | {"privacy.secure_aggregation": False}, engine=sites)
    [(message, reply)] = sites.asked("a", "update")
    schema = Instruction.read(message).plan.agreed
    raw, labels = read_site(tmp_path / "a.csv", load_config(STUDY).read_options()).tensors(schema)
    inputs, residuals = Encoder(schema)(raw), torch.nn.functional.one_hot(labels) - 0.5
    weights, bias = np.split(from_record(reply.content["arrays"])["parameters"], [-2])
    expected = 0.3 * residuals[1:].T @ inputs[1:] / 60
    np.testing.assert_allclose(weights, expected.ravel(), atol=1e-6)
    np.testing.assert_allclose(bias, 0.3 * residuals.mean(0), atol=1e-6)


@pytest.mark.slow
def test_a_site_with_a_class_of_one_survives_a_lost_site_and_equals_a_simulation(run, tmp_path):
    paths = save(tmp_path, a=with_one_case(age=50), b=patients(60, 1), c=patients(60, 2))
    sites, changes = floored_sites(paths, tmp_path), WHOLE | {"data.sites": paths}
    assert np.array_equal(run(changes, engine=sites).vector, run(changes).vector)
    changes |= {"rounds": 2, "strategy.timeout": 0.1}
    history = run(changes, engine=sites, on_round=lambda _: sites.offline.add("c")).history
    assert ["".join(line["clients"]) for line in history] == ["abc", "ab"]


def training_rows(run, tmp_path, table, other, changes):
    sites = floored_sites(save(tmp_path, a=table, b=other), tmp_path)
    run(WHOLE | changes, engine=sites)
    rows = sites.sites["a"]._admitted[-1]
    return dict(zip(rows.plan.agreed.input_names, rows.tensors("train")[0].numpy().T, strict=True))


@pytest.mark.parametrize("external", [[], ["a"]])
def test_bounds_that_single_out_the_people_between_them_are_refused(run, tmp_path, external):
    tables = {name: patients(100, seed) for seed, name in enumerate("abc")}
    sites = floored_sites(save(tmp_path, **tables), tmp_path)
    changes = {"data.bounds": {"pressure": [129.5, 130.5]}, "evaluation.external": external}
    changes["data.confirm"] = ["pressure"]
    with pytest.raises(InputError, match=r"no approval lifts \(data.bounds\)"):
        run(WHOLE | changes, engine=sites)
    assert all(reply.has_error() for *_, reply in sites.exchanged)


def test_a_column_of_mostly_zeros_under_a_detection_limit_keeps_its_values(run, tmp_path):
    table, other = (patients(100, seed).assign(troponin=0.0) for seed in range(2))
    for own in (table, other):
        own.loc[:17, "troponin"] = [*np.arange(80.0, 86), *np.arange(1.0, 13)]
    changes = {"data.bounds": {"troponin": [0.5, 50]}}
    trained = training_rows(run, tmp_path, table, other, changes)
    assert set(trained["troponin"]) == {0.5, *range(1, 13), 50}


@pytest.mark.slow
@pytest.mark.parametrize("others", ["bc", "bcdefghij"])
def test_the_scaling_sums_less_the_trained_inputs_leave_no_row(run, tmp_path, others):
    """One patient is of a class of their own, and one has the only troponin at their site."""
    tables = {name: patients(30, seed) for seed, name in enumerate(others, 1)}
    tables = {name: own.assign(troponin=own.creatinine * 40) for name, own in tables.items()}
    table = with_one_case(age=89).assign(troponin=0.0)
    table.loc[1, "troponin"] = 37.5
    sites = floored_sites(save(tmp_path, a=table, **tables), tmp_path)
    run(WHOLE, engine=sites)
    left = 0
    for name, site in sites.sites.items():
        rows, (count, _, mean, _) = site._admitted[-1], sent_moments(sites, name)[[0, 4]].T
        trained = rows.tensors("train")[0]
        trained = trained if rows.blanked is None else trained[~rows.blanked]
        left += count * mean - trained[:, [0, 4]].double().sum(0).numpy()
    assert abs(abs(left) - [89, 37.5]).min() > 1


def test_a_class_of_one_is_not_in_the_scaling_sums_either(run, tmp_path):
    """Otherwise those sums, less the update's, would be that row."""
    sent = []
    for age in (20, 89):
        paths = save(tmp_path, a=with_one_case(age=age), b=patients(60, 1))
        sites = floored_sites(paths, tmp_path / str(age))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("NUCFL_HOME", str(tmp_path / f"home{age}"))
            run(WHOLE, engine=sites)
        sent.append(sent_moments(sites, "a"))
    np.testing.assert_array_equal(*sent)
    assert sent[0][0, [0, 2]] == pytest.approx([60, patients(60, 0).age[1:].mean()], abs=0.5)


def test_what_one_person_has_here_does_not_train_though_another_site_names_it(run, tmp_path):
    table, other = (patients(100, seed).assign(flag=0.0) for seed in range(2))
    table.loc[0, ["ward", "flag", "creatinine"]] = "north", 1, np.nan
    other.loc[:19, ["ward", "flag", "creatinine"]] = "north", 1, np.nan
    trained = training_rows(run, tmp_path, table, other, {})
    assert len(set(trained["ward"])) == 2 and set(trained["flag"]) == {0}
    assert not np.isnan(trained["creatinine"]).any() and len(set(trained["age"])) > 40


def test_an_update_that_has_blown_up_stays_at_the_site(run, sites):
    with pytest.raises(RunError, match="diverged"):
        run({"data.codes": ["pressure"], "training.lr": 0.3}, engine=sites)
    assert all(sites.asked(name, "update")[0][1].has_error() for name in "ab")


@pytest.mark.parametrize(
    ("rows", "fewest", "sizes"),
    [(33, 5, [16, 17]), (37, 5, [16, 16, 5]), (3, 5, [3]), (33, 1, [16, 16, 1]), (32, 5, [16, 16])],
)
@pytest.mark.parametrize("width", [1, 2**18])  # wide rows are encoded a batch at a time
def test_no_last_batch_is_under_the_floor(rows, fewest, sizes, width):
    x = torch.arange(rows, dtype=torch.uint8)[:, None].expand(-1, width)
    batches = list(Batches(x, x[:, 0], torch.nn.Identity(), 16, False, torch.Generator(), fewest))
    assert [len(labels) for _, labels in batches] == sizes
    assert all(torch.equal(inputs[:, 0], labels) for inputs, labels in batches)
    assert sorted(torch.cat([labels for _, labels in batches]).tolist()) == list(range(rows))


def test_a_batch_of_all_rows_but_one_does_not_make_the_model_that_row(run, tmp_path):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "a.npz", x=(x := rng.normal(size=(200, 30))), y=rng.integers(2, size=200))
    changes = {"training.batch_size": 199, "data.holdout": 0, "data.test": 0, "data.ignore": []}
    changes |= {"calibration.loss": "none", "training.momentum": 0}
    weights = run(changes, engine=floored_sites([tmp_path / "a.npz"], tmp_path / "state")).weights
    unit = next(value for value in weights.values() if value.ndim == 2)[0]
    assert np.abs(np.corrcoef(unit, x)[0, 1:]).max() < 0.8


@pytest.mark.slow
def test_a_server_cannot_tell_who_is_in_which_batch(run, tmp_path, monkeypatch):
    """The order must rest on more than the server knows, which is the plan and the row count."""
    orders = []

    def spy(rows, generator, shuffle=torch.randperm):
        orders.append(shuffle(rows, generator=generator))
        return orders[-1]

    monkeypatch.setattr(torch, "randperm", spy)
    for seed, size in ((0, 16), (0, 16), (1, 16), (0, 17)):
        run({"data.sites": save(tmp_path, a=patients(60, seed)), "training.batch_size": size})
    assert [torch.equal(orders[0], order) for order in orders] == [True, True, False, False]


@pytest.mark.parametrize("title", ["", "Export,of,May,,,,\n"])
def test_data_columns_cannot_turn_a_header_into_a_row(run, tmp_path, title):
    table = patients(72, 0, visits=6)
    table.insert(0, "patient_name", [f"Kowalczyk {mrn}" for mrn in table.mrn])
    (path := tmp_path / "a.csv").write_text(title + table.to_csv(index=False))
    names = [f"c{place}" for place in range(7)]
    disguise = {"columns": names, "label": "c6", "categorical": ["c0"], "ignore": ["c1"]}
    disguise |= {"missing": [*table, "export", "of", "may"]}
    disguise["label_map"] = {"outcome": "ill", "": "ill"}
    sites = floored_sites([path], tmp_path / "state")
    with pytest.raises(InputError, match=r"data\.columns"):
        run({"data": disguise}, engine=sites)
    assert all(reply.has_error() for *_, reply in sites.exchanged)
    with pytest.raises(InputError, match=r"has a header in row .*data\.columns contradicts"):
        read_site(path, ReadOptions(**disguise), own=ReadOptions(**disguise))


def test_a_file_with_no_header_takes_data_columns_and_still_counts_people(run, tmp_path):
    table = patients(40, 0, visits=6).astype({"age": str, "pressure": str, "creatinine": str})
    table["mrn"] = [f"Kowalczyk {mrn}" for mrn in table.mrn]
    table.loc[0, ["age", "pressure", "creatinine"]] = "refused"
    table.to_csv(path := tmp_path / "a.csv", index=False, header=False)
    names = ["drug", *table.columns[1:]]
    data = {"columns": names, "categorical": ["drug"], "missing": ["refused"], "ignore": []}
    sites = floored_sites([path], tmp_path / "state")
    run({"data": data}, engine=sites)
    assert "kowalczyk" not in json.dumps([str(r.content) for *_, r in sites.exchanged]).lower()


@pytest.mark.parametrize(
    ("asked", "key"),
    [
        ({"group": "MRN"}, "data.group"),
        ({"label": "ward"}, "data.label"),
        ({"subgroups": ("ward",)}, "evaluation.subgroups"),
    ],
)
def test_a_column_that_the_operator_ignores_has_no_other_role(tmp_path, asked, key):
    [path] = map(Path, save(tmp_path, a=patients(60, 0)))
    own = {"label": "outcome", "ignore": ["mrn", "ward"]}
    options = ReadOptions(**own | {"ignore": ["mrn"]} | asked)
    with pytest.raises(InputError, match="this site's settings leave unread") as caught:
        read_site(path, options, own=ReadOptions(**own))
    assert caught.value.public == Fault("setting-differs", key)
    assert len(read_site(path, options, own=ReadOptions(**own | asked))) == 60


@pytest.mark.slow
def test_a_site_that_counts_on_many_sites_joins_no_small_sum(run, tmp_path):
    paths = save(tmp_path, **{f"s{k}": patients(40, k) for k in range(10)})
    sites = floored_sites(paths, tmp_path / "state")
    sites.offline |= {"s6", "s7", "s8", "s9"}
    settings = MASKED | {"rounds": 2, "strategy.timeout": 0.2}
    assert len(run(settings, engine=sites).history[-1]["clients"]) == 6
    handle = sites.sites["s0"].handle

    def leave_in_round_two(message, context):
        if Instruction.read(message).round == 2:
            sites.offline |= {"s4", "s5"}
        return handle(message, context)

    sites.sites["s0"].handle = leave_in_round_two
    with pytest.raises(RunError, match="Round 2"):
        run(settings, engine=sites)


def test_a_schema_with_a_lower_floor_does_not_lower_a_sites_own(run, tmp_path):
    table = patients(60, 0)
    table.loc[:, "creatinine"] = np.r_[400.0, table.creatinine[1:]]
    sites = floored_sites(save(tmp_path, a=table, b=patients(60, 1)), tmp_path / "state")
    run({"data.holdout": 0, "data.test": 0, "data.confirm": ["creatinine"]}, engine=sites)
    instruction = Instruction.read(sites.asked("a", "update")[0][0])
    schema = instruction.plan.agreed.model_copy(update={"min_rows": 1})
    plan = instruction.plan.model_copy(update={"data_schema": schema})
    rows = sites.sites["a"].read_rows(replace(instruction, plan_json=plan.model_dump_json()))
    column = schema.input_names.index("creatinine")
    assert rows.exact_tensors("train")[0][:, column].max() == 400
    assert rows.tensors("train")[0][:, column].max() < 10


@pytest.mark.parametrize("change", [{"scale": 50.0}, {"loss": "mdca"}, {"factor": 100.0}])
def test_a_penalty_that_was_not_approved_is_refused(run, sites, change):
    run(engine=sites)
    message = sites.asked("a", "update")[0][0]
    assert not sites.send_again("a", message).has_error()
    message.content[PENALTY] = ConfigRecord({**message.content[PENALTY], **change})
    assert read_error(sites.send_again("a", message).error).code == "not-implied"


def test_a_round_is_not_repeated_without_end_under_other_factors(run, sites):
    run(engine=sites)
    message, refused = sites.asked("a", "update")[0][0], []
    for factor in (0.1, 0.2, 0.3):
        message.content[PENALTY] = ConfigRecord({**message.content[PENALTY], "factor": factor})
        refused.append(sites.send_again("a", message).has_error())
    assert refused == [False, False, True]


def test_a_cap_on_steps_does_not_stop_a_study_that_takes_none(run, sites):
    sites.start("b", max_steps=1, min_rows=5)
    settings = MASKED | {"model.name": "regression", "training": {"batch_size": 5}}
    assert run(settings, engine=sites).summary["coefficients"]
