"""Sharing rows among sites, and a site's own split."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nucfl.config.data import Data
from nucfl.data import partitions
from nucfl.data.arrays import from_arrays
from nucfl.data.simulation import read_simulated_data
from nucfl.data.splits import split_site
from nucfl.errors import InputError


def numbered(path, rows, **more):
    """Each row's only feature is its number."""
    path.parent.mkdir(exist_ok=True)
    np.savez(path, x=np.arange(rows)[:, None], y=np.arange(rows) % 10, **more)
    return str(path)


def numbers_by_site(seed=0, **settings):
    sites = read_simulated_data(Data(**settings), seed).sites
    return {name: site.x[:, 0].astype(int).tolist() for name, site in sites.items()}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(1, 300), st.floats(0, 1), st.floats(1e-300, 1e308), st.integers(1, 12))
def test_dirichlet_uses_each_row_once_and_leaves_no_site_empty(rows, share, alpha, classes):
    clients, rng = max(1, round(share * rows)), np.random.default_rng(rows)
    shares = partitions.dirichlet(rng.integers(classes, size=rows), clients, alpha, rng)
    assert len(shares) == clients
    assert min(map(len, shares)) >= 1
    assert sorted(np.concatenate(shares)) == list(range(rows))


def test_tiny_alpha_is_skewed_and_too_many_sites_are_refused(tmp_path):
    source = numbered(tmp_path / "a.npz", 200)
    sites = numbers_by_site(source=source, clients=50, alpha=0.01)
    assert len(sites) == 50
    assert np.mean([len({row % 10 for row in rows}) for rows in sites.values()]) < 1.5
    with pytest.raises(InputError, match=r"data\.clients = 300, but there are only 200 rows"):
        numbers_by_site(source=source, clients=300, alpha=0.01)


@pytest.mark.parametrize("choice", [{"alpha": 100}, {"partition": "iid"}])
def test_nearly_uniform_data_gives_every_site_every_class(tmp_path, choice):
    sites = numbers_by_site(source=numbered(tmp_path / "a.npz", 10_000), **choice)
    counts = np.array([np.bincount(np.array(rows) % 10) for rows in sites.values()])
    assert counts.shape == (10, 10)
    assert 60 < counts.min() <= counts.max() < 140
    assert sorted(row for rows in sites.values() for row in rows) == list(range(10_000))


def test_shares_have_the_dirichlet_variance():
    labels = np.repeat(np.arange(400), 200)
    shares = partitions.dirichlet(labels, 5, 0.5, np.random.default_rng(0))
    fractions = np.array([np.bincount(labels[rows], minlength=400) for rows in shares]) / 200
    assert fractions.var() == pytest.approx(0.2 * 0.8 / (5 * 0.5 + 1), rel=0.1)


def test_natural_partition_keeps_writers_whole(tmp_path):
    source = numbered(tmp_path / "a.npz", 70, writer=[f"w{row % 7}" for row in range(70)])
    assert len(numbers_by_site(source=source, partition="natural")) == 7
    sites = numbers_by_site(source=source, partition="natural", clients=3)
    assert sorted(len({row % 7 for row in rows}) for rows in sites.values()) == [2, 2, 3]
    with pytest.raises(InputError, match="only 7 writers"):
        numbers_by_site(source=source, partition="natural", clients=8)
    with pytest.raises(InputError, match="whose each row is"):
        numbers_by_site(partition="natural")


def test_limit_draws_random_rows_by_the_seed(tmp_path):
    choice = {"source": numbered(tmp_path / "a.npz", 1000), "limit": 50, "clients": 1}
    [rows] = numbers_by_site(**choice).values()
    assert len(set(rows)) == 50
    assert max(rows) > 500
    assert numbers_by_site(**choice) == {"site-0": rows} != numbers_by_site(seed=1, **choice)


def test_sites_are_named_by_stem_and_then_by_folder(tmp_path):
    paths = [numbered(tmp_path / name, 5) for name in ("a/data.npz", "b/data.npz", "c.v2.npz")]
    assert list(numbers_by_site(sites=paths)) == ["a-data", "b-data", "c.v2"]
    with pytest.raises(InputError, match="the same site"):
        numbers_by_site(sites=[paths[0], paths[0]])


@pytest.mark.parametrize(
    ("rows", "holdout", "test", "sizes"),
    [(100, 0.1, 0.2, (70, 10, 20)), (100, 0, 0, (100, 0, 0)), (1, 0.5, 0.4, (1, 0, 0))],
)
def test_split_is_disjoint_and_keeps_a_training_row(rows, holdout, test, sizes):
    dataset = from_arrays(np.arange(rows)[:, None], np.zeros(rows), "rows")
    site = split_site(dataset, "a", 0, holdout, test)
    parts = (site.train, site.holdout, site.test)
    assert tuple(map(len, parts)) == sizes
    assert sorted(np.concatenate([part.x[:, 0] for part in parts])) == list(range(rows))
    if rows > 1:
        again, other = (split_site(dataset, name, 0, holdout, test).train for name in "ab")
        assert again.fingerprint() == site.train.fingerprint() != other.fingerprint()
