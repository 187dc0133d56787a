"""Patients stay together unasked: by their ids, their files, and copies of their rows."""

import numpy as np
import pandas as pd
import pytest
from dicom_files import save as save_scan
from dicom_files import scan
from PIL import Image

from nucfl.config.data import Data, ReadOptions
from nucfl.data import read as read_source
from nucfl.data import read_site
from nucfl.data.memory import InMemory
from nucfl.data.simulation import read_simulated_data
from nucfl.data.splits import pool, split_site
from nucfl.errors import InputError

WHO = np.repeat(np.arange(60), 4)


def table(who=WHO, seed=0, **others):
    """The input `a` is the person's number and a half, so that a split can be read from it."""
    noise = np.random.default_rng(seed).normal(size=len(who)).round(4)
    return pd.DataFrame({"a": who + 0.5, "b": noise, "label": who % 2, **others})


def coarse(rows, seed):
    """Related inputs with few values, so that many people's rows are equal by chance."""
    rng = np.random.default_rng(seed)
    age, ward = rng.integers(40, 90, rows), rng.integers(0, 4, rows)
    pulse = 10 * np.round(age / 20 + rng.normal(4, 1, rows))
    flags = {f"ward_{n}": (ward == n).astype(int) for n in range(4)}
    return pd.DataFrame({"age": age, "pulse": pulse, **flags, "label": rng.integers(0, 2, rows)})


@pytest.fixture
def save(tmp_path):
    def save(frame, name="a"):
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
        return str(tmp_path / f"{name}.csv")

    return save


@pytest.fixture
def read(tmp_path, save):
    def read(frame, **options):
        return read_site(tmp_path / save(frame), ReadOptions(**options))

    return read


def is_grouped_as(rows, who):
    return len({*zip(rows.groups, who, strict=True)}) == len({*rows.groups}) == len({*who})


def sides(sites):
    """The values of `a` in the training, holdout and test rows of all sites."""
    splits = [split_site(rows, name, 1, 0.2, 0.3) for name, rows in sites.items()]
    return [
        {a for split in splits for a in getattr(split, side).x[:, 0].tolist()}
        for side in ("train", "holdout", "test")
    ]


@pytest.mark.parametrize("name", ["patient_nbr", "subject_id", "MRN", "id"])
@pytest.mark.parametrize("spell", [int, "P{:03}".format])
def test_an_id_that_no_key_names_is_the_group_and_no_input(read, name, spell):
    frame = table(**{name: list(map(spell, WHO))})
    rows = read(frame)
    assert [column.name for column in rows.columns] == ["a", "b"] and is_grouped_as(rows, WHO)
    with pytest.raises(InputError, match="looks like an identifier"):
        read(frame, group="none")


def test_a_frames_index_may_name_the_patient():
    frame = table(patient_id=WHO).set_index("patient_id")
    assert is_grouped_as(read_source(InMemory(frame), ReadOptions()), WHO)


def test_an_id_that_is_declared_an_input_is_asked_about(read):
    with pytest.raises(InputError, match='group = "patient_id"'):
        read(table(patient_id=WHO), codes=["patient_id"])


def test_a_blank_id_is_a_person_of_its_own(read):
    ids = np.where(WHO < 5, np.resize(["", "NA", "unknown"], len(WHO)), WHO)
    assert is_grouped_as(read(table(mrn=ids)), np.where(WHO < 5, -1 - np.arange(len(WHO)), WHO))


