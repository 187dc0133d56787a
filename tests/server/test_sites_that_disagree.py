"""A site whose rows are another's, or whose update or count is implausible, is named."""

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


def test_a_site_that_holds_part_of_anothers_file_splits_it_alike(notes_with):
    notes = notes_with(lambda own: pd.concat([own[:80], patients(0)[:120]]), rounds=1)
    assert notes[0].startswith("Some rows are at several sites, and fall on the same side")


def test_a_shuffled_copy_of_another_sites_file_stops(notes_with):
    copy = patients(0).sample(frac=1, random_state=0).iloc[:, ::-1]
    with pytest.raises(nucfl.InputError, match="x, y hold the same rows"):
        notes_with(lambda _: copy)


@pytest.mark.slow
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
