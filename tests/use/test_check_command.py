"""nucfl check, from a file as it comes to a run, and against what a site really sends."""

import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import nucfl
from nucfl.cli import main
from nucfl.config.data import Data
from nucfl.config.policy import SitePolicy
from nucfl.data.simulation import read_simulated_data
from nucfl.errors import InputError
from nucfl.study.config import load_config
from nucfl.study.parts import preview_rules


@pytest.fixture
def check(capsys):
    def go(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["check", *map(str, arguments)])
        shown = capsys.readouterr()
        return ended.value.code, shown.out + shown.err

    return go


@pytest.fixture
def swabs(tmp_path):
    rng = np.random.default_rng(0)
    columns = {
        "subject_id": rng.integers(1000, 1150, 200),
        "taken": "2020-04-01",
        "age": rng.normal(40, 9, 200).round(1),
        "clinic": rng.choice(["east", "west"], 200),
        "result": rng.choice(["negative", "positive"], 200),
    }
    pd.DataFrame(columns).to_csv(tmp_path / "swabs.csv.gz", index=False)
    return tmp_path / "swabs.csv.gz"


@pytest.mark.slow
def test_one_check_gives_a_config_that_runs(check, swabs, tmp_path):
    status, shown = check(swabs)
    assert (status, "has 2 problems" in shown) == (2, True)
    config = tmp_path / "run.toml"
    config.write_text(f'rounds = 1\n{shown[shown.index("[data]") :]}source = "{swabs.name}"\n')
    status, shown = check(swabs, config, "--set", "data.holdout=0", "--set", "data.test=0")
    assert status == 0
    mean = float(re.search(r"age .*count 200; mean ([\d.]+)", shown)[1])
    assert mean == pytest.approx(pd.read_csv(swabs).age.mean(), abs=0.5)  # a site rounds it
    assert re.search(r"clinic +category +0 +count 200; 'east'; 'west'", shown)
    assert "A group's rows share a value of subject_id." in shown and "Ignored: taken." in shown
    assert check(swabs, config, "--set", "data.holdout=0.79")[0] == 2
    nucfl.run(config, tmp_path / "out", "inline")
    assert nucfl.load(tmp_path / "out").predict_proba(swabs).shape == (200, 2)


@pytest.mark.parametrize(
    ("value", "others", "key"),
    [
        ("scans/{}.PNG", 2, "image"),
        ("scans/{}.PNG", 9, "image"),
        ("Seen {} days ago with a cough", 0, "text"),
        ("Seen {} days ago with a cough", 3, "ignore"),
    ],
)
def test_a_column_of_files_or_sentences_is_offered_as_the_input(
    check, tmp_path, value, others, key
):
    frame = pd.DataFrame({"what": map(value.format, range(60)), "label": ["ill", "well"] * 30})
    frame[[f"test{i}" for i in range(others)]] = np.random.default_rng(0).normal(size=(60, others))
    frame.to_csv(tmp_path / "rows.csv", index=False)
    assert check(tmp_path / "rows.csv")[1].partition("[data]")[2].split()[0] == key


def test_a_wide_manifest_of_ids_is_offered_its_images_and_no_measurement_as_its_label(
    check, tmp_path
):
    (tmp_path / "scans").mkdir()
    frame = pd.DataFrame({"scan": [f"s{row}" for row in range(60)]})
    frame[[f"test{i}" for i in range(9)]] = np.random.default_rng(0).normal(size=(60, 9))
    frame.assign(spacing=[0.143, 0.168] * 30).to_csv(tmp_path / "rows.csv", index=False)
    for name in frame["scan"]:
        (tmp_path / "scans" / f"{name}.dcm").touch()
    lines = check(tmp_path / "rows.csv")[1].partition("[data]")[2]
    assert 'image = "scan"' in lines and "label =" not in lines


def test_a_config_that_names_columns_but_no_file_is_told_so():
    with pytest.raises(InputError, match=r"no use for data\.label"):
        read_simulated_data(Data(label="result"), 0)
    assert not read_simulated_data(Data(label="result", confirm=["*"], group="none"), 0).notes


def test_subgroups_and_noise_under_masks_are_listed(check, swabs):
    settings = ["data.label=result", "data.ignore=subject_id,taken", "evaluation.subgroups=clinic"]
    none, statistics, _ = check(swabs, *(f"--set={s}" for s in settings))[1].split("Under --")[1:]
    assert "its subgroups" in statistics and "its subgroups" not in none
    settings[2:] = [
        "privacy.epsilon=3",
        "privacy.secure_aggregation=true",
        "data.bounds.age=[0,99]",
        "data.group=subject_id",
    ]
    settings += ["data.classes=negative,positive", "data.categories.clinic=east,west"]
    assert "a model update, noised and masked" in check(swabs, *(f"--set={s}" for s in settings))[1]