def test_the_floors_count_people_whatever_the_group(read):
    frame = table(mrn=WHO, visit=np.arange(len(WHO)) // 2)
    for options in ({"group": "none"}, {"group": "visit", "confirm": ["*"]}):
        rows = read(frame, inputs=["a", "b"], **options)
        assert rows.count_people() == 60
        assert rows.groups is None or len(set(rows.groups)) == 120


def test_a_group_that_is_finer_than_the_patient_is_joined(read):
    frame = table(mrn=WHO, visit=np.arange(len(WHO)) // 2)
    assert is_grouped_as(read(frame, group="visit"), WHO)
    with pytest.raises(InputError, match=r'each value of visit.*group = "mrn"'):
        read(frame, group="visit", is_private=True)


def test_signs_that_join_most_rows_stop(read):
    with pytest.raises(InputError, match="makes one patient of 160 of its 240 rows"):
        read(table(mrn=np.where(WHO < 40, 0, WHO)))


def test_a_private_run_must_be_told_its_unit(read):
    for frame in (table(mrn=WHO), pd.concat([table()] * 4)):
        with pytest.raises(InputError, match="A private run would protect each row"):
            read(frame, is_private=True)
    assert read(table(mrn=WHO), ignore=["mrn"], group="none", is_private=True).groups is None
    assert read(table().iloc[[*range(240), 0, 1, 2]], is_private=True).groups is None
    assert read(table(mrn=np.arange(240) % 238), is_private=True).groups is None


def test_one_patient_at_two_sites_falls_on_one_side(save):
    def overlap(north, south):
        files = [save(table(w, len(w), mrn=w), n) for n, w in (("n", north), ("s", south))]
        found = sides(read_simulated_data(Data(sites=files, ignore=["mrn"]), 0).sites)
        return sum(map(len, found)) - len({*north, *south})

    everyone = np.arange(400)
    assert overlap(np.repeat(everyone, 2), np.repeat(everyone[100:], 3)) == 0
    # Where nobody has two rows the splits keep their sizes, so a few at the cuts differ.
    assert overlap(np.repeat(everyone, 2), everyone[100:]) <= 20


def test_copies_stay_on_one_side_and_chance_matches_do_not(read):
    frame = table(np.arange(200))
    copied = pd.concat([frame, frame[:50], frame[:10]]).sample(frac=1, random_state=0)
    assert is_grouped_as(read(copied), copied["a"])
    assert read(copied, group="none").groups is None
    assert all(read(coarse(rows, rows)).groups is None for rows in (50, 300, 2000, 20_000))
    flags = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (200, 30))).add_prefix("x")
    assert is_grouped_as(read(pd.concat([flags] * 3).assign(label=1)), np.arange(600) % 200)


def test_copies_join_patients_and_texts(read):
    frame = pd.concat([table(mrn=WHO), table(mrn=WHO + 100)])
    assert is_grouped_as(read(frame), np.tile(WHO, 2))
    notes = pd.DataFrame({"note": [f"Seen for reason {n}" for n in WHO], "label": WHO % 2})
    assert is_grouped_as(read(notes, text="note"), WHO)


def test_copies_at_several_sites_fall_on_one_side_and_equal_sites_stop(save):
    frame = table(np.arange(300))
    files = [save(frame[:200], "n"), save(frame[100:].iloc[:, ::-1], "s")]
    sites = read_simulated_data(Data(sites=files, inputs=["a", "b"]), 0).sites
    assert sum(map(len, sides(sites))) == 300
    files = [save(frame, "n"), save(frame[::-1], "s")]
    with pytest.raises(InputError, match="n, s hold the same rows"):
        read_simulated_data(Data(sites=files), 0)
    assert read_simulated_data(Data(sites=files, group="none", confirm=["*"]), 0).sites


def test_sites_with_and_without_groups_are_pooled(read):
    assert pool([read(table(mrn=WHO)), read(table())]).count_people() == 60 + 240


