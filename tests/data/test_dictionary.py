"""A study's dictionary: columns that a site lacks or misnames, and what nucfl check proposes."""

import json
import tomllib

import numpy as np
import pandas as pd
import pytest
import tomli_w

import nucfl
from nucfl.cli import main
from nucfl.config.data import Data, ReadOptions
from nucfl.config.policy import SitePolicy, flatten, read_own_options
from nucfl.config.sections import Config
from nucfl.config.values import merge_config
from nucfl.data import read
from nucfl.data.dictionary.comparison import agree, check_joining
from nucfl.data.dictionary.names import find_near
from nucfl.data.memory import InMemory
from nucfl.data.simulation import read_simulated_data
from nucfl.errors import InputError, SitesError
from nucfl.protocol.messages import ENVELOPE
from nucfl.study.config import load_real_config, planned_config, study_terms

MMOL = {"glucose": {"from": "GLU (mmol/L)", "factor": 18}}


def patients(seed, rows=150):
    rng = np.random.default_rng(seed)
    age, glucose = rng.normal(60, 12, rows).round(), rng.normal(6, 1, rows).round(1) * 18
    risk = (age - 60) / 12 + (glucose - 108) / 18 + rng.logistic(size=rows)
    columns = {
        "age": age,
        "glucose": glucose.round(1),
        "lactate": rng.normal(2, 0.4, rows).round(2),
    }
    sex, label = rng.choice(["male", "female"], rows), np.where(risk > 0, "yes", "no")
    return pd.DataFrame(columns | {"sex": sex, "label": label})


def in_mmol(frame):
    converted = frame.assign(glucose=(frame.glucose / 18).round(1))
    return converted.rename(columns={"glucose": "GLU (mmol/L)"})


@pytest.fixture
def save(tmp_path):
    def go(**frames):
        for name, frame in frames.items():
            frame.to_csv(tmp_path / f"{name}.csv", index=False)
        return [str(tmp_path / f"{name}.csv") for name in frames]

    return go


@pytest.fixture
def base():
    return {"rounds": 1, "model": {"name": "regression"}}


@pytest.fixture
def check(tmp_path, capsys):
    """Give the status, the output, and [data] after pasting what was proposed."""

    def go(path, **data):
        (study := tmp_path / "study.toml").write_text(tomli_w.dumps({"data": data}))
        with pytest.raises(SystemExit) as ended:
            main(["check", str(path), str(study)])
        shown = "".join(capsys.readouterr())
        return ended.value.code, shown, paste(data, shown)

    return go


def paste(data, message):
    return merge_config(data, tomllib.loads(str(message).partition("[data]\n")[2]))


def describe(frame, **keys):
    rows = read(InMemory(frame), ReadOptions(**keys))
    return rows.describe().model_copy(update={"spellings": rows.spellings})


def agreed(frames, **keys):
    sites = {name: describe(frame, **keys) for name, frame in frames.items()}
    return agree(sites, ReadOptions(**keys))[0]


@pytest.mark.parametrize(
    ("name", "heading", "is_near"),
    [
        ("treatd", "treated", True),
        ("glucose", "GLU_MMOL", True),
        ("glucose", "Serum glucose", True),
        ("sbp", "systolic_blood_pressure", True),
        ("sex", "Gender", True),
        ("height", "weight", False),
        ("hdl", "ldl", False),
        ("dose_1", "dose_2", False),
        ("lactate", "age", False),
    ],
)
def test_near_names(name, heading, is_near):
    assert bool(find_near(name, [heading])) == is_near


