"""What a real site refuses, whatever its operator has approved."""

import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from patients import STUDY, floored_sites, patients, save

from nucfl import InputError, RunError
from nucfl.client.training import Batches
from nucfl.config.data import ReadOptions
from nucfl.data import read_site
from nucfl.errors import Fault
from nucfl.privacy.limits import check_limits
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


@pytest.mark.parametrize(
    ("changes", "is_refused"),
    [
        ({}, True),
        (MASKED | {"strategy.fraction": 0.7}, True),
        (MASKED | {"strategy.name": "scaffold", "data.limit": 100}, True),
        (
            MASKED
            | {
                "strategy.name": "scaffold",
                "evaluation.external": ["c"],
                "privacy.secure_aggregation": "updates",
            },
            True,
        ),
        (MASKED | {"strategy.name": "scaffold"}, False),
        (MASKED, False),
    ],
)
def test_a_class_of_one_trains_only_in_a_masked_sum_of_all(run, tmp_path, changes, is_refused):
    a = patients(60, 0).assign(outcome=["ill"] + ["well"] * 59)
    sites = floored_sites(save(tmp_path, a=a, b=patients(60, 1), c=patients(60, 2)), tmp_path)
    with pytest.raises(InputError, match=r"a: .*class of so few") if is_refused else nullcontext():
        run({"data.holdout": 0, "data.test": 0, **changes}, engine=sites)
    assert bool(sites.asked("a", "update")) != is_refused


def test_a_site_with_a_class_of_one_sits_out_a_round_that_another_misses(run, tmp_path):
    a = patients(60, 0).assign(outcome=["ill"] + ["well"] * 59)
    others = {name: patients(60, seed) for seed, name in enumerate("bcde", 1)}
    sites = floored_sites(paths := save(tmp_path, a=a, **others), tmp_path)

    def on_round(record):
        sites.offline.symmetric_difference_update("b" if record["round"] < 3 else "")

    changes = {"data.sites": paths, "data.holdout": 0, "data.test": 0, "strategy.timeout": 0.1}
    changes |= {"rounds": 3, "privacy.secure_aggregation": "updates"}
    history = run(changes, engine=sites, on_round=on_round).history
    assert ["".join(line["clients"]) for line in history] == ["abcde", "cde", "abcde"]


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
