"""data.group keeps a patient on one side of every split, and so do the signs of one."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from nucfl.config.data import Data, ReadOptions
from nucfl.data import read_site
from nucfl.data.simulation import read_simulated_data
from nucfl.data.splits import describe, pool, split_holdout, split_site
from nucfl.errors import InputError


def visits(people, seed=0):
    """The input `a` is the person's number and a half, so that a split can be read from it."""
    rng = np.random.default_rng(seed)
    who = rng.permutation(np.repeat(people, rng.integers(1, 6, len(people))))
    columns = {"patient_id": who, "a": who + 0.5, "b": rng.normal(size=len(who)).round(4)}
    return pd.DataFrame({**columns, "label": np.where(who % 3, "well", "ill")})


def saved(path, frame):
    frame.to_csv(path, index=False)
    return str(path)


def people(dataset):
    return set(dataset.x[:, 0].astype(int).tolist())


def sides(dataset, name, seed):
    site = split_site(dataset, name, seed, 0.3, 0.2)
    return [people(part) for part in (site.train, *split_holdout(site.holdout, seed), site.test)]


def test_a_patient_falls_on_one_side_and_the_same_at_two_sites(tmp_path):
    north, south = visits(np.arange(1500)), visits(np.arange(1000, 2000), seed=1)
    saved(tmp_path / "north.csv", north.assign(patient_id=north["patient_id"].map("{:05}".format)))
    south.astype({"patient_id": float}).to_parquet(tmp_path / "south.parquet")
    options = ReadOptions(group="Patient ID")
    here, there = (read_site(tmp_path / n, options) for n in ("north.csv", "south.parquet"))
    assert [column.name for column in here.columns] == ["a", "b"]
    both = [a | b for a, b in zip(sides(here, "n", 3), sides(there, "s", 3), strict=True)]
    assert sum(map(len, both)) == 2000
    assert [len(side) / 2000 for side in both] == pytest.approx([0.5, 0.15, 0.15, 0.2], abs=0.03)
    assert sides(here, "n", 4) != sides(here, "n", 3)
    assert sides(pool([here, there]), "pooled", 3) == both
    assert "patient" not in describe(split_site(here, "n", 0, 0.1, 0)).model_dump_json()


@pytest.mark.parametrize("partition", ["iid", "dirichlet"])
def test_partitions_deal_whole_patients(tmp_path, partition):
    frame = visits(np.arange(300))
    data = {"source": saved(tmp_path / "a.csv", frame), "group": "patient_id"}
    sites = read_simulated_data(Data(**data, partition=partition, alpha=0.05), 0).sites.values()
    assert sum(len(people(site)) for site in sites) == 300
    assert sum(map(len, sites)) == len(frame)
    skew = np.mean([max(site.y.mean(), 1 - site.y.mean()) for site in sites])
    assert (skew > 0.9) == (partition == "dirichlet")
    with pytest.raises(InputError, match="only 300 groups"):
        read_simulated_data(Data(**data, clients=301), 0)


def test_one_row_of_each_group_is_drawn_evenly(tmp_path):
    frame = pd.DataFrame({"who": list("aaaabbc"), "n": np.arange(7) / 2, "label": "x"})
    rows = read_site(tmp_path / saved(tmp_path / "a.csv", frame), ReadOptions(group="who"))
    drawn = np.array([rows.one_per_group(seed) for seed in range(800)])
    np.testing.assert_allclose(np.bincount(drawn.flat) / 800, [*[0.25] * 4, 0.5, 0.5, 1], atol=0.05)
    assert rows.one_per_group(5).tolist() == drawn[5].tolist()
    with pytest.raises(InputError, match="none is left to train on"):
        split_site(rows, "a", 0, 0.99, 0)


def test_bad_groups(tmp_path):
    frame, path = visits(np.arange(50)), tmp_path / "a.csv"
    saved(path, frame.assign(patient_id=frame["patient_id"].mask(frame.index == 3)))
    groups = read_site(path, ReadOptions(group="patient_id")).groups
    assert (groups == groups[3]).sum() == 1
    with pytest.raises(InputError, match="1 rows that patient_id does not name"):
        read_site(path, ReadOptions(group="patient_id", is_private=True))
    with pytest.raises(InputError, match=r"no column patient, which data\.group"):
        read_site(path, ReadOptions(group="patient"))
    test = saved(tmp_path / "test.csv", visits(np.arange(45, 80), seed=1))
    with pytest.raises(InputError, match="shares 5 of its groups"):
        read_simulated_data(
            Data(source=saved(path, frame), test_source=test, group="patient_id"), 0
        )