@pytest.mark.slow
def test_an_absent_column_and_a_mapping_give_the_model_of_tidy_files(run, save):
    a, b, c = map(patients, range(3))
    tidy = run({"data.sites": save(a=a, b=b, c=c.assign(lactate=np.nan))})
    paths = save(a=a, b=in_mmol(b), c=c.drop(columns="lactate"))
    mapped = run({"data.sites": paths, "data.site_map": {"b": MMOL}})
    assert mapped.vector == pytest.approx(tidy.vector, abs=1e-5)
    assert sum("lactate at c" in note for note in mapped.summary["notes"]) == 1

    published, own = nucfl.load(mapped.path), nucfl.load(mapped.path, site="b")
    assert "GLU" not in published.card.model_dump_json()
    expected = nucfl.load(tidy.path, site="b").predict_proba(b)
    for rows in (paths[1], in_mmol(b)):
        assert own.predict_proba(rows) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(InputError, match="has glucose in place of GLU"):
        own.predict_proba(b)
    without = published.predict_proba(c.assign(lactate=np.nan))
    assert published.predict_proba(paths[2]) == pytest.approx(without)
    with pytest.raises(InputError, match=r'map\.glucose\.from = "GLU \(mmol/L\)"'):
        published.predict_proba(paths[1])
    with pytest.raises(InputError, match="lacks columns that the model needs: age"):
        published.predict_proba(a.drop(columns="age"))

    flags = ["--set=data.map.glucose.from=GLU (mmol/L)", "--set=data.map.glucose.factor=18"]
    with pytest.raises(SystemExit):
        main(["predict", str(mapped.path), paths[1], *flags, f"--out={mapped.path.parent}/p.csv"])
    risks = pd.read_csv(mapped.path.parent / "p.csv").p_yes.to_numpy()
    assert risks == pytest.approx(published.predict_proba(b)[:, 1], abs=1e-5)
    with pytest.raises(InputError, match=r"data\.site_map was"):
        changed = {"b": {"glucose": MMOL["glucose"] | {"factor": 17}}}
        run({"data.sites": paths, "data.site_map": changed}, mapped.path, resume=True)


def test_the_federations_model_does_not_misread_a_mapped_sites_rows(run, save):
    a, b = patients(0), patients(1)
    odd, own = b.assign(glucose=b.glucose / 18), {"b": {"glucose": {"factor": 18}}}
    path, source = save(b=odd, all=pd.concat([a.assign(site="a"), odd.assign(site="b")]))
    finished = run({"data": {"source": source, "site_column": "site", "site_map": own}})
    model = nucfl.load(finished.path)
    assert model.predict_proba(source)[150:] == pytest.approx(model.predict_proba(b), abs=1e-5)
    with pytest.raises(InputError, match="Use --site b"):
        model.predict_proba(path)


@pytest.mark.slow
def test_a_private_site_may_map_its_label_and_lack_a_test(run, save, real_sites):
    odd = in_mmol(patients(1)).drop(columns="lactate").rename(columns={"label": "died"})
    sites = real_sites(save(a=patients(0), b=odd))
    sites.start("b", own=ReadOptions(map=MMOL | {"label": {"from": "died"}}))
    data = {"classes": ["no", "yes"], "categories": {"sex": ["female", "male"]}}
    data["bounds"] = {"age": [0, 120], "glucose": [20, 400], "lactate": [0, 9]}
    finished = run({"data": data, "privacy.epsilon": 3, "model.name": "linear"}, engine=sites)
    assert nucfl.load(finished.path).card.data_schema.absent == ["lactate"]
    assert sites.ledger("b").spent()[0] == 3


def test_a_small_sites_own_coding_does_not_pass_as_rare_values(run, save):
    small = patients(2, 24).assign(sex=[f"{word}{n}" for word in "mf" for n in "abcd" * 3])
    with pytest.raises(InputError, match="24 of its 24 values would count as missing"):
        run({"data.sites": save(a=patients(0), b=patients(1), c=small)})


@pytest.mark.slow
def test_a_real_sites_mapping_stays_there_and_serves_its_own_model(run, save, real_sites, tmp_path):
    a, b = patients(0), patients(1)
    sites = real_sites(save(a=a, b=in_mmol(b)))
    study = {"data.site_map": {"b": MMOL}, "data.units": {"glucose": "mg/dL"}}
    with pytest.raises(SitesError, match=r"b: .*data\.map"):
        run(study, engine=sites)
    own = read_own_options([{"data": {"site_map": {"b": MMOL}}}], "b")
    sites.start("b", tmp_path / "own", own=own)
    finished = run(study, engine=sites)
    sent = json.dumps([dict(message.content[ENVELOPE]) for _, message, _ in sites.exchanged])
    assert "GLU" not in sent and "glucose" in sent
    model = nucfl.load(tmp_path / "own")
    assert model.read(in_mmol(b), keep="inputs").x == pytest.approx(
        nucfl.load(finished.path).read(b, keep="inputs").x
    )
    assert nucfl.load(finished.path).card.reading.units == {"glucose": "mg/dL"}
    with pytest.raises(InputError, match=r"there is no site bb\. Did you mean b"):
        run({"data.site_map": {"bb": MMOL}}, engine=sites)