def test_a_simulation_keeps_the_files_warnings_in_its_notes(run, swabs):
    data = {"sites": [str(swabs)], "label": "result", "ignore": ["subject_id", "taken"]}
    notes = run({"data": data, "rounds": 1, "model.name": "mlp"}).summary["notes"]
    assert sum("share a value of subject_id" in note for note in notes) == 1


def test_what_a_site_sends_is_listed_under_its_policy(check, base, run, real_sites):
    path, unmasked = base["data"]["sites"][0], "--set=privacy.secure_aggregation=false"
    settings = ["decision.coverage=0.5", "strategy.name=ccvr"]
    text = check(path, unmasked, *(f"--set={setting}" for setting in settings))[1]
    none, statistics, samples = text.split("Under --share")[1:]
    rules = preview_rules(load_config(None, settings), SitePolicy("samples"))
    assert "FedCal" not in text and "subgroup" not in statistics
    for query in (query for query in rules.requests.values() if not rules.disclose(query).withheld):
        listed = [query.wording in part for part in (none, statistics, samples)]
        assert listed.index(True) == ["none", "statistics", "samples"].index(query.share)
    assert "loss" not in none
    run({"decision.coverage": 0.5, "rounds": 1}, engine=(sites := real_sites()))
    sent = re.findall(r"sent (.*) \(\d+ bytes\)", "\n".join(sites.logs["a"]))
    items = {item for line in sent for item in re.split("[;,] ", line)} - {"nothing"}
    assert len(items) >= 10
    assert not [item for item in items if item not in none + statistics]
    assert "withheld with these settings: --min-rows 20" in check(path, "--min-rows", 20)[1]


def test_it_describes_a_real_site_and_only_what_the_study_implies(check, base):
    path = base["data"]["sites"][0]
    shown = check(path)[1]
    assert "a model update, masked" in shown and "conformal" not in shown
    assert shown.count("withheld with these settings") == 1  # half of six rows is under the floor
    assert "withheld with these settings" not in check(path, "--set=data.holdout=0.2")[1]
    assert "--min-rows 5" in check(path, "--set=data.holdout=0.05")[1]
    assert "conformal" in check(path, "--set=decision.coverage=0.9")[1]
    status, shown = check(path, "--set=training.batch_size=1")
    assert (status, "Nothing would leave a real site" in shown) == (0, True)
    status, shown = check(path, "--set=strategy.name=absent:Own", "--set=model.name=absent:own")
    assert (status, "absent:Own was not run" in shown) == (0, True)


@pytest.mark.parametrize("model", ["none", "absent", "frozen", "finetuned"])
def test_it_writes_nothing(check, tmp_path, monkeypatch, home, request, model):
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(30, 8, 8))):
        (folder := tmp_path / "scans" / ["ill", "well"][number % 2]).mkdir(0o700, True, True)
        Image.fromarray(pixels.astype("u1")).save(folder / f"{number}.png")
    name = "owner/absent" if model in ("none", "absent") else request.getfixturevalue("resnet")
    settings = [f"--set=model.backbone={name}"] * (model != "none")
    settings += ["--set=model.finetune=true"] * (model == "finetuned")
    monkeypatch.chdir(tmp_path)
    for variable in ("NUCFL_CACHE", "HOME"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    monkeypatch.setattr("nucfl.data.storage.RESIDENT_BYTES", 0)
    monkeypatch.setattr("nucfl.data.cache._UNWRITTEN_BYTES", 500)
    before = set(tmp_path.rglob("*"))
    assert check("scans", *settings)[0] == 0
    assert set(tmp_path.rglob("*")) == before and not any(home.iterdir())


def test_codes_train_an_embedding_and_unknown_ones_are_named(run, tmp_path):
    codes = np.arange(240) % 12
    frame = pd.DataFrame({"age": np.arange(240) / 7, "ward": codes, "label": codes % 2})
    frame.to_csv(path := tmp_path / "wards.csv", index=False)
    data = {"sites": [str(path)], "codes": ["ward"]}
    with pytest.raises(InputError, match=r"looks up an input as a code.*data\.codes"):
        run({"data.sites": [str(path)], "model.name": "toys:Embedded"})
    done = run({"data": data, "model.name": "toys:Embedded", "training.lr": 1.0})
    model = nucfl.load(done.path)
    np.testing.assert_array_equal(model.predict_proba(frame).argmax(1), frame["label"])
    assert model.reasons_to_refer(frame[:2].assign(ward=[3, -1]))[1].endswith("range: ward")
    with pytest.raises(InputError, match="lacks a code that is in ward"):
        model.predict_proba(frame.assign(ward=12))
