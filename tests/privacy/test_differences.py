"""No two studies at a site differ by only a few people."""

import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from patients import STUDY, floored_sites, patients, save, sent_moments

from nucfl import InputError
from nucfl.client.rows import divide
from nucfl.config.data import ReadOptions
from nucfl.config.policy import SitePolicy, plan_settings
from nucfl.config.values import merge_config, nest_keys
from nucfl.data import read_site
from nucfl.data.schema.naming import hash_ids
from nucfl.data.splits import _draw
from nucfl.privacy.differences import Differences
from nucfl.protocol.answers import read_answer
from nucfl.protocol.messages import Instruction, Plan
from nucfl.protocol.requests import Description
from nucfl.study.config import load_config

WHOLE = {"data.holdout": 0, "data.test": 0}
GROUPED = {"data.group": "mrn"}


@pytest.fixture
def base():
    return STUDY


def table_of(count, seed=0, visits=1):
    """`serial` is an input that says whose each row is, so that a test can see who was kept."""
    table = patients(count, seed, visits)
    return table.assign(serial=table.mrn + 0.5)


@pytest.fixture
def guarded(tmp_path):
    """Who is in the training, holdout and test rows of a new study, once it has been guarded."""
    numbers = itertools.count()

    def go(table, changes=None, experiment=None, schema=None, own=None):
        number = next(numbers)
        [path] = save(tmp_path, **{f"export{number}": table})
        config = load_config(merge_config(STUDY, nest_keys(changes or {})))
        settings = plan_settings(config, server_evaluates=False)
        plan = Plan(experiment=experiment or f"{number:x}", settings=settings, data_schema=schema)
        data = divide(read_site(tmp_path / path, config.read_options(), own=own), "a", config)
        data = Differences(SitePolicy()).divide(data, plan)
        place = [column.name for column in data.train.columns].index("serial")
        return [set(rows.x[:, place].tolist()) for rows in (data.train, data.holdout, data.test)]

    return go


def assert_apart(*studies):
    for first, second in itertools.combinations(studies, 2):
        for chosen in ([0], [1], [2], [1, 2], [0, 1], [0, 2], [0, 1, 2]):
            one, other = (set().union(*(study[k] for k in chosen)) for study in (first, second))
            assert not (one & other and 0 < len(one ^ other) < 10), chosen


def test_a_seed_aimed_at_a_named_patient_does_not_give_their_values(run, tmp_path):
    table = patients(200, 0)
    ids = hash_ids(map(str, table.mrn))
    seed = next(seed for seed in range(10**6) if _draw(ids[:1], seed, "split")[0] < 1e-3)
    holdout = float(_draw(ids[:1], seed, "split")[0]) * 1.001
    assert (_draw(ids, seed, "split") < holdout).sum() == 1
    sites, sums = floored_sites(save(tmp_path, a=table), tmp_path / "state"), []
    for share in (0, holdout):
        run(GROUPED | WHOLE | {"seed": seed, "data.holdout": share}, engine=sites)
        count, _, mean, _ = sent_moments(sites, "a")[0]
        sums.append(np.array([count, count * mean]))
    assert (sums[0] - sums[1])[0] >= 10
    assert any("leaves out 10 people" in line for line in sites.logs["a"])


def test_a_limit_that_is_one_higher_does_not_give_a_row(run, tmp_path):
    sites, counts = floored_sites(save(tmp_path, a=patients(300, 0)), tmp_path / "state"), []
    for limit in (250, 251):
        changes = {"data.limit": limit, "data.numeric": ["mrn"], "data.ignore": []}
        run(WHOLE | changes, engine=sites)
        counts.append(sent_moments(sites, "a")[0, 0])
    assert counts == [250, 242]  # one came and nine went


@pytest.mark.parametrize("changes", [{}, WHOLE, GROUPED, GROUPED | {"decision.coverage": 0.9}])
@pytest.mark.parametrize("visits", [1, 3])
def test_withdrawals_are_hidden_among_ten_people(guarded, changes, visits):
    table = table_of(300, visits=visits)
    first = guarded(table, changes)
    assert len(set().union(*first)) == 300
    gone = table.mrn.unique()[:3]
    later = [guarded(table[~table.mrn.isin(gone[:count])], changes) for count in (1, 2, 3)]
    assert_apart(first, *later)
    assert all(260 <= len(set().union(*study)) <= 290 for study in later)


def test_just_enough_people_are_left_out(guarded):
    table = table_of(100)
    assert [len(guarded(table[gone:], WHOLE)[0]) for gone in (0, 4, 50)] == [100, 90, 50]


