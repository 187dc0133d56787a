"""The regression on a site's rows alone, which shows the site what joining gave it."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import statsmodels.api as sm
from patients import STUDY, patients, save
from scipy.special import expit

from nucfl.report import write_report
from nucfl.runs.model import read_simulated_sites
from nucfl.tasks.classification.site_regression import compare_with_own_regression


@dataclass
class Split:
    x: np.ndarray
    labels: np.ndarray
    groups: np.ndarray | None = None
    classes: int = 2

    @property
    def people(self):
        return self.groups

    def inputs(self):
        yield self.x

    def table(self):
        schema = SimpleNamespace(classes=range(self.classes), encoded_shape=self.x.shape[1:])
        return SimpleNamespace(schema=schema)


def draw(count, seed, width=3, strength=1.0):
    rng = np.random.default_rng(seed)
    risk = expit(strength * (x := rng.normal(size=(count, width)))[:, :3].sum(1) - 0.5)
    labels = (rng.random(count) < risk).astype(int)
    return Split(x, labels), -np.log(np.where(labels, risk, 1 - risk))


def test_on_many_rows_it_is_the_usual_fit_and_the_interval_allows_for_groups():
    (train, _), (test, best) = draw(3000, 0), draw(400, 1)
    risk = (
        sm.Logit(train.labels, sm.add_constant(train.x))
        .fit(disp=0)
        .predict(sm.add_constant(test.x))
    )
    losses = -np.log(np.where(test.labels, risk, 1 - risk))
    once = compare_with_own_regression(train, [test], best + 0.1)
    assert once.nll == pytest.approx(losses.mean(), abs=1e-3)
    assert np.mean(once.gain_interval) == pytest.approx(once.nll - best.mean() - 0.1)
    people = np.arange(400).repeat(4)
    copies = Split(test.x[people], test.labels[people], people)
    grouped = compare_with_own_regression(train, [copies], best[people] + 0.1)
    assert grouped.gain_interval == pytest.approx(once.gain_interval)


def test_on_noise_it_is_about_as_good_as_the_prevalence():
    (test, best), excess = draw(2000, 9, 60, 0), []
    for train, _ in (draw(100, seed, 60, 0) for seed in range(5)):
        prevalence = -np.log(np.bincount(train.labels) / 100)[test.labels].mean()
        excess.append(compare_with_own_regression(train, [test], best).nll - prevalence)
    assert np.mean(excess) < 0.02


@pytest.mark.parametrize("labels", [[0], [1, 1, 1], [0] * 40, [0] * 39 + [2], list(range(30))])
def test_a_site_may_lack_classes_or_have_very_few_rows(labels):
    train = Split(draw(len(labels), 4)[0].x, np.array(labels), classes=max(3, *labels) + 1)
    test, best = draw(20, 5)
    result = compare_with_own_regression(train, [test], best)
    assert 0 < result.nll < 6 and result.gain_interval is None


@pytest.mark.slow
@pytest.mark.parametrize("test", [0.25, 0])
def test_it_is_measured_on_the_own_models_rows_and_a_tiny_site_is_not_published(
    run, tmp_path, test
):
    tables = {"large": patients(900, 1), "small": patients(200, 2), "tiny": patients(14, 3)}
    data = STUDY["data"] | {"sites": save(tmp_path, **tables), "test": test}
    done = run({**STUDY, "data": data, "privacy.min_rows": 5})
    own = {name: site.summary for name, site in read_simulated_sites(done.path).items()}
    assert own["tiny"].alone is None
    for site in own["large"], own["small"]:
        assert 0.35 < site.alone.nll < 0.7
        assert np.mean(site.alone.gain_interval) == pytest.approx(
            site.alone.nll - site.own.raw["nll"]
        )
    if test:
        assert f"<td>{own['small'].alone.nll:.3f}</td>" in write_report(done.path).read_text()


def test_a_simulation_of_many_sites_fits_none_by_default(run, tmp_path):
    [source] = save(tmp_path, all=patients(600, 1))
    data = STUDY["data"] | {"sites": [], "source": source, "clients": 12, "partition": "iid"}
    sites = read_simulated_sites(run({**STUDY, "data": data}).path).values()
    assert len(sites) == 12 and all(site.summary.alone is None for site in sites)
