"""The queries under a floor, against what the rows themselves give."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import log_loss, roc_auc_score

from nucfl.calibration.blocks import Blocks, Neighbours, stratify
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import compute_metrics
from nucfl.calibration.posthoc import fedcal
from nucfl.calibration.posthoc.temperature import Slopes, temperature_from_slopes
from nucfl.calibration.query import StoredPredictions
from nucfl.core import Federation, published_floor
from nucfl.evaluation import monitoring
from nucfl.evaluation.assessment import Assessment
from nucfl.evaluation.bins import EvaluationBins
from nucfl.evaluation.evaluator import Evaluator
from nucfl.evaluation.intervals import count_pairs
from nucfl.evaluation.risk_histogram import Risks, SubgroupRisks
from nucfl.evaluation.scores import ConformalScores, at_or_above
from nucfl.evaluation.thresholds import Guarantees, Rule, Thresholds, fit_thresholds
from nucfl.strategies.algorithms.ccvr import FeatureMoments

PLAIN, WARM = Calibrator(), Calibrator(method="temperature", values={"temperature": [1.7]})


def draw(rng, count, classes=2, floor=5, spread=2.0, **more):
    logits = spread * rng.normal(size=(count, classes))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    return StoredPredictions(logits, labels, floor=floor, **more)


class Sites(Federation):
    def __init__(self, sites):
        self.sites, self.notes = sites, []
        self.classes, self.floor = sites[0].logits.shape[1], published_floor(sites[0].floor)

    def each(self, request):
        for number, rows in enumerate(self.sites):
            request.check(answer := request.compute(rows), self.classes)
            yield str(number), answer

    def note(self, sentence):
        self.notes.append(sentence)


@pytest.mark.parametrize("seed", range(30))
def test_each_block_is_of_enough_neighbouring_people(seed):
    rng = np.random.default_rng(seed)
    people = rng.permutation(np.repeat(np.arange(count := 5 + 3 * seed), 1 + seed % 3))
    values = rng.normal(rng.normal(0, 1.5), 1, count)[people] + rng.normal(0, 0.1, len(people))
    index = Blocks.along(values, 5, people).index
    assert min(len(set(people[index == block])) for block in range(index.max() + 1)) >= 5
    assert (np.diff(index[np.argsort(values)]) >= 0).all()


@pytest.mark.parametrize("seed", range(10))
def test_levels_of_any_columns_differ_by_whole_strata_of_enough_people(seed):
    rng = np.random.default_rng(seed)
    first = rng.choice(3, 150, p=[0.6, 0.37, 0.03])
    columns = {"first": first, "nearly": np.where(np.arange(150) == 0, (first + 1) % 2, first)}
    strata, is_known = stratify(columns | {"third": rng.choice(2, 150)}, 10, np.arange(150))
    levels = [(own == k) & is_known[name] for name, own in columns.items() for k in range(3)]
    assert np.bincount(strata).min() >= 10 and any(level.any() for level in levels)
    assert all(not set(strata[level]) & set(strata[~level]) for level in levels)


@pytest.mark.parametrize("seed", range(10))
def test_with_two_classes_no_view_tells_who_in_a_block_had_the_outcome(seed):
    """So no difference of views does: raw or calibrated, confidence or risk, class or subgroup."""
    rng = np.random.default_rng(seed)
    rows = draw(rng, 43, side_columns={"sex": rng.choice(["f", "m"], 43)})
    rule, risks = Rule(accept_threshold=0.8, set_threshold=0.3), {"calibrator": WARM, "positive": 1}
    tested = [
        Assessment(bins=20, calibrator=WARM, rule=rule),
        EvaluationBins(bins=1000),
        Risks(**risks),
        SubgroupRisks(**risks, column="sex", levels=["f", "m"]),
    ]
    for query in (*tested, ConformalScores(calibrator=WARM, per_class=True)):
        index = Neighbours(rows, query.split == "test").of_class(1).index
        labels = rows.labels.copy()
        for block in np.unique(index):
            labels[index == block] = rng.permutation(labels[index == block])
        assert (labels != rows.labels).any()
        one = query.compute(rows)
        other = query.compute(StoredPredictions(rows.logits, labels, None, rows.side_columns, 5))
        whole = ("losses", "lost", "lost_ranks", "gains/uncalibrated")  # sums over all the rows
        if query.split == "conformal":  # whether a row is right is an outcome too
            one, other = ({"scores": own["counts"][:, [0, 2]]} for own in (one, other))
        for name in (name for name in one if not name.endswith(whole)):
            assert one[name] == pytest.approx(other[name]), (query.name, name)


def test_losses_are_exact_and_one_sites_auroc_nearly_so():
    rows = draw(np.random.default_rng(0), 40)
    metrics = Evaluator(PLAIN, Thresholds(), "ab").evaluate(Sites([rows]))
    risks = softmax(rows.logits, axis=1)[:, 1]
    assert metrics.raw["nll"] == pytest.approx(log_loss(rows.labels, risks))
    assert metrics.clinical.expected == pytest.approx(risks.sum())
    assert metrics.clinical.auroc == pytest.approx(roc_auc_score(rows.labels, risks))


def test_sites_of_a_block_or_two_still_show_the_models_auroc():
    rng = np.random.default_rng(1)
    sites = [draw(rng, rng.integers(5, 30), spread=1) for _ in range(150)]
    found = Evaluator(PLAIN, Thresholds(), "ab", sites_in_detail=False).evaluate(Sites(sites))
    labels, logits = (np.concatenate([getattr(s, k) for s in sites]) for k in ("labels", "logits"))
    exact = roc_auc_score(labels, logits[:, 1] - logits[:, 0])
    assert found.clinical.auroc == pytest.approx(exact, abs=0.02)
    assert found.clinical.auroc_interval[0] < exact < found.clinical.auroc_interval[1]


def measure_small_sites(size, scale=1, spread=1.5):
    """The metrics of 600 rows in sites of this size, and their labels and risks."""
    rng = np.random.default_rng(size)
    sites = [draw(rng, size, spread=spread) for _ in range(600 // size)]
    sites = [StoredPredictions(scale * s.logits, s.labels, floor=5) for s in sites]
    labels, logits = (np.concatenate([getattr(s, k) for s in sites]) for k in ("labels", "logits"))
    evaluator = Evaluator(PLAIN, Thresholds(accept_threshold=0.8), "ab", sites_in_detail=False)
    return evaluator.evaluate(Sites(sites)), labels, softmax(logits, axis=1)[:, 1]


@pytest.mark.parametrize("size, scale", [(5, 1), (9, 1), (9, 4), (14, 1)])
def test_small_sites_show_the_rows_own_accuracy_and_gap(size, scale):
    found, labels, risks = measure_small_sites(size, scale)
    accuracy, confidence = ((risks > 0.5) == labels).mean(), np.maximum(risks, 1 - risks).mean()
    assert found.raw["accuracy"] == pytest.approx(accuracy, abs=0.02)
    assert found.raw["confidence"] == pytest.approx(confidence, abs=0.01)
    assert found.raw["ece_interval"][1] > found.raw["ece"] > abs(confidence - accuracy) - 0.02


def test_what_single_blocks_would_get_wrong_is_withheld():
    found, labels, risks = measure_small_sites(9)
    clinical = found.clinical
    assert clinical.auroc is clinical.slope is found.measured.error is None
    assert not clinical.thresholds and all(each.error is None for each in found.by_class)
    assert clinical.auroc_interval[0] < roc_auc_score(labels, risks) < clinical.auroc_interval[1]
    gains = np.log(np.where(labels, risks / labels.mean(), (1 - risks) / (1 - labels.mean())))
    width = np.diff(found.baselines["prevalence"].gain_interval)[0]
    assert width > 0.9 * 2 * 1.96 * gains.std() / np.sqrt(len(gains))


def test_sites_of_two_blocks_do_not_make_right_risks_look_extreme():
    low, high = measure_small_sites(14, spread=3)[0].clinical.slope_interval
    assert low < 1 < high


@pytest.mark.parametrize("margins", [[-3] * 8 + [2], [-3] * 298 + [2, 2]])
def test_the_count_of_correct_rows_shows_no_label_of_a_lone_person_or_at_a_large_site(margins):
    logits, sent = np.column_stack([np.zeros(len(margins)), margins]), []
    for case in (-1, -3):  # both lie in the last block
        labels = np.zeros(len(margins), int)
        labels[case] = 1
        sent.append(EvaluationBins(bins=20).compute(StoredPredictions(logits, labels, floor=5)))
    assert all(np.array_equal(sent[0][name], sent[1][name]) for name in ("top", "lost"))


def test_two_stages_counts_of_correct_rows_do_not_differ_by_a_few_people():
    logits = np.column_stack([np.zeros(9), [-3, -3, -3, -3, -3, -0.1, 2, 2, 2]])
    shift = Calibrator(method="vector", values={"weight": [1, 1], "bias": [0, 0.5]})
    rows = StoredPredictions(logits, np.repeat([0, 1], [5, 4]), floor=5)
    sums = Assessment(bins=20, calibrator=shift).compute(rows)
    assert [sums[f"{s}/top"][2].sum() + sums[f"{s}/lost"][0] for s in ("raw", "calibrated")] == [
        9,
        9,
    ]


def test_a_thousand_classes_keep_their_accuracy_and_calibration():
    rows = draw(np.random.default_rng(0), 600, classes=1000, spread=6)
    exact = compute_metrics(
        EvaluationBins(bins=20).compute(StoredPredictions(rows.logits, rows.labels))
    )
    found = Evaluator(PLAIN, Thresholds(), list(map(str, range(1000)))).evaluate(Sites([rows]))
    for key in ("accuracy", "confidence", "nll", "brier"):
        assert found.raw[key] == pytest.approx(exact[key])
    assert found.raw["ece"] == pytest.approx(exact["ece"], abs=0.01) and not found.by_class


def test_a_calibrator_that_changes_one_prediction_does_not_show_its_label():
    logits = np.tile([[3.0, 0, 0], [0, 3, 0], [0, 0, 3]], (10, 1))
    logits[0] = [0.1, 0, -3]
    shift = Calibrator(method="vector", values={"weight": [1, 1, 1], "bias": [0, 0.5, 0]})
    rows = StoredPredictions(logits, np.arange(30) % 3, floor=5)
    sums = Assessment(bins=20, calibrator=shift).compute(rows)
    assert sums["changed"] == 0 and sums["raw/top"][2].sum() == sums["calibrated/top"][2].sum()


def test_pairs_of_one_person_are_not_placed_but_still_counted():
    groups = np.concatenate([np.repeat(np.arange(20), 2), [20] * 8])
    cells = np.concatenate([np.tile([0, 1], 20), [2] * 4, [3] * 4])
    exact, floored = (count_pairs(cells, groups, 4, floor) for floor in (1, 5))
    assert exact[2, 3] == 16 and floored[2, 3] == 0 and floored[0, 1] == exact[0, 1] == 20
    assert floored.sum() == pytest.approx(exact.sum(), abs=2)


def test_slopes_of_a_few_rows_fit_the_same_temperature_but_cannot_be_solved_for_them():
    rows = draw(np.random.default_rng(0), 40)
    exact = Slopes().compute(StoredPredictions(rows.logits, rows.labels))["slopes"]
    fitted = temperature_from_slopes(Slopes().compute(rows)["slopes"])
    assert fitted == pytest.approx(temperature_from_slopes(exact), rel=0.01)

    def send(margins, floor):
        logits = np.column_stack([np.zeros(5), margins])
        return Slopes().compute(StoredPredictions(logits, np.ones(5, int), floor=floor))["slopes"]

    one, other = [-1, 1.5, 2, 2.5, 3], [-1, 1.54, 1.92, 2.56, 2.98]
    assert not np.allclose(send(one, 1), send(other, 1), atol=1e-6)
    assert np.array_equal(send(one, 5), send(other, 5))


def test_fedcal_trains_no_unit_on_a_few_people():
    rng = np.random.default_rng(0)
    rows, start = draw(rng, 8, classes=3), fedcal.initial_scaler(3, rng)
    sums = fedcal.TrainedScaler(start=Calibrator.of("fedcal", start)).compute(rows)
    moved = np.abs(sums["weight1"] / 8 - start["weight1"]).max(1) > 1e-12
    assert moved.any() and ((rows.logits @ start["weight1"].T > 0).sum(0)[moved] >= 5).all()


def test_ccvr_withholds_a_class_of_many_rows_from_few_people():
    class Rows(StoredPredictions):
        def features(self):
            return self.logits

    labels, groups = np.repeat([0, 1], 20), np.concatenate([np.arange(20), 20 + np.arange(20) % 4])
    sums = FeatureMoments(labels=[0, 1], width=2).compute(
        Rows(np.ones((40, 2)), labels, groups, floor=5)
    )
    assert sums["count"].tolist() == [20, 0] and not sums["products"][1].any()


@pytest.mark.parametrize("classes", [2, 4])
def test_blocks_never_count_in_a_guarantees_favour(classes):
    rows, query = draw(np.random.default_rng(0), 73, classes), ConformalScores(calibrator=WARM)
    exact = at_or_above(query.compute(StoredPredictions(rows.logits, rows.labels))["counts"])
    floored = query.compute(rows)
    counted, errors, covered = at_or_above(floored["counts"])
    assert (covered <= exact[2]).all() and (counted - errors <= exact[0] - exact[1]).all()
    assert (errors + floored["straddling"][1] >= exact[1]).all()


@pytest.mark.slow
@pytest.mark.parametrize("classes, per_class", [(2, False), (2, True), (4, False)])
def test_guarantees_hold_in_repeated_trials(classes, per_class):
    rng, names = np.random.default_rng(classes + per_class), "abcd"[:classes]
    new = draw(rng, 40_000, classes, spread=3)
    probs, found = softmax(new.logits, axis=1), []
    wanted = Guarantees(
        max_error=0.1, coverage=0.9, sensitivity=0.8, positive=1, per_class=per_class
    )
    scopes = [new.labels == k for k in range(classes)] if per_class else [new.labels >= 0]
    for _ in range(40):
        sites = Sites([draw(rng, count, classes, spread=3) for count in (400, 150, 40, 7)])
        rule = fit_thresholds(sites, PLAIN, wanted, names)
        wrong, accepted = probs.argmax(1) != new.labels, rule.accepts(probs)
        covered = rule.members(probs)[np.arange(len(probs)), new.labels]
        too_wrong = any(wrong[accepted & s].sum() > 0.1 * (accepted & s).sum() for s in scopes)
        missed = rule.flags(probs)[new.labels == 1].mean() < 0.8
        found.append([too_wrong, missed, accepted.mean(), *(covered[s].mean() for s in scopes)])
    too_wrong, missed, accepted, *coverage = np.mean(found, 0)
    assert too_wrong <= 0.05 and missed <= 0.05 and accepted > 0.3
    assert min(coverage) >= 0.9 and max(coverage) < 0.96


@pytest.mark.parametrize("sizes, power", [((300, 200), 0.9), ((7,) * 70, 0)])
def test_a_merged_reference_raises_no_more_false_alarms(sizes, power):
    rng = np.random.default_rng(0)

    def alarms(card, shift):
        high, low = (monitoring.unpack_histograms(card[k]) for k in ("held_out", "held_out_low"))
        risks = expit(rng.normal(shift, 2 * np.sqrt(2), 500))
        new = monitoring.output_histograms(np.column_stack([1 - risks, risks]))
        return monitoring.measure_drift(high, new, 0.05, "ab", low).alarm

    cards = [
        monitoring.describe_outputs(Sites([draw(rng, count) for count in sizes]), PLAIN)
        for _ in range(20)
    ]
    assert np.mean([alarms(card, 0) for card in cards for _ in range(3)]) <= 0.05
    assert np.mean([alarms(card, 1.5) for card in cards]) >= power
