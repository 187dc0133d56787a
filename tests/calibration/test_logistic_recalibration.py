import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit, softmax

from nucfl.calibration.calibrator import Calibrator, fit_calibrator
from nucfl.calibration.posthoc.logistic import Logistic, LogisticSums
from nucfl.calibration.query import Pool, StoredPredictions
from nucfl.config.sections import Config
from nucfl.core import Federation
from nucfl.tasks import implied_queries
from nucfl.tasks.classification import Classification

SHRUNK, EXACT = Config(), Config(posthoc={"shrink": False})
NEW = np.random.default_rng(99).normal(-1.5, 1.6, 4000)  # true log-odds


class Sites(Federation):
    """With `absences`, another site is away at each request."""

    classes = 2

    def __init__(self, margins, labels, count=1, floor=1, groups=None, absences=False):
        logits = np.column_stack([-margins / 2, margins / 2])
        self.sites = [
            StoredPredictions(logits[rows], labels[rows], groups, floor=floor)
            for rows in np.array_split(np.arange(len(labels)), count)
        ]
        self.requests, self.notes, self.absences = 0, [], absences

    def each(self, request):
        self.requests += 1
        for place, rows in enumerate(self.sites):
            if not (self.absences and place == self.requests):
                request.check(answer := request.compute(rows), 2)
                yield str(place), answer

    def note(self, sentence):
        self.notes.append(sentence)


def draw(seed, rows, temperature=1.0, shift=0.0):
    """The model's log-odds, which a slope of 1 / temperature and that shift would make right."""
    rng = np.random.default_rng(seed)
    truth = rng.normal(-1.5, 1.6, rows)
    return (truth - shift) * temperature, (rng.random(rows) < expit(truth)).astype(int)


def fit(sites, config=SHRUNK, is_calibrated=False):
    found = fit_calibrator(sites, config, is_calibrated=is_calibrated)
    assert found.method == "logistic" and sites.requests <= Logistic.most_requests
    calibrator = Calibrator.of(found.method, found.values)
    return np.array([calibrator.intercept, 1 / calibrator.temperature])


def pooled(margins, labels):
    return sm.Logit(labels, sm.add_constant(margins)).fit(disp=0).params


def excess_loss(fitted, temperature=1.0, shift=0.0):
    ours = fitted[0] + fitted[1] * (NEW - shift) * temperature
    return np.mean(np.logaddexp(0, ours) - np.logaddexp(0, NEW) - expit(NEW) * (ours - NEW))


@pytest.mark.parametrize("temperature, shift", [(1, 0), (7, 1), (0.2, 0), (1, -5), (40, -2)])
def test_the_exact_fit_equals_statsmodels_on_the_pooled_rows(temperature, shift):
    rows = draw(0, 600, temperature, shift)
    sites = Sites(*rows, count=5, floor=5)
    assert fit(sites, EXACT) == pytest.approx(pooled(*rows), abs=1e-7)
    assert not sites.notes


def test_small_sites_round_their_sums_and_still_give_the_fit():
    rows = draw(1, 600, 2, 0.5)
    sites = Sites(*rows, count=60, floor=5)
    assert fit(sites, EXACT) == pytest.approx(pooled(*rows), abs=0.01)
    answer = LogisticSums(positive=1, temperature=1.3, intercept=0.2).compute(sites.sites[0])
    assert all((16 * sums % 1 == 0).all() for sums in answer.values())


def test_sites_that_come_and_go_do_not_derail_it():
    rows = draw(2, 3000, 7, 1)
    found = fit(Sites(*rows, count=30, absences=True))
    assert excess_loss(found, 7, 1) < excess_loss(pooled(*rows), 7, 1) + 0.001


def test_a_badly_overconfident_model_is_mended_in_full_on_a_few_hundred_rows():
    draws = [draw(seed, 300, 7, 0.5) for seed in range(20)]
    ours = np.mean([excess_loss(fit(Sites(*rows)), 7, 0.5) for rows in draws])
    assert ours < np.mean([excess_loss(pooled(*rows), 7, 0.5) for rows in draws]) + 0.001