def test_a_repeated_study_changes_nothing(guarded):
    table = table_of(200)
    first, second = guarded(table), guarded(table[1:])
    assert guarded(table[1:], {"rounds": 9, "data.ignore": ["mrn", "ward"]}) == second
    assert guarded(table) == first and guarded(table[1:]) == second


def test_studies_far_apart_and_other_sites_lose_nobody(guarded):
    studies = [guarded(table_of(200), {"seed": seed}) for seed in range(4)]
    studies += [guarded(table_of(199, seed=1)), guarded(table_of(200), {"data.limit": 150})]
    assert [len(set().union(*study)) for study in studies] == [200] * 4 + [199, 150]


def corrected(table):
    table = table.copy()
    table.loc[5, "creatinine"] += 0.5
    return table


@pytest.mark.parametrize(
    ("edit", "changes"),
    [
        (corrected, {}),
        (lambda t: t[1:].iloc[::-1, ::-1], {}),
        (lambda t: t[1:].astype({"age": float}).assign(extra=1), {}),
        (lambda t: t[1:].drop(columns="age"), {}),
        (lambda t: t[1:].assign(mrn=t.mrn[1:] + 1), {}),
        (lambda t: t[1:].rename(columns={"pressure": "bp"}), {}),
        (lambda t: t[1:], {"data.ignore": ["mrn", "age", "ward"]}),
        (lambda t: t[1:], GROUPED | {"seed": 3}),
        (lambda t: t[1:], {"data.label_map": {"ill": "yes"}, "data.categorical": ["age"]}),
        (lambda t: t[1:], {"data.label": "ward"}),
    ],
)
def test_no_edit_or_reading_key_resets_the_record(guarded, edit, changes):
    table = table_of(200)
    guarded(table, WHOLE)
    assert 185 <= len(guarded(edit(table), WHOLE | changes)[0]) <= 191


@pytest.mark.parametrize(
    "changes",
    [
        {"data.bounds": {"pressure": [0, 299]}},
        {"data.missing": ["300"]},
        {"data.categories": {"ward": ["east", "west"]}},
        {"data.label_map": {"odd": "well"}},
    ],
)
def test_a_key_that_changes_one_persons_value_is_a_difference_too(guarded, changes):
    table = table_of(200)
    table.loc[0, ["pressure", "ward", "outcome"]] = 300, "north", "odd"
    usual = WHOLE | {"data.label_map": {"odd": "ill"}}
    guarded(table, usual | {"data.ignore": ["mrn", "pressure", "ward"]})
    assert len(guarded(table, usual)[0]) == 200
    assert len(guarded(table, usual | changes)[0]) == 190


def test_a_changed_mapping_is_another_reading_of_the_same_people(guarded):
    table, own = table_of(200), ReadOptions(map={"bp": {"from": "pressure", "missing": [999]}})
    guarded(table, WHOLE)
    assert len(kept := guarded(table, WHOLE, own=own)[0]) == 190
    assert guarded(table, WHOLE, own=own)[0] == kept


def test_keys_that_read_the_rows_alike_cost_nobody(guarded):
    table = table_of(200)
    guarded(table)
    harmless = {"training.lr": 0.1, "decision.coverage": 0.9, "privacy.min_rows": 5}
    assert len(set().union(*guarded(table, harmless))) == 200


@pytest.mark.parametrize("value", [300, 301])
@pytest.mark.parametrize("key", ["data.missing", "data.bounds"])
def test_the_number_left_out_does_not_say_whether_somebody_has_a_value(guarded, key, value):
    table = table_of(200)
    table.loc[0, "pressure"] = 300
    guarded(table, WHOLE)
    probe = [str(value)] if key == "data.missing" else {"pressure": [0, value - 1]}
    assert len(guarded(table, WHOLE | {key: probe})[0]) == 190


def test_a_raised_floor_is_a_difference(guarded):
    table = table_of(300)
    first, second = guarded(table), guarded(table, {"privacy.min_rows": 10})
    assert len(first[2] - second[2]) == 10


@pytest.mark.slow
def test_a_resume_with_other_subgroups_leaves_out_test_rows_alone(run, tmp_path):
    paths = save(tmp_path, a=patients(300, 1), b=patients(300, 2))
    sites, changes = floored_sites(paths, tmp_path), {"data.sites": paths}
    first = run(changes, engine=sites)
    weights, changes["evaluation.subgroups"] = first.vector, ["ward"]
    for _ in range(2):
        resumed = run(changes, first.path, floored_sites(paths, tmp_path), resume=True)
        assert (first.summary["raw"]["count"], resumed.summary["raw"]["count"]) == (120, 100)
        assert np.array_equal(resumed.vector, weights)