def test_folders_and_arrays_have_groups_too(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(24):
        path = tmp_path / "scans" / "ab"[number % 2] / f"P{number // 4}" / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 256, (4, 4), dtype=np.uint8)
        pixels[0, 0] = number // 4
        Image.fromarray(pixels).save(path)
    [note] = read_site(tmp_path / "scans", ReadOptions()).notes
    assert "share a folder" in note
    assert "P0" not in note
    scans = read_site(tmp_path / "scans", ReadOptions(group="folder"))
    assert len(set(zip(scans.groups, scans.x[:, 0, 0], strict=True))) == len(set(scans.groups)) == 6
    np.savez(tmp_path / "a.npz", x=scans.x, y=scans.y, patient=[f"p{n}" for n in scans.x[:, 0, 0]])
    for name, group in (("scans", None), ("a.npz", None), ("a.npz", "patient")):
        rows = read_site(tmp_path / name, ReadOptions(group=group))
        assert rows.groups.tolist() == scans.groups.tolist()
    path.rename(tmp_path / "scans" / "a" / "loose.png")
    with pytest.raises(InputError, match=r"loose\.png lies in no subfolder"):
        read_site(tmp_path / "scans", ReadOptions(group="folder"))


@pytest.mark.parametrize(
    ("name", "spell", "ending"),
    [
        ("patient_id", lambda who: who, "mend"),
        ("patient_nbr", lambda who: 8222157 + 9 * who, "mend"),
        ("Subject", lambda who: who, "mend"),
        ("ID", lambda who: who, "mend"),
        ("USUBJID", lambda who: who.map("01-701-{}".format), "mend"),
        ("speaker", lambda who: who % 9, "mend"),
        ("ref", lambda who: who.map("K-{:04}".format), "stop"),
        ("eye_of", np.sort, "stop"),
        ("pt", lambda who: who, "stop"),
        ("study_uid", lambda who: who.map("1.2.840.{}".format), "stop"),
        ("patient_id", lambda who: who.index, None),
        ("patient_id", lambda who: "ANON", None),
        ("pt", lambda who: 10 + who / 8, None),
        ("child", lambda who: who % 6, None),
        ("hospital_id", lambda who: np.sort(who % 50), None),
        ("ward_id", lambda who: who % 8, None),
        ("age", lambda who: 20 + who % 60, None),
        ("seen", lambda who: pd.Timestamp("2020") + pd.to_timedelta(who, "D"), None),
    ],
)
@pytest.mark.parametrize("key", ["ignore", "inputs"])
def test_an_unread_identifier_that_repeats_groups_or_asks(tmp_path, name, spell, ending, key):
    frame = visits(np.arange(100))
    frame[name] = spell(frame.pop("patient_id"))
    path, unread = tmp_path / "a.csv", {key: [name] if key == "ignore" else ["a", "b"]}
    saved(path, frame)
    named = read_site(path, ReadOptions(**unread, group=name))
    assert not named.notes and read_site(path, ReadOptions(**unread, group="none")).groups is None
    if ending == "stop":
        with pytest.raises(InputError, match=f'(?s)"none".*\ngroup = "{name}"'):
            read_site(path, ReadOptions(**unread))
    elif ending == "mend":
        assert read_site(path, ReadOptions(**unread)).groups.tolist() == named.groups.tolist()
    else:
        assert read_site(path, ReadOptions(**unread)).groups is None


@pytest.mark.parametrize(
    "change", [lambda f: f, lambda f: f.iloc[::-1, ::-1], lambda f: f[:60], lambda f: f[-200:]]
)
@pytest.mark.parametrize("limit", [None, 30])
def test_a_sites_own_rows_are_no_test_set(tmp_path, change, limit):
    frame = visits(np.arange(100)).drop(columns="patient_id")
    frame["ward"] = np.where(frame.index < 50, "east", "west")
    sites = [saved(tmp_path / "a.csv", frame[:150]), saved(tmp_path / "b.csv", frame[150:])]
    test = saved(tmp_path / "test.csv", change(frame))
    with pytest.raises(InputError, match="holds the rows that are trained on"):
        read_simulated_data(Data(sites=sites, test_source=test, limit=limit), 0)


def test_test_rows_that_were_trained_on_are_left_out(tmp_path):
    frame = visits(np.arange(100)).drop(columns="patient_id")
    source, test = saved(tmp_path / "a.csv", frame[:200]), saved(tmp_path / "t.csv", frame[170:])
    data = read_simulated_data(Data(source=source, test_source=test), 0)
    assert data.notes[0].startswith("30 of the")
    np.testing.assert_allclose(data.test.x, frame[200:][["a", "b"]], rtol=1e-6)
    released = read_simulated_data(Data(source=source, test_source=test, confirm=["*"]), 0)
    assert len(released.test) == len(frame) - 170