def test_a_sites_own_keys_are_neither_pinned_nor_approved():
    written = {"data": {"map": MMOL, "confirm": ["age"], "label": "died"}}
    flags = {"data": {"confirm": "sex"}}
    policy = SitePolicy().bind(Config(**written), flatten(written), flatten(flags), "b")
    assert policy.pinned == {"data.label": "died"}
    own = read_own_options([written, flags], "b")
    assert ReadOptions(confirm=["x"]).with_own(own).confirm == ["x", "age", "sex"]
    plain, mapped = (planned_config(load_real_config(v)) for v in ({}, {"data.map": MMOL}))
    assert study_terms(plain) == study_terms(mapped)


def test_a_column_of_one_site_alone_needs_a_word():
    frames = {name: patients(seed) for seed, name in enumerate("abc")}
    frames["c"]["stay"] = np.random.default_rng(0).gamma(2, size=150)
    with pytest.raises(SitesError, match="Only site c has the column stay") as caught:
        agreed(frames)
    assert list(caught.value.by_site) == ["c"]
    assert "stay" not in agreed(frames, **paste({}, caught.value)).input_names
    assert agreed(frames, inputs=["stay", "age"]).input_names == ["stay", "age"]


@pytest.mark.parametrize(
    ("change", "lines"),
    [
        (lambda f: f.rename(columns={"lactate": "lact"}), {"lactate": {"from": "lact"}}),
        (lambda f: f.rename(columns={"lactate": "poct"}), None),
        (
            lambda f: f.assign(smoker=f.smoker.map({0: "No", 1: "Yes"})),
            {"smoker": {"values": {"no": "0", "yes": "1"}}},
        ),
    ],
)
def test_the_odd_site_is_told_the_lines_that_settle_it(change, lines):
    frames = {name: patients(seed).assign(smoker=[0, 1] * 75) for seed, name in enumerate("abc")}
    schema = agreed(frames)
    frames["c"] = change(frames["c"])
    for attempt in (
        lambda: agreed(frames),
        lambda: check_joining(schema, describe(frames["c"]), "c", ReadOptions()),
    ):
        with pytest.raises(SitesError) as caught:
            attempt()
        [(site, told)] = caught.value.by_site.items()
        assert (site, paste({}, told)) == ("c", {"site_map": {"c": lines}} if lines else {})


def test_a_latecomer_may_lack_a_test_but_not_recode_a_column():
    schema, late = agreed({"a": patients(0)}), patients(1)
    check_joining(schema, describe(late.drop(columns="lactate")), "c", ReadOptions())
    with pytest.raises(SitesError, match='f = "female", m = "male"'):
        check_joining(schema, describe(late.assign(sex=late.sex.str[0])), "c", ReadOptions())


def test_codes_that_are_one_number_at_two_sites_stop():
    frames = {"a": patients(0).assign(code="250.1"), "b": patients(1).assign(code="250.10")}
    with pytest.raises(SitesError, match=r"250\.1 at a and 250\.10 at b"):
        agreed(frames, categorical=["code"])
    assert agreed(frames, categorical=["code"], confirm=["code"]).names_in("code") == ["250.1"]


def test_a_named_input_with_no_values_anywhere_stops():
    frames = {"a": patients(0).assign(lactate=np.nan)}
    with pytest.raises(InputError, match=r"data\.inputs names lactate, but too few"):
        agreed(frames, inputs=["age", "lactate"])
    with pytest.raises(InputError, match="No site has a column urea"):
        agreed(frames, inputs=["age", "urea"])


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"ignore": ["lactat"]}, r'ignore = \["lactate"\]'),
        ({"ignore": ["ward"]}, "No file has a column ward"),
        ({"categorical": ["sexx"]}, r'categorical = \["sex"\]'),
        ({"map": {"glucos": {"factor": 2}}}, "has no column glucos"),
        ({"map": {"urea": {"factor": 2}}}, "No file has a column urea"),
        ({"site_map": {"a": {"age": {"from": "years"}}}}, "has no column years"),
    ],
)
def test_a_misspelt_column_in_any_key_stops(save, keys, words):
    with pytest.raises(InputError, match=words):
        read_simulated_data(Data(sites=save(a=patients(0), b=patients(1)), **keys), 0)