@pytest.mark.parametrize("rows, most", [(65, 0.005), (640, 0.0005)])
def test_a_model_that_is_right_already_loses_little(rows, most):
    draws = [draw(seed, rows) for seed in range(40)]
    ours = np.mean([excess_loss(fit(Sites(*each))) for each in draws])
    assert ours < most < np.mean([excess_loss(pooled(*each)) for each in draws]) / 2


def test_a_calibrated_model_is_left_exactly_alone_unless_the_rows_clearly_disagree():
    for seed in range(40):
        assert fit(Sites(*draw(seed, 640)), is_calibrated=True).tolist() == [0, 1]
    assert excess_loss(fit(Sites(*draw(0, 640, 0.4)), is_calibrated=True), 0.4) < 0.01


def test_a_few_peoples_many_rows_do_not_overrule_a_calibrated_model():
    margins, labels = (np.repeat(each, 50) for each in draw(0, 20))
    assert fit(Sites(margins, labels), is_calibrated=True).tolist() != [0, 1]
    grouped = Sites(margins, labels, groups=np.arange(1000) // 50)
    assert fit(grouped, is_calibrated=True).tolist() == [0, 1]


@pytest.mark.parametrize("config", [SHRUNK, EXACT])
@pytest.mark.parametrize("rows", [30, 1100])
def test_rows_with_no_error_sharpen_it_only_so_far(config, rows):
    rng = np.random.default_rng(0)
    margins = rng.uniform(1, 5, rows) * rng.choice([-1, 1], rows)
    sites = Sites(margins, (margins > 0).astype(int))
    intercept, slope = fit(sites, config)
    assert 1 < slope < 8 and len(sites.notes) == (config is EXACT)
    assert expit(-np.abs(slope * margins + intercept)).sum() > 0.05  # the errors it expects


@pytest.mark.parametrize("config", [SHRUNK, EXACT])
@pytest.mark.parametrize(
    "margins, labels",
    [
        (np.linspace(-5, -3, 60), np.zeros(60, int)),
        (np.zeros(60), np.arange(60) % 2),
        (np.array([0.5]), np.array([0])),
        (np.array([1e4, -1e4]), np.array([1, 0])),
    ],
    ids=["no event", "one value", "one row", "saturated"],
)
def test_rows_that_say_little_move_it_little(config, margins, labels):
    intercept, slope = fit(Sites(margins, labels), config)
    assert np.abs(expit(slope * margins + intercept) - expit(margins)).max() < 0.05


def test_a_model_that_ranks_backwards_is_flattened_and_never_reversed():
    margins, labels = draw(0, 500)
    intercept, slope = fit(Sites(-margins, labels))
    assert 0 < slope < 0.05
    assert expit(intercept - slope * margins).mean() == pytest.approx(labels.mean(), abs=0.02)


def test_among_more_classes_only_a_named_risk_gets_an_intercept(outputs):
    logits, labels = outputs(0, 3000, classes=3, temperature=3)
    logits[:, 2] += 3
    pool, task = Pool.of(logits, labels, print), Classification(("a", "b", "c"))
    assert task.fit_calibrator(pool, EXACT).method == "temperature"

    named = Config(posthoc={"shrink": False}, evaluation={"positive": "c"})
    found = task.fit_calibrator(pool, named)
    probs = Calibrator.of(found.method, found.values)(logits)
    assert probs == pytest.approx(softmax(logits / 3 - [0, 0, 1], 1), abs=0.05)
    assert probs[:, 2].mean() == pytest.approx((labels == 2).mean(), abs=1e-8)


def test_a_study_implies_what_auto_may_ask_and_no_more():
    def asked(**sections):
        times = {query.name: count for query, count in implied_queries(Config(**sections)).items()}
        return times["slopes"], times["logistic"]

    assert asked() == (1, 12)
    assert asked(evaluation={"positive": "ill"}) == (0, 12)
    assert asked(posthoc={"method": "temperature"}) == (1, 0)
    assert asked(posthoc={"source": "donated"}) == (0, 0)


def test_a_site_refuses_a_class_that_the_model_lacks():
    with pytest.raises(ValueError, match="no class 2"):
        LogisticSums(positive=2, temperature=1, intercept=0).check_parameters(2, 5)
