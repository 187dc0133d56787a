import json
import tomllib

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file
from scipy import sparse

import nucfl
from nucfl.cli import main
from nucfl.data.memory import hold_data
from nucfl.data.simulation import read_simulated_data
from nucfl.study.config import load_config

QUICK = {"rounds": 2, "training.epochs": 1, "training.device": "cpu"}
TABLE = {
    "label": "outcome",
    "group": "patient",
    "ignore": ["ward"],
    "categorical": ["grade"],
    "missing": ["-9"],
    "label_map": {"very ill": "ill"},
    "limit": 110,
}


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr("nucfl.report.write_report", lambda run: None)


def make_frame(count=120, seed=0):
    rng = np.random.default_rng(seed)
    ill = rng.integers(2, size=count)
    return pd.DataFrame(
        {
            "patient": [f"p{seed}-{row // 2}" for row in range(count)],
            "ward": rng.choice(["east", "west"], count),
            "Blood pressure": np.where(rng.random(count) < 0.1, -9, rng.normal(120 + 9 * ill, 9)),
            "weight": np.where(rng.random(count) < 0.1, np.nan, rng.normal(70, 9, count)),
            "grade": pd.array(rng.choice([1, 2, 3, None], count), dtype="Int64"),
            "smokes": rng.random(count) < 0.4,
            "sex": pd.Categorical(rng.choice(["f", "m", None], count)),
            "outcome": np.where(ill, rng.choice(["ill", "very ill"], count), "well"),
        },
        index=rng.permutation(count),
    )


def train(out, settings=None, **arguments):
    return nucfl.run({**QUICK, **(settings or {})}, out, "inline", **arguments)


def read_weights(run):
    return {name: array.tolist() for name, array in load_file(run / "model.safetensors").items()}


def digest_sites(keys, data=None):
    given = [] if data is None else hold_data(data)
    found = read_simulated_data(load_config({"data": keys}).data, 0, given=given)
    return {name: rows.fingerprint() for name, rows in found.sites.items()}


def test_frames_train_the_weights_of_their_files_and_the_config_names_no_file(tmp_path):
    frames = {"north": make_frame(seed=1), "south": make_frame(seed=2)}
    for name, frame in frames.items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    settings = {"data": {**TABLE, "sites": [str(tmp_path / f"{n}.csv") for n in frames]}}
    from_files = train(tmp_path / "files", settings)
    from_frames = train(tmp_path / "frames", settings, data=frames)

    assert read_weights(tmp_path / "frames") == read_weights(tmp_path / "files")
    assert from_frames["calibrated"] == from_files["calibrated"]
    pd.testing.assert_frame_equal(frames["north"], make_frame(seed=1))
    stored = tomllib.loads((tmp_path / "frames" / "config.toml").read_text())["data"]
    assert stored["sites"] == ["<in memory> north", "<in memory> south"] and "source" not in stored


@pytest.mark.parametrize("keys", [{"clients": 3}, {"site_column": "ward"}])
def test_each_form_of_a_table_gives_the_sites_of_its_file(tmp_path, keys):
    frame, keys = make_frame(), TABLE | keys
    frame.to_csv(tmp_path / "all.csv", index=False)
    expected = digest_sites({**keys, "source": str(tmp_path / "all.csv")})
    x, y = frame.drop(columns="outcome"), frame["outcome"]
    for data in (frame, frame.set_index("patient"), (x, y), (x, list(y)), (x, y.to_frame())):
        assert digest_sites({**keys, "source": "<in memory>"}, data) == expected

    keys |= {"source": "<in memory>", "columns": list(frame.columns)}
    for data in (frame.set_axis(range(8), axis=1), (x.set_axis(range(7), axis=1), y)):
        assert digest_sites(keys, data) == expected


def test_each_form_of_arrays_gives_the_sites_of_its_file(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(90, 4)), rng.choice(["a", "b", "c"], 90)
    np.savez(tmp_path / "all.npz", x=x, y=y)
    keys = {"clients": 3, "label_map": {"c": "b"}}
    expected = digest_sites({**keys, "source": str(tmp_path / "all.npz")})
    for data in (
        (x, y),
        [x.tolist(), y.tolist()],
        (torch.tensor(x, requires_grad=True), pd.Series(y)),
        (sparse.csr_matrix(x), pd.Categorical(y)),
    ):
        assert digest_sites({**keys, "source": "<in memory>"}, data) == expected


