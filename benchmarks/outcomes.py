"""A time to an event and several findings, beside pooled fits and known truths.

    python benchmarks/outcomes.py cox|tcga|birds DATA_FOLDER
    python benchmarks/outcomes.py truth|coverage FIRST_SEED TRIALS

The folder holds multi-site/ist.csv.gz, tcga-brca.csv and birds.csv.gz.
"""

import logging
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from statsmodels.duration.hazard_regression import PHReg

import nucfl
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.query import Pool, StoredPredictions
from nucfl.data.schema.outcome import CLASSES, Outcome
from nucfl.engines.launch import Simulation, launch
from nucfl.evaluation.evaluator import Evaluator
from nucfl.evaluation.thresholds import Thresholds
from nucfl.study.config import load_config
from nucfl.tasks.survival import TimeToEvent
from nucfl.tasks.survival.concordance import Concordance, estimate_concordance

HORIZON, EFFECTS = 365, {"age": 0.7, "marker": -0.4, "treated": -0.5}


def fit(train, study, test=None):
    """The summary and the model."""
    with tempfile.TemporaryDirectory() as work:
        study = study | {"data.source": str(Path(work, "train.csv"))}
        train.to_csv(study["data.source"], index=False)
        if test is not None:
            study["data.test_source"] = str(Path(work, "test.csv"))
            test.to_csv(study["data.test_source"], index=False)
        done = launch(
            load_config(study), Simulation("inline"), Path(work, "run"), with_report=False
        )
        return done.summary, nucfl.load(Path(work, "run"))


def cox(folder):
    table = pd.read_csv(Path(folder, "multi-site/ist.csv.gz")).dropna(subset="TD")
    x = pd.DataFrame({"age": table.AGE / 10, "male": table.SEX == "M", "pressure": table.RSBP / 10})
    x = x.assign(drowsy=table.RCONSC == "D", unconscious=table.RCONSC == "U")
    x = x.assign(aspirin=table.RXASP == "Y").astype(float)
    pooled = PHReg(table.TD, x, table.DIED, strata=table.COUNTRY, ties="breslow").fit(tol=1e-12)
    study = {"data.label": "DIED", "data.time": "TD", "data.site_column": "COUNTRY"}
    study |= {"model.name": "regression", "data.test": 0, "data.holdout": 0}
    for masks in (False, True):
        rows = x.join(table[["TD", "DIED", "COUNTRY"]])
        summary, _ = fit(rows, study | {"privacy.secure_aggregation": masks})
        found = {own.term: (own.estimate, own.se) for own in summary.coefficients}
        gaps = np.array([found[name] for name in x]) - np.c_[pooled.params, pooled.bse]
        print(f"Masks {masks}: largest gaps in estimates and errors", abs(gaps).max(0))
    print(found)


def split(folder, name):
    table = pd.read_csv(Path(folder, "multi-site", name))
    return (table[table.split == part].drop(columns="split") for part in ("train", "test"))


def concordance_index(times, risks, events):
    """Harrell's, over every pair."""
    times, events = times.to_numpy(), events.to_numpy(bool)
    pairs = events[:, None] & ((times > times[:, None]) | (times == times[:, None]) & ~events)
    return (1 + np.sign(risks[:, None] - risks))[pairs].mean() / 2


def tcga(folder):
    train, test = split(folder, "tcga-brca.csv")
    study, found = {"data.label": "E", "data.time": "T", "data.site_column": "region"}, []
    for seed in range(5):
        summary, model = fit(train, study | {"seed": seed}, test)
        found.append(concordance_index(test["T"], model.predict_proba(test)[:, 1], test.E))
        print(f"Seed {seed}: {found[-1]:.4f}; the report says {summary.survival.c_index.value:.4f}")
    print(f"Mean C-index {np.mean(found):.3f}")


def birds(folder):
    train, test = split(folder, "birds.csv.gz")
    names, found = [name for name in train if name.startswith("has_")], []
    for seed in range(5):
        study = {"data.label": names, "data.site_column": "location", "seed": seed}
        risks = fit(train, study, test)[1].predict_proba(test)
        found.append([roc_auc_score(test[names], risks, average=a) for a in ("micro", "macro")])
        print(f"Seed {seed}: micro and macro AUROC", np.round(found[-1], 3))
    print("Means", np.mean(found, 0).round(3))