def test_a_test_set_keeps_its_chance_matches_and_other_peoples_equal_rows(save):
    def tested(train, test, **keys):
        data = Data(source=save(train), test_source=save(test, "t"), **keys)
        return len(read_simulated_data(data, 0).test)

    assert tested(coarse(3000, 0), coarse(1000, 1)) == 1000
    frame = table(np.arange(300), mrn=1000 + np.arange(300))
    others = frame[150:].assign(mrn=frame["mrn"] + 1000)
    assert tested(frame[:200], others, group="mrn") == 150
    later = table(np.arange(150, 300), seed=1, mrn=1000 + np.arange(150, 300))
    with pytest.raises(InputError, match="shares 50 of its patients' ids"):
        tested(frame[:200], later, ignore=["mrn"])
    numbered = [rows.assign(mrn=np.arange(len(rows))) for rows in (frame[:200], later)]
    assert tested(*numbered, ignore=["mrn"]) == 150


def draw(folder, names, seed=0):
    rng = np.random.default_rng(seed)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (8, 8), dtype=np.uint8)).save(folder / name)
    return names


FEW = WHO[:48]


@pytest.mark.parametrize(
    ("layout", "group"),
    [
        ("train/patient{who:05}/study{visit}/view{n}.png", "folder"),
        ("east/{label}/{who}/{n}.png", "folder"),
        ("images/person{who}_view{n}.png", "filename"),
        ("images/{who}.png", "file"),
        ("images_{who:03}/{n}.png", None),
        ("{label}/{n}.png", None),
    ],
)
def test_a_manifests_paths_show_the_patient(tmp_path, read, layout, group):
    files = [layout.format(who=w, n=n, visit=n % 2, label=w % 2) for n, w in enumerate(FEW)]
    manifest = pd.DataFrame({"file": draw(tmp_path, files), "label": FEW % 2})
    if group is None:
        assert read(manifest, image="file").groups is None
        return
    assert is_grouped_as(read(manifest, image="file"), FEW)
    with pytest.raises(InputError, match=f'private run.*group = "{group}"'):
        read(manifest, image="file", is_private=True)
    assert is_grouped_as(read(manifest, image="file", group=group, is_private=True), FEW)


def test_file_names_that_share_a_number_are_asked_about(tmp_path):
    draw(tmp_path, [f"{who % 2}/{who:08}_{n:03}.png" for n, who in enumerate(FEW)])
    with pytest.raises(InputError, match='group = "filename"'):
        read_site(tmp_path, ReadOptions())
    assert len({*read_site(tmp_path, ReadOptions(group="filename")).groups}) == len({*FEW})


@pytest.mark.parametrize("options", [{}, {"ignore": ["chart_id"]}])
def test_a_shuffled_id_with_many_rows_each_is_asked_about(read, options):
    who = np.random.default_rng(0).permutation(np.repeat(np.arange(100), 20))
    with pytest.raises(InputError, match='\ngroup = "chart_id"'):
        read(table(who, chart_id=7 * who + 1000), **options)


def test_an_array_of_patients_that_cannot_be_read_is_not_passed_over(tmp_path):
    x, ids = table()[["a", "b"]].to_numpy(), WHO.astype(str).astype(object)
    np.savez(path := tmp_path / "rows.npz", x=x, y=WHO % 2, patient_id=ids)
    with pytest.raises(InputError, match=r"patient_id seems to say .* astype\(str\)"):
        read_site(path, ReadOptions())
    assert read_site(path, ReadOptions(group="none")).groups is None


def test_folders_that_may_be_kinds_are_asked_about(tmp_path):
    kinds = ["pug", "collie", "tabby", "siamese"]
    draw(tmp_path, [f"{n % 2}/{kinds[n % 4]}/{n}.png" for n in range(24)])
    with pytest.raises(InputError, match='group = "folder"'):
        read_site(tmp_path, ReadOptions())
    assert read_site(tmp_path, ReadOptions(group="none")).groups is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "is_grouped"),
    [
        (lambda who: {"PatientID": f"Q{who}"}, True),
        (lambda who: {"PatientID": "ANON", "StudyInstanceUID": f"1.2.{who + 1}"}, True),
        (lambda who: {"PatientID": "ANON"}, False),
    ],
)
def test_dicom_slices_stay_with_their_patient(tmp_path, fields, is_grouped):
    rng, order = np.random.default_rng(0), np.argsort(FEW % 2, kind="stable")
    for n, who in enumerate(FEW):
        (folder := tmp_path / str(who % 2)).mkdir(exist_ok=True)
        pixels = rng.integers(0, 256, (8, 8), dtype=np.uint8)
        save_scan(scan(pixels, **fields(who)), folder / f"IM{n:03}")
    rows = read_site(tmp_path, ReadOptions())
    assert is_grouped_as(rows, FEW[order]) if is_grouped else rows.groups is None
    assert "Q1" not in str(rows.notes)
    if fields(0)["PatientID"] != "ANON":
        named = read_site(tmp_path, ReadOptions(group="PatientID", is_private=True))
        assert named.groups.tolist() == rows.groups.tolist()
        assert read_site(tmp_path, ReadOptions(group="none")).count_people() == 12


