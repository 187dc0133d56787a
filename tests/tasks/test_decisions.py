"""An agreed threshold, the default for each class, a guarantee's scope, and a site's fallback."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import nucfl
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.query import Pool, StoredPredictions
from nucfl.calibration.site_correction import SiteCorrection
from nucfl.config.sections import Config
from nucfl.errors import InputError
from nucfl.evaluation.evaluator import Evaluator
from nucfl.evaluation.thresholds import Guarantees, Thresholds, fit_thresholds
from nucfl.evaluation.thresholds.fallback import Offer, fit_site_thresholds
from nucfl.runs.migrations import migrate_config, migrate_model_2
from nucfl.study.config import fixed_keys, load_config
from nucfl.tasks.classification import Classification
from nucfl.use.adapt import adapt_model

PLAIN, CLASSES = Calibrator(), ["well", "ill"]
ALL = {"max_error": 0.1, "coverage": 0.9, "sensitivity": 0.9, "per_class": True, "positive": 1}
CORRECTED = Calibrator(correction=SiteCorrection(scale=0.8, bias=[-0.1, 0.1]))


def draw(seed, rows, noise=0.0):
    rng = np.random.default_rng(seed)
    margins = rng.normal(-1, 4, rows)
    labels = (rng.random(rows) < expit(margins)) ^ (rng.random(rows) < noise)
    return np.c_[np.zeros(rows), margins], 1 * labels


def fit_site(conformal, held_out, is_covered=True, calibrator=CORRECTED):
    offered = fit_thresholds(Pool.of(*draw(0, 4000), print), PLAIN, Guarantees(**ALL), CLASSES)
    offer = Offer(offered, ["accept", "sets", "flags"], is_covered, PLAIN(held_out[0]), held_out[1])
    pool = Pool.of(*conformal, (notes := []).append)
    return offered, fit_site_thresholds(pool, calibrator, offer, CLASSES, "Add rows"), notes


def test_a_small_site_decides_exactly_as_the_federation_does():
    offered, own, notes = fit_site(draw(4, 12), draw(4, 24))
    assert set(own.fallback.kinds) == {"accept", "sets", "flags"} and not own.lacks_guarantee
    assert len(notes) == 3 and all("uses the federation's" in note for note in notes)
    logits = draw(2, 5000)[0]
    for name in ("accepts", "members", "flags"):
        theirs = getattr(offered, name)(PLAIN(logits))
        assert np.array_equal(getattr(own, name)(CORRECTED(logits)), theirs)
        assert 0.1 < theirs.mean() < 0.9
    assert np.array_equal(
        CORRECTED(logits)[:, 1] >= own.flags_from(2), offered.flags(PLAIN(logits))
    )
    lines = Classification(CLASSES).state_guarantees(own, None)
    assert len(lines) == 3 and all("the federation's guarantee" in line for line in lines)


def test_each_threshold_falls_back_by_itself():
    offered, own, _ = fit_site(draw(1, 45), draw(1, 90))
    assert own.fallback.kinds == ["accept", "flags"]
    assert own.class_thresholds != offered.class_thresholds
    probs = CORRECTED(logits := draw(2, 5000)[0])
    accepted = own.accepts(probs)
    assert np.array_equal(accepted, offered.accepts(PLAIN(logits)))
    assert own.members(probs)[accepted, probs.argmax(1)[accepted]].all()


def test_a_label_that_the_correction_changes_is_not_accepted():
    strong = Calibrator(correction=SiteCorrection(scale=1, bias=[-2, 2]))
    offered, own, _ = fit_site(draw(1, 12), draw(1, 24), calibrator=strong)
    logits = draw(2, 5000)[0]
    agrees = strong(logits).argmax(1) == logits.argmax(1)
    assert (offered.accepts(PLAIN(logits)) & ~agrees).any()
    assert np.array_equal(own.accepts(strong(logits)), offered.accepts(PLAIN(logits)) & agrees)


def test_rows_that_show_the_federations_guarantee_failing_get_no_fallback():
    _, own, notes = fit_site(draw(1, 200, noise=0.25), draw(3, 400, noise=0.25))
    assert own.accept_threshold is None and own.fallback is None and own.lacks_guarantee
    assert "its guarantee fails on this site's held-out rows" in notes[0]


def test_a_site_that_is_not_covered_borrows_only_the_flag_and_no_guarantee():
    _, own, notes = fit_site(draw(1, 6), draw(1, 12), is_covered=False)
    assert own.fallback.kinds == ["flags"] and own.accept_threshold is None and own.lacks_guarantee
    assert "does not cover them" in notes[-1]
    assert "does not cover this site" in Classification(CLASSES).state_guarantees(own, None)[-1]


@pytest.mark.parametrize("threshold", [0.075, 0.2, 0.5004, 0.0031])
def test_the_figures_are_those_at_the_very_threshold(threshold):
    logits, labels = draw(0, 20_000)
    rule = Thresholds(threshold=threshold, risk_threshold=threshold)
    flagged, ill = expit(logits[:, 1]) >= threshold, labels == 1
    benefit = (flagged & ill).mean() - (flagged & ~ill).mean() * threshold / (1 - threshold)
    exact = [flagged[ill].mean(), 1 - flagged[~ill].mean(), ill[flagged].mean()]
    exact += [1 - ill[~flagged].mean(), benefit]
    for floor, tolerance in ((1, 1e-12), (5, 5 / ill.sum())):
        rows = StoredPredictions(logits, labels, floor=floor)
        pool = Pool(lambda _, rows=rows: rows, 2, print)
        pool.floor = 1 if floor == 1 else 10
        point = Evaluator(PLAIN, rule, CLASSES).evaluate(pool).clinical.at_threshold
        found = [point.sensitivity, point.specificity, point.ppv, point.npv, point.net_benefit]
        assert point.threshold == threshold and found == pytest.approx(exact, abs=tolerance)


def test_a_threshold_that_sets_a_few_people_apart_has_no_figures():
    logits, labels = draw(0, 500)
    threshold = float(expit(np.sort(logits[:, 1])[5]))
    pool = Pool(lambda _: StoredPredictions(logits, labels, floor=5), 2, print)
    pool.floor = 10
    rule = Thresholds(threshold=threshold, risk_threshold=threshold)
    assert Evaluator(PLAIN, rule, CLASSES).evaluate(pool).clinical.at_threshold is None


@pytest.mark.parametrize(
    ("classes", "keys", "per_class"),
    [
        ("ab", {}, True),
        ("abc", {}, False),
        ("abc", {"evaluation.positive": "c"}, True),
        ("ab", {"decision.per_class": False}, False),
    ],
)
def test_a_risks_guarantees_hold_for_each_class_by_default(classes, keys, per_class):
    config = load_config({"decision.coverage": 0.9, **keys})
    assert Classification(list(classes)).guarantees(config).per_class is per_class


def test_what_a_release_stored_keeps_its_meaning():
    assert migrate_config({"decision": {"coverage": 0.9}})["decision"]["per_class"] is False
    scope = {"decision": {"sites": ["a"], "missing": ["b"]}}
    migrate_model_2(
        card := {"data_schema": {"kind": "table"}, "scope": scope, "accept_threshold": 0}
    )
    assert card["needs_site"]


def test_a_threshold_is_refused_where_it_would_be_ambiguous():
    with pytest.raises(InputError, match="Keep one"):
        load_config({"decision": {"threshold": 0.2, "sensitivity": 0.9}})
    with pytest.raises(InputError, match=r"Name it in evaluation\.positive"):
        Classification(list("abc")).check(Config(decision={"threshold": 0.2}))


def test_a_private_run_may_gain_a_threshold():
    private = {"privacy.epsilon": 2, "calibration.loss": "none"}
    before, after = (load_config(private | keys) for keys in ({}, {"decision.threshold": 0.2}))
    assert fixed_keys(before) == fixed_keys(after)


@pytest.fixture
def write(tmp_path):
    def write(name, rows, seed, noise=0.0):
        logits, labels = draw(seed, rows, noise)
        frame = pd.DataFrame(
            {"marker": logits[:, 1].round(3), "label": np.array(["no", "yes"])[labels]}
        )
        frame.assign(other=np.random.default_rng(seed + 9).normal(size=rows).round(2)).to_csv(
            tmp_path / f"{name}.csv", index=False
        )
        return tmp_path / f"{name}.csv"

    return write


@pytest.fixture
def base(write):
    sites = [str(write("north", 1500, 1)), str(write("south", 900, 2)), str(write("isle", 70, 3))]
    return {"data": {"sites": sites}, "model": {"name": "regression"}}


@pytest.mark.slow
def test_an_agreed_threshold_takes_no_rows_and_holds_everywhere(run, write, tmp_path):
    first = run({"data.holdout": 0})
    done = run({"data.holdout": 0, "decision.threshold": 0.075}, out=first.path, resume=True)
    assert done.summary["raw"]["nll"] == first.summary["raw"]["nll"]
    assert done.summary["clinical"]["at_threshold"]["threshold"] == 0.075
    new = write("new", 300, 4)
    adapt_model(done.path, new, tmp_path / "own", [])
    for model in (
        nucfl.load(done.path),
        nucfl.load(done.path, "isle"),
        nucfl.load(tmp_path / "own"),
    ):
        found = model.predict(new)
        assert ((found.flagged == "yes") == (found.p_yes >= 0.075)).all()
        assert 0.3 < (found.flagged == "yes").mean() < 0.9


def test_only_a_covered_site_has_its_rows_accepted(run, base, write, tmp_path):
    sites = [*base["data"]["sites"], str(write("noisy", 600, 5, noise=0.2))]
    data = {"data.sites": sites, "data.holdout": 0.4, "data.share": {"noisy": "none"}}
    done = run(data | {"decision.max_error": 0.15, "model.name": "linear", "rounds": 3})
    new = write("new", 400, 4)
    assert set(nucfl.load(done.path).predict(new).reason) == {"no covered site is named"}
    assert set(nucfl.load(done.path, "noisy").predict(new).decision) == {"refer"}
    small = nucfl.load(done.path, "isle")
    assert small.card.borrows("accept")

    (done.path / "sites.json").unlink()  # as in a real run's folder
    named = nucfl.load(done.path, "north").predict(new).decision
    assert (named == "accept").mean() > 0.5 and named.equals(small.predict(new).decision)
    assert set(nucfl.load(done.path, "noisy").predict(new).decision) == {"refer"}
    with pytest.raises(InputError, match="had no site west"):
        nucfl.load(done.path, "west")