def draw(rng, rows, censors=True):
    """Weibull times whose hazard falls. 44% are censored, 18% before the horizon."""
    x = pd.DataFrame(rng.normal(size=(rows, 3)), columns=list(EFFECTS))
    x["treated"] = 1.0 * (x.treated > 0)
    hazard = 0.55 * np.exp(x @ pd.Series(EFFECTS))  # cumulative, by the horizon
    event = HORIZON * (rng.exponential(size=rows) / hazard) ** (1 / 0.8)
    leaves = rng.exponential(1350, rows) if censors else np.inf
    return x.assign(days=np.minimum(event, leaves), died=1 * (event <= leaves)), hazard.to_numpy()


def truth(first, trials):
    """Whole runs at three sites, with default settings but for the model's name."""
    found, study = defaultdict(list), {"data.label": "died", "data.time": "days"}
    study |= {"data.site_column": "site", "evaluation.horizon": HORIZON}
    for seed in range(int(first), int(first) + int(trials)):
        rng = np.random.default_rng(seed)
        (table, _), (new, hazard) = draw(rng, 3000), draw(rng, 5000)
        found["censored"].append(1 - table.died.mean())
        found["censored before the horizon"].append(
            ((table.died == 0) & (table.days < HORIZON)).mean()
        )
        for name in ("regression", "auto", "mlp")[: 3 if seed < int(first) + 10 else 1]:
            summary, model = fit(table.assign(site=table.index % 3), study | {"model.name": name})
            gaps = model.predict_proba(new)[:, 1] + np.expm1(-hazard)
            found[f"{name}: mean gap"].append(gaps.mean())
            found[f"{name}: mean absolute gap"].append(abs(gaps).mean())
            for own in summary.coefficients:
                low, high = np.log(own.ratio_interval)
                found["hazard ratios covered"].append(low <= EFFECTS[own.term] <= high)
    for name, values in found.items():
        print(f"{name}: {np.mean(values):.4f} of {len(values)}")


def coverage(first, trials):
    """The intervals of the true risks' measures, on one site's 600 test rows under the floor."""
    outcome = Outcome(kind="time", grid=[HORIZON], horizon=HORIZON)
    task = TimeToEvent(tuple(CLASSES["time"]), outcome=outcome)
    rule = Thresholds(positive=1, grouped=True, threshold=0.4, risk_threshold=0.4)

    def measure(rng, rows, censors=True, floor=5):
        table, hazard = draw(rng, rows, censors)
        outcomes = table[["days", "died"]].to_numpy(float)
        source = StoredPredictions(
            np.log(hazard)[:, None], table.died.to_numpy(), floor=floor, outcomes=outcomes
        )
        known = task.view(source, 0)
        risks = Evaluator(Calibrator(), rule, task.classes).evaluate(
            Pool(lambda _: known, 2, print)
        )
        own, point = risks.clinical, risks.clinical.at_threshold
        keys = "observed_to_expected", "slope", "intercept", "auroc"
        found = {key: (getattr(own, key), getattr(own, f"{key}_interval")) for key in keys}
        found["net benefit"] = point.net_benefit, point.net_benefit_interval
        if censors and rows <= 30_000:
            ranked = estimate_concordance(Concordance().compute(task.view(source, 0, "every")))
            found["C-index"] = ranked.value, ranked.interval
        return found

    rng = np.random.default_rng(0)
    true = measure(rng, 1_000_000, False, 1) | {"C-index": measure(rng, 30_000)["C-index"]}
    seeds = range(int(first), int(first) + int(trials))
    found = [measure(np.random.default_rng(seed), 600) for seed in seeds]
    for key, (value, _) in true.items():
        covered = np.mean([own[key][1][0] <= value <= own[key][1][1] for own in found])
        mean = np.mean([own[key][0] for own in found])
        print(f"| {key} | {value:.3f} | {mean:.3f} | {covered:.1%} |")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    {each.__name__: each for each in (cox, tcga, birds, truth, coverage)}[sys.argv[1]](
        *sys.argv[2:]
    )
