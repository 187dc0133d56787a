"""A site with a mistake in its data is named, and honest differences raise no alarm."""

import numpy as np
import pandas as pd
import pytest

import nucfl
from nucfl.client import local_round
from nucfl.protocol.requests import Description


def patients(seed, count=200):
    rng = np.random.default_rng(seed)
    ill = rng.random(count) < 0.3 + 0.1 * (seed % 3)
    return pd.DataFrame(
        {
            "glucose": rng.normal(5.5 + 2 * ill, 1).round(1),
            "weight": rng.normal(75, 13, count).round(),
            "crp": rng.lognormal(1, 1, count).round(1),
            "sex": rng.integers(0, 2, count),
            "grade": rng.integers(0, 4, count),
            "ward": rng.choice(["east", "west"], count),
            "height": rng.normal(170, 10, count).round(),
            "label": np.where(ill, "ill", "well"),
        }
    )


@pytest.fixture
def notes_with(run, tmp_path):
    def go(spoil, names="xyz", sizes=(200, 200, 200), **settings):
        for seed, (name, size) in enumerate(zip(names, sizes, strict=False)):
            table = patients(seed, size)
            (spoil(table) if name == "y" else table).to_csv(tmp_path / f"{name}.csv", index=False)
        sites = [str(tmp_path / f"{name}.csv") for name in names]
        return run({"data.sites": sites, "rounds": 2, **settings}).summary["notes"]

    return go


def column(name, change):
    return lambda table: table.assign(**{name: change(table[name])})


@pytest.mark.parametrize("names", ["xy", "xyz"])
@pytest.mark.parametrize(
    "name, change, words",
    [
        ("glucose", lambda v: v * 18, "another unit"),
        ("weight", lambda v: v * 2.2, "another unit"),
        ("weight", lambda v: v * 1000, "another unit"),
        ("crp", lambda v: v / 20, "another unit"),
        ("sex", lambda v: v + 1, "coded in another way"),
        ("sex", lambda v: 2 * v - 1, "coded in another way"),
        ("weight", lambda v: (v - v.mean()) / v.std(), "standardised already"),
        ("weight", lambda v: v.mask(v.index % 40 == 0, 99999), "missing value"),
        ("crp", lambda v: v.mask(v.index % 20 == 0, -999), "missing value"),
        ("height", lambda v: v.mask(v.index % 10 == 0, -9), "missing value"),
        ("sex", lambda v: v.mask(v.index % 10 == 0, 9), "missing value"),
        ("weight", lambda v: 0 * v, "never varies"),
        ("ward", lambda v: v.str[0], "coded in another way"),
    ],
)
def test_the_site_and_the_column_are_named(notes_with, names, name, change, words):
    note = notes_with(column(name, change), names, rounds=1)[0]
    # With two sites there is no telling which is right, so either may come first.
    assert note.startswith(f"Column {name} at {'y ' if len(names) > 2 else ''}") and words in note


def test_a_site_that_holds_part_of_anothers_file_is_named(notes_with):
    notes = notes_with(lambda own: pd.concat([own[:80], patients(0)[:120]]), rounds=1)
    assert notes[0].startswith("120 of the 200 rows of y are also rows of x.")


def test_grades_that_are_off_by_one_are_named(notes_with):
    assert notes_with(column("grade", lambda v: v + 1))[0].startswith(
        "Column grade at y looks coded"
    )


def test_declared_categories_with_other_codes_are_named(notes_with):
    notes = notes_with(column("sex", lambda v: v + 1), **{"data.categorical": ["sex"]})
    assert "Column sex at y" in notes[0] and "1, 2" in notes[0]


def test_labels_under_other_names_are_named(notes_with):
    notes = notes_with(column("label", lambda v: v.replace("ill", "sick")), rounds=1)
    assert notes[0].startswith("The labels at y look coded in another way: it has sick, well,")


def test_an_older_and_all_male_population_raises_no_alarm(notes_with):
    assert notes_with(lambda table: table.assign(weight=table["weight"] + 12, sex=1)) == []


@pytest.mark.parametrize("size", [200, 1000])
def test_flipped_labels_name_that_site_alone_even_if_it_is_the_largest(notes_with, size):
    flip = column("label", lambda v: v.map({"ill": "well", "well": "ill"}))
    [note] = [
        note for note in notes_with(flip, sizes=(200, size, 200), rounds=4) if "held-out" in note
    ]
    assert "results of y stand far apart" in note


def test_a_shuffled_copy_of_another_sites_file_is_named(notes_with):
    copy = patients(0).sample(frac=1, random_state=0).iloc[:, ::-1]
    assert notes_with(lambda _: copy)[0].startswith("x, y hold the same rows")


@pytest.mark.parametrize("name", ["fedavg", "fedmr"])
def test_an_outsized_update_is_named_in_the_report(run, monkeypatch, name):
    def train(trainer, network, *rest, true=local_round.train):
        start, result = network.weights.clone(), true(trainer, network, *rest)
        if len(trainer.batches.labels) == 24:
            network.weights.lerp_(start, -29)
        return result

    monkeypatch.setattr(local_round, "train", train)
    result = run({"strategy.name": name, "rounds": 1})
    assert result.summary["notes"][0].startswith("c sent an update over")
    assert "c sent an update over" in nucfl.report.write_report(result.path).read_text()


def test_a_claim_of_a_trillion_rows_is_named(run, monkeypatch):
    def read(answer, true=Description.read):
        own = true(answer)
        return own.model_copy(update={"examples": 10**12}) if own.examples == 24 else own

    monkeypatch.setattr(Description, "read", read)
    assert run().summary["notes"][0].startswith("c claims 1,000,000,000,000 training rows")


@pytest.mark.parametrize("seed", range(3))
def test_dirichlet_sites_raise_no_alarm(run, seed):
    data = {"sites": [], "alpha": 0.1}
    notes = run({"seed": seed, "data": data, "model.name": "mlp", "training.lr": 0.01}).summary[
        "notes"
    ]
    assert not [note for note in notes if "Only rows from" not in note]