def test_an_ignored_column_that_one_site_lacks_is_harmless(save):
    paths = save(a=patients(0).assign(ward=3), b=patients(1))
    assert not read_simulated_data(Data(sites=paths, ignore=["ward"]), 0).notes


def test_a_test_set_lacks_only_what_a_site_lacks_and_has_the_sites_categories(run, save):
    *paths, test = save(a=patients(0), b=patients(1), held=patients(2).drop(columns="age"))
    study = {"data.sites": paths, "data.test_source": test}
    with pytest.raises(InputError, match="lacks columns that the model needs: age"):
        run(study)
    save(held=patients(2).assign(sex=patients(2).sex.str[0]))
    with pytest.raises(InputError, match=r"site_map\.held\.sex\.values = ") as caught:
        run(study)
    assert run(study | {"data.site_map": paste({}, caught.value)["site_map"]}).summary["raw"]


def test_one_check_proposes_a_whole_mapping(check, save):
    tidy = patients(0).assign(smoker=[0, 1, 1] * 50)
    odd = in_mmol(tidy).rename(columns={"label": "Outcome", "smoker": "Smokes"})
    odd["Outcome"] = (odd.Outcome == "yes").astype(int)
    odd["Smokes"] = odd.Smokes.astype(str).mask(odd.index < 6, odd.Smokes.map({0: "NO", 1: "YES"}))
    odd["lactate"] = odd.lactate.astype(str).mask(odd.index < 2, "not done")
    odd["sex"] = odd.sex.str[0].str.upper()
    odd.loc[10:17, "GLU (mmol/L)"], tidy.loc[10:17, "glucose"] = 999, np.nan
    tidy.loc[:1, "lactate"] = np.nan
    study = {"inputs": ["age", "glucose", "lactate", "sex", "smoker"], "label": "died"}
    study |= {"units": {"glucose": "mg/dL"}, "classes": ["no", "yes"]}
    study["categories"] = {"sex": ["female", "male"]}
    [path] = save(export=odd.assign(seen="2020-01-01"))
    status, _, data = check(path, **study)
    assert status == 2
    status, shown, _ = check(path, **data)
    assert (status, "number, in mg/dL" in shown) == (0, True)
    mapped = read(InMemory(odd), ReadOptions(**data))
    expected = read(InMemory(tidy.rename(columns={"label": "died"})), ReadOptions(**study))
    np.testing.assert_allclose(mapped.x, expected.x, rtol=0.002)
    assert mapped.y.tolist() == expected.y.tolist()


def test_check_compares_the_files_that_the_study_lists(check, save):
    paths = save(a=patients(0), b=patients(1), c=patients(2).rename(columns={"sex": "gender"}))
    assert check(paths[0], sites=paths)[0] == 0
    status, _, data = check(paths[2], sites=paths)
    assert (status, data["site_map"]) == (2, {"c": {"sex": {"from": "gender"}}})
    assert check(paths[2], **data)[0] == 0


@pytest.mark.parametrize(
    ("values", "proposed"),
    [
        (["250.01", "V57", "428", "E909", "414"] * 30, {"categorical": ["x"]}),
        (["0", "1", "2", "many", "0"] * 30, {"categorical": ["x"]}),
        ([*map(str, range(100, 249)), "forty"], {}),
        ([*map(str, range(100, 249)), "inf"], {}),
        ([f"{n} {unit}" for n in range(75) for unit in ("kg", "lb")], {}),
    ],
)
def test_no_proposal_erases_answers(check, save, values, proposed):
    [path] = save(a=patients(0).assign(x=values))
    status, _, data = check(path)
    assert (status, data) == (2, proposed)


def test_a_blank_label_is_offered_a_class_but_not_given_one(check, save):
    [path] = save(a=patients(0).assign(label=["1", "0", "-1", "", ""] * 30))
    status, shown, data = check(path)
    assert (status, 'label_map = { "" = "0" }' in shown, data) == (2, True, {})
    assert "0 (90)" in check(path, label_map={"": "0"})[1]