FRAME = pd.DataFrame({"dose": np.arange(40.0) % 7, "label": np.arange(40) % 2})
X, Y = FRAME[["dose"]], FRAME["label"]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (X.to_numpy(), r"data is a numpy.ndarray.*\(x, y\) pair"),
        ("rows.csv", "A path goes in data.source"),
        ({}, "a name of its own"),
        ({1: FRAME, "1": FRAME}, "a name of its own"),
        ({"a": FRAME, "b": X.assign(age=Y)}, r"data\['b'\] has no column named label"),
        (FRAME[:0], "no rows"),
        ((X, Y[:9]), "40 rows in x"),
        ((X.to_numpy(), Y[:9]), "40 inputs"),
        ((X, Y[::-1]), "another order"),
        ((FRAME, Y.to_numpy()), "the column label in x"),
        ((X, X["dose"] > 3), "the column dose in x"),
        ((X.to_numpy(), ["a", None] * 20), "no label in row 1"),
        ((X.to_numpy(), None), "labels of shape"),
        (([[1, 2], [3]], [0, 1]), "differ in length"),
    ],
)
def test_bad_data_is_named_and_leaves_no_folder(tmp_path, data, words):
    with pytest.raises(nucfl.InputError, match=words):
        train(tmp_path / "run", data=data)
    assert not (tmp_path / "run").exists()


def test_an_interrupt_loses_no_finished_round_and_a_resume_needs_the_same_rows(
    tmp_path, caplog, capsys
):
    def interrupt(event):
        if event["event"] == "round":
            raise KeyboardInterrupt

    out, settings = tmp_path / "broken", {"data": {**TABLE, "clients": 2, "partition": "iid"}}
    train(tmp_path / "whole", settings, data=make_frame())
    with pytest.raises(KeyboardInterrupt):
        train(out, settings, data=make_frame(), on_event=interrupt)
    assert f"out={str(out)!r}, resume=True" in caplog.text

    with pytest.raises(SystemExit, match="2"):
        main(["run", "--out", str(out), "--resume", "--engine", "inline"])
    assert "Pass them again as data=" in capsys.readouterr().err
    with pytest.raises(nucfl.InputError, match="has changed"):
        train(out, resume=True, data=make_frame(seed=5))
    nucfl.run(out=out, engine="inline", resume=True, data=make_frame())
    assert read_weights(out) == read_weights(tmp_path / "whole")


def test_events_are_the_stored_records_and_nothing_is_printed(tmp_path, capfd):
    events, out = [], tmp_path / "run"
    changes = {"model.name": "mlp", "training.keep": "last"}
    summary = train(out, changes, data={7: FRAME, 8: (X + 1, Y)}, on_event=events.append)

    kinds = [event.pop("event") for event in events]
    assert kinds == ["started", "round", "evaluated", "round", "evaluated", "finished"]
    assert events[0] == {"out": str(out), "rounds": 2, "resumed": False}
    assert events[-1] == summary == json.loads(json.dumps(summary))
    first = json.loads((out / "rounds.jsonl").read_text().splitlines()[0])
    assert events[1]["clients"] == first["clients"] and list(first["clients"]) == ["7", "8"]
    assert events[2] == {"round": 1, "metrics": first["metrics"]}
    assert capfd.readouterr() == ("", "")


def test_a_frame_of_texts_trains_a_function_on_a_backbone_as_its_file_does(tmp_path, bert):
    from tiny_backbones import write_notes

    def head(shape, classes):
        return torch.nn.Linear(shape[0], classes)

    path = write_notes(tmp_path / "a.csv", 60, 0)
    settings = {"data.text": "note", "data.sites": [path], "model.backbone": str(bert)}
    train(tmp_path / "file", settings, model=head)
    train(tmp_path / "frame", settings, model=head, data={"a": pd.read_csv(path)})
    assert read_weights(tmp_path / "frame") == read_weights(tmp_path / "file")
    assert nucfl.load(tmp_path / "frame", model=head).predict_proba(["fever"]).shape == (1, 2)