def test_one_split_cannot_stand_in_for_another(guarded):
    table = table_of(200)
    first = guarded(table, {"data.holdout": 0.2, "data.test": 0})
    second = guarded(table, {"data.holdout": 0, "data.test": 0.205})
    assert len(first[1] ^ second[2]) >= 10 and len(first[0] ^ second[0]) >= 10


def test_arrays_are_known_by_their_rows(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(100, 3)), np.arange(100) % 2
    config, kept = load_config(WHOLE), []
    for start in (0, 2):
        np.savez(path := tmp_path / f"{start}.npz", x=x[start:], y=y[start:])
        data = divide(read_site(path, config.read_options()), "a", config)
        plan = Plan(experiment=str(start), settings=plan_settings(config, False))
        kept.append(len(Differences(SitePolicy()).divide(data, plan).train))
    assert kept == [100, 90]


def test_rows_that_are_alike_are_counted(guarded, caplog):
    table = table_of(200)[["ward", "outcome"]].assign(serial=0.5)
    guarded(table, WHOLE)
    guarded(table.drop(3), WHOLE)
    assert "leaves out 9 people" in caplog.text


@pytest.mark.slow
def test_the_choice_is_fixed_for_the_run(run, tmp_path):
    table, state = patients(200, 0), tmp_path / "state"
    run(engine=floored_sites(save(tmp_path, a=table), state))
    paths = save(tmp_path, a=table[1:])
    unbroken = run({"rounds": 2}, engine=floored_sites(paths, state))
    stopped = run(engine=floored_sites(paths, state))
    run({"data.limit": 193}, engine=floored_sites(paths, state))
    resumed = run({"rounds": 2}, stopped.path, floored_sites(paths, state), resume=True)
    assert (resumed.vector == unbroken.vector).all()


def test_a_run_from_before_the_floors_keeps_its_rows_and_is_recorded(guarded, tmp_path):
    table = table_of(200)
    guarded(table[:100], WHOLE)
    [path] = save(tmp_path, old=table)
    released = read_site(tmp_path / path, load_config(STUDY).read_options()).describe()
    assert len(guarded(table[:99], WHOLE, schema=released)[0]) == 99
    assert len(guarded(table, WHOLE, schema=released)[0]) == 200
    assert len(guarded(table[1:], WHOLE)[0]) == 190


def test_studies_that_start_together_see_each_other(guarded):
    table = table_of(200)
    with ThreadPoolExecutor(3) as pool:
        assert_apart(*pool.map(lambda gone: guarded(table[gone:], WHOLE), range(3)))


def test_a_site_that_would_keep_too_few_refuses(guarded):
    table = table_of(16)
    guarded(table, WHOLE)
    with pytest.raises(InputError, match=r"leaves out 9 people.*leaves 6 of") as caught:
        guarded(table[1:], WHOLE)
    assert caught.value.public.code == "too-few-rows"


def test_the_record_holds_no_value_and_is_not_silently_lost(guarded, home):
    table = table_of(50).assign(ward="cardiology")
    guarded(table)
    [study] = (home / "differences").glob("*.study")
    content = study.read_bytes()
    assert b"cardiology" not in content and str(table.mrn[0]).encode() not in content
    assert study.stat().st_mode & 0o077 == 0
    shutil.move(key := home / "differences/key", home / "copy")
    with pytest.raises(InputError, match="key is gone"):
        guarded(table)
    shutil.move(home / "copy", key)
    study.write_bytes(content[:100])
    with pytest.raises(InputError, match="is damaged"):
        guarded(table)


def test_a_server_cannot_lift_the_floors_by_calling_its_run_an_old_one(run, tmp_path):
    sites = floored_sites(save(tmp_path, a=patients(100, 1), b=patients(100, 2)), tmp_path)
    run({"data.sites": [str(path) for path in sites.paths.values()]}, engine=sites)
    message, _ = sites.asked("a", "update")[0]
    plan = Instruction.read(message).plan
    old = plan.model_copy(update={"data_schema": plan.agreed.model_copy(update={"min_rows": 0})})
    described, first = sites.asked("a", "description")[0]
    again = sites.send_again("a", described, plan_json=old.model_dump_json())
    digests = [Description.read(read_answer(r, "description")).digest for r in (first, again)]
    assert digests[0] == digests[1]
