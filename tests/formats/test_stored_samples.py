"""What ede32cb stored opens whole. README.md describes the samples."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from masked_sites import MaskedSites
from real_sites import RealSites
from record_samples import COMMON, MASKED, PRIVATE, SITES, weights_of

import nucfl
from nucfl.cli import main
from nucfl.deploy.identities import read_identity, read_roster

PATHS = [f"data/{name}.csv" for name in SITES]


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("ede32cb"), tmp_path / "samples"))


@pytest.fixture
def base():
    """The `run` fixture starts from these settings."""
    return COMMON


@pytest.fixture
def command(capsys):
    def call(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            main(list(words))
        printed = capsys.readouterr()
        assert not end.value.code, printed.err
        return printed.out

    return call


def read_json(path):
    return json.loads(Path(path).read_text())


def read_rounds(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_predicts(command, expected, *arguments):
    command("predict", *arguments, "data/new.csv", "--out", "now.csv")
    before, now = pd.read_csv(f"expected/{expected}.csv"), pd.read_csv("now.csv")
    # Rows with an empty set are now referred, as are those without a ward, which training had.
    newly = pd.read_csv("data/new.csv").ward.isna() | before["set"].isna()
    assert set(now.decision[newly]) == {"refer"}
    now, before = now[before.columns][~newly], before[~newly]
    pd.testing.assert_frame_equal(now, before, check_dtype=False, atol=1e-5)


@pytest.mark.parametrize(
    ("expected", "arguments"),
    [("run", ["run"]), ("run-south", ["run", "--site", "south"]), ("site", ["site"])],
)
def test_a_model_gives_the_same_probabilities_sets_and_decisions(command, expected, arguments):
    assert_predicts(command, expected, *arguments)
    probs = nucfl.load(*arguments[::2]).predict_proba("data/new.csv")
    assert probs[:, 0] == pytest.approx(pd.read_csv(f"expected/{expected}.csv")["p_ill"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "words"), [("run", "south"), ("site", "north"), ("private-finished/run", "psilon")]
)
def test_a_folder_gets_its_report(command, folder, words):
    command("report", folder)
    assert words in Path(folder, "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_finished_run_goes_on_with_its_state_its_pressure_and_its_best_round():
    stored = read_rounds("run/rounds.jsonl")
    assert read_json("run/summary.json")["kept_round"] < len(stored) and stored[-1]["pressure"]
    summary = nucfl.run({"rounds": 6}, "run", "inline", resume=True)
    assert not any("state" in note for note in summary["notes"])
    assert weights_of("run") == pytest.approx(np.loadtxt("expected/run-resumed.txt"), abs=1e-5)
    rounds = read_rounds("run/rounds.jsonl")
    assert rounds[0]["seconds"] == stored[0]["seconds"]
    for now, before in zip(rounds, read_rounds("expected/run-resumed.jsonl"), strict=True):
        assert now["pressure"] == pytest.approx(before["pressure"], abs=1e-5)
        assert now["metrics"] == pytest.approx(before["metrics"], abs=1e-4)


@pytest.mark.slow
def test_a_finished_run_still_knows_the_weights_of_its_best_round():
    before = weights_of("run")
    nucfl.run({"decision.coverage": 0.7}, "run", "inline", resume=True)
    assert np.array_equal(weights_of("run"), before)


def test_a_sites_model_is_adapted_in_its_own_folder_and_the_earlier_one_is_kept(command):
    before = Path("site/model.safetensors").read_bytes()
    command("adapt", "site", "data/later.csv", "--out", "site")
    # The release made a slight correction, which these rows do not favour, and which is left out.
    card = nucfl.load("site").card
    assert card.correction is None and not read_json("site/site.json")["is_corrected"]
    command("predict", "site", "data/new.csv", "--out", "now.csv")
    now, released = pd.read_csv("now.csv"), pd.read_csv("expected/adapted.csv")
    assert now["p_ill"].values == pytest.approx(released["p_ill"].values, abs=2e-3)
    assert now["label"].tolist() == released["label"].tolist() and now["set"].notna().all()
    assert Path("site/earlier-1/model.safetensors").read_bytes() == before
    assert read_json("site/site.json")["rows"].keys() >= {"calibration", "conformal"}


def test_a_monitors_history_goes_on_and_counts_no_row_twice(command):
    command("monitor", "site", "data/new.csv")
    command("monitor", "site", "data/later.csv")
    now, before = read_json("site/monitor/monitor.json"), read_json("expected/monitor.json")
    assert len(list(Path("site/monitor").glob("history-*"))) == 1
    (accepted, sets), released = now["promises"], before["promises"][1]
    # The guarantees now share their level with more tests, so the sets' margin is wider.
    assert sets.pop("allowed") >= released.pop("allowed")
    # Four rows lack a ward, and now count neither for nor against a guarantee.
    assert sets == pytest.approx(released | {"rows": 76, "tested_rows": 116})
    # A row with an empty set is no longer accepted, but the release's counts stand.
    earlier = [accepted[f"tested_{count}"] - accepted[count] for count in ("misses", "rows")]
    assert earlier == before["looks"][0]["counts"]["Accepted, and wrong"]
    assert now["looks"][0].items() >= before["looks"][0].items()
    assert [look["rows"] for look in now["looks"]] == [40, 0, 80] and now["rows_so_far"] == 120
    assert all(check["tested_rows"] > check["rows"] for check in now["promises"])


def private_sites(sample, **policy):
    sites = RealSites(PATHS[:2], Path(sample, "state"))
    for name in SITES[:2]:
        sites.start(name, **policy)
    return sites


@pytest.mark.slow
@pytest.mark.parametrize("sample", ["private-stopped", "private-finished"])
def test_a_ledgers_spent_budget_still_counts(run, sample):
    with pytest.raises(nucfl.InputError, match=r"privacy budget .*privacy\.epsilon"):
        run(PRIVATE | {"privacy.epsilon": 1.1}, engine=private_sites(sample, epsilon=3))
    run(PRIVATE | {"privacy.epsilon": 1}, engine=private_sites(sample, epsilon=3))


@pytest.mark.slow
def test_a_stopped_private_run_resumes_to_its_end_and_pays_nothing_twice(run):
    """Had the sites paid again for round 2, they would have nothing left for round 3."""
    sites = private_sites("private-stopped", epsilon=2)
    result = run(PRIVATE, Path("private-stopped/run"), sites, resume=True)
    assert [sorted(line["clients"]) for line in result.history] == [SITES[:2]] * 3
    assert result.summary["raw"] and not any("state" in note for note in result.summary["notes"])
    run(PRIVATE | {"privacy.epsilon": 1}, engine=private_sites("private-stopped", epsilon=3))


@pytest.mark.parametrize("server", ["private-stopped", "private-finished"])
def test_sites_that_finished_a_private_run_repeat_their_stored_replies(run, server):
    """Noise drawn afresh would give other numbers, and would be a second release."""
    before = read_json("private-finished/run/summary.json")
    weights = weights_of("private-finished/run")
    migrated = PRIVATE | {"data.confirm": ["*"], "data.group": "none"}
    result = run(migrated, Path(server, "run"), private_sites("private-finished"), resume=True)
    assert result.vector == pytest.approx(weights, abs=1e-6)
    assert result.summary["temperature"] == pytest.approx(before["temperature"])
    assert result.summary["raw"]["accuracy"] == pytest.approx(before["raw"]["accuracy"])


def test_the_held_out_accounts_of_a_finished_private_run_stay_spent(run):
    """Without south the temperature moves, so the evaluation is a new request to north."""
    for name in ("summary.json", "model.safetensors"):
        Path("private-finished/run", name).unlink()
    sites = private_sites("private-finished")
    sites.start("south", share="none")
    result = run(PRIVATE, Path("private-finished/run"), sites, resume=True)
    assert result.summary["raw"] is None
    assert any("budget is spent" in line for line in sites.logs["north"])


@pytest.fixture
def kits(command):
    """Certificates expire, so the stored identity keys and roster go into new kits."""
    command("provision", "--server", "localhost:9092", "--sites", ",".join(SITES))
    return shutil.copytree("masked/kits", Path("kits"), dirs_exist_ok=True)


def test_identity_keys_and_a_roster_keep_their_fingerprint(command, kits):
    fingerprint = Path("expected/fingerprint.txt").read_text()
    assert command("roster", "kits/server") == fingerprint
    lines = [command("identity", f"kits/{name}", "--made-here") for name in SITES]
    assert command("roster", "kits/server", *lines) == fingerprint


@pytest.mark.slow
def test_a_masked_run_killed_before_unmasking_resumes_to_the_unbroken_weights(run, command, kits):
    for name in SITES:
        command("identity", f"kits/{name}", "--made-here")
    sites = MaskedSites(PATHS, Path("masked/state"))
    sites.keys = {name: read_identity(kits / name) for name in SITES}
    sites.identities = read_roster(kits / "server")
    for name in SITES:
        sites.start(name)
    result = run(MASKED, Path("masked/run"), sites, resume=True)
    assert result.vector == pytest.approx(np.loadtxt("expected/masked.txt"), abs=1e-6)
    assert [sorted(line["clients"]) for line in result.history] == [SITES] * 2
    longer = run(MASKED | {"rounds": 3}, Path("masked/run"), sites, resume=True)
    assert sorted(longer.history[2]["clients"]) == SITES
    assert not any("state" in note for note in longer.summary["notes"])