def test_a_validation_set_is_the_test_set_if_there_is_none(tmp_path):
    draw(tmp_path / "scans", [f"{s}/{n % 2}/{n}.png" for s in ("train", "val") for n in range(20)])
    x, y = np.random.default_rng(0).normal(size=(70, 3)), np.arange(70) % 2
    np.savez(tmp_path / "a.npz", x_train=x[:50], y_train=y[:50], x_val=x[50:], y_val=y[50:])
    for name in ("scans", "a.npz"):
        source = {"source": str(tmp_path / name), "clients": 2}
        assert len(read_simulated_data(Data(**source), 0).test) == 20
        assert read_simulated_data(Data(**source, confirm=["*"]), 0).test is None


@pytest.mark.slow
def test_a_run_is_the_same_with_found_and_named_groups_and_at_real_sites(run, real_sites, save):
    rng = np.random.default_rng(0)

    def site(name, who):
        traits = np.random.default_rng(who[0]).normal(size=(1000, 2))[who]
        frame = pd.DataFrame(traits + rng.normal(0, 0.1, traits.shape)).add_prefix("x").round(3)
        return save(frame.assign(mrn=who, label=who % 2), name)

    files = [site(name, np.repeat(np.arange(n, n + 150), 4)) for name, n in (("n", 0), ("s", 100))]
    study = {"data.sites": files, "model.name": "regression", "evaluation.positive": "1"}
    study |= {"privacy.min_rows": 5, "data.share": "statistics"}
    found, named = run(study), run(study | {"data.group": "mrn"})
    real = run(study, engine=real_sites(files))
    assert found.summary["regression"]["is_clustered"]
    for other in (named, real):
        assert other.summary["coefficients"] == found.summary["coefficients"]
        assert other.summary["raw"] == found.summary["raw"]
    rows = run(study | {"data.group": "none", "data.ignore": ["mrn"]}).summary["coefficients"]
    assert found.summary["coefficients"][1]["se"] > 1.6 * rows[1]["se"]


@pytest.mark.slow
def test_intervals_allow_for_groups_that_only_one_site_or_the_test_set_has(run, save):
    def visits(name, first, each):
        who = np.repeat(np.arange(first, first + 200), each)
        traits = np.random.default_rng(0).normal(size=(1000, 2))[who]
        noisy = traits[:, 0] + np.random.default_rng(first).normal(0, 0.01, len(who))
        return save(pd.DataFrame({"x": noisy, "mrn": who, "label": traits.sum(1) > 0}), name)

    def width(summary):
        return np.ptp(summary["raw"]["ece_interval"])

    study = {"model.name": "regression", "data.ignore": ["mrn"], "data.share": "statistics"}
    mixed = run(study | {"data.sites": [visits("n", 0, 1), visits("s", 200, 5)]}).summary
    assert mixed["regression"]["is_clustered"]
    study |= {"data.sites": [visits("n", 0, 1), visits("s", 200, 1)]}
    study |= {"data.test_source": visits("t", 400, 9)}
    assert width(run(study).summary) > 1.5 * width(run(study | {"data.group": "none"}).summary)
