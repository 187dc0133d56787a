"""What the floors cost in reported metrics, and whether the guarantees still hold under them.

Usage: python benchmarks/floors.py DATA_FOLDER [FIRST_SEED] [SPLITS]

The folder holds heart-disease/processed.*.data, multi-site/ist.csv.gz and multi-site/gusto.csv.gz.
Each split fits one logistic regression, and sends its logits through the sites' real queries.
The heart data is small and noisy, and gets ten times the splits. IST by hospital gets a tenth.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import ece, softmax
from nucfl.calibration.query import StoredPredictions
from nucfl.config.policy import FEWEST_PEOPLE
from nucfl.core import Federation, published_floor
from nucfl.evaluation.evaluator import Evaluator
from nucfl.evaluation.thresholds import Guarantees, Thresholds, fit_thresholds
from nucfl.privacy.blur import blur_logits
from nucfl.runtime.seeds import derive_rng

COVERAGE, SENSITIVITY = 0.9, 0.8


def read_heart(folder):
    paths = sorted(folder.glob("heart-disease/processed.*.data"))
    table = pd.concat(
        [pd.read_csv(path, header=None, na_values="?").assign(site=path.name) for path in paths]
    )
    inputs = table[list(range(13))].astype(dict.fromkeys([2, 6, 10, 12], str)).rename(columns=str)
    return inputs, table[13] > 0, table["site"], table[1]


def read_ist(folder, site="COUNTRY"):
    table = pd.read_csv(folder / "multi-site/ist.csv.gz").query("OCCODE in [1, 2, 3, 4]")
    return table.loc[:, "RDELAY":"RXHEP"], table.OCCODE <= 2, table[site], table.SEX


def read_gusto(folder):
    table = pd.read_csv(folder / "multi-site/gusto.csv.gz")
    inputs = table[["age", "sex", "Killip", "miloc", "pmi", "sysbp", "pulse", "tx"]]
    return inputs, table.day30 == 1, table.regl, table.sex


class Sites(Federation):
    """Each site answers as behind its floor: blurred, in blocks, and not for too few people."""

    classes = 2

    def __init__(self, rows, sites, site_floor, by_sex=None):
        self.floor, self._sites = published_floor(site_floor), {}
        for name in np.unique(sites):
            if (own := sites == name).sum() >= site_floor:
                columns = {} if by_sex is None else {"sex": by_sex[own]}
                logits, labels = (each[own] for each in rows)
                self._sites[name] = StoredPredictions(logits, labels, None, columns, site_floor)
        self.answering = np.isin(sites, list(self._sites))

    def each(self, request):
        for name, rows in self._sites.items():
            if request.blurred and rows.floor > 1:
                rng, people = (
                    derive_rng(0, rows.logits.tobytes().hex()),
                    np.arange(len(rows.labels)),
                )
                logits = blur_logits(
                    rows.logits, rows.labels, people, rows.floor, request.blurred, rng
                )
                rows = replace(rows, logits=logits)
            yield name, request.compute(rows)

    def note(self, sentence):
        pass


def measure_costs(rows, sites, by_sex=None):
    """The reported metrics, less those of the rows of the same sites."""
    federation = Sites(rows, sites, FEWEST_PEOPLE, by_sex)
    shown = Evaluator(Calibrator(), Thresholds(), "01", sites_in_detail=False).evaluate(federation)
    probs, labels = softmax(rows[0][federation.answering]), rows[1][federation.answering]
    return {
        "AUROC": (shown.clinical.auroc or np.nan) - roc_auc_score(labels, probs[:, 1]),
        "ECE, points": 100 * (shown.raw["ece"] - ece(probs, labels)),
        "accuracy, points": 100 * (shown.raw["accuracy"] - (probs.argmax(1) == labels).mean()),
    }


def try_guarantees(conformal, sites, new, site_floor, max_error):
    wanted = Guarantees(max_error=max_error, coverage=COVERAGE, sensitivity=SENSITIVITY, positive=1)
    rule = fit_thresholds(Sites(conformal, sites, site_floor), Calibrator(), wanted, "01")
    probs, labels = softmax(new[0]), new[1]
    accepted, found = rule.accepts(probs), rule.flags(probs)[labels == 1].mean()
    errors = (probs.argmax(1) != labels)[accepted]
    return {
        "coverage": rule.members(probs)[np.arange(len(labels)), labels].mean(),
        "accepted": accepted.mean(),
        "error broken": errors.sum() > max_error * len(errors),
        "flagged": rule.flags(probs).mean(),
        "sensitivity broken": found < SENSITIVITY,
    }


def measure_split(inputs, labels, sites, sex, max_error, seed):
    """A fifth of each site tests, and a tenth is conformal. The guarantees face all but those."""
    lots = pd.Series(np.random.default_rng(seed).random(len(labels))).groupby(sites).rank(pct=True)
    test, conformal, train = lots > 0.8, lots <= 0.1, (lots > 0.1) & (lots <= 0.8)
    margins = LogisticRegression().fit(inputs[train], labels[train]).decision_function(inputs)
    logits = np.column_stack([np.zeros(len(labels)), margins])
    tested, held = ((logits[rows], labels[rows]) for rows in (test, conformal))
    new = logits[~conformal], labels[~conformal]
    return {
        "cost": measure_costs(tested, sites[test]),
        "cost with subgroups by sex": measure_costs(tested, sites[test], sex[test]),
        "guarantees with no floor": try_guarantees(held, sites[conformal], new, 1, max_error),
        "guarantees": try_guarantees(held, sites[conformal], new, FEWEST_PEOPLE, max_error),
    }


def main(folder, first="100", splits="50"):
    folder, seeds = Path(folder), range(int(first), int(first) + int(splits))
    sets = {
        "Heart": (read_heart(folder), 0.25, range(seeds.start, seeds.start + 10 * len(seeds))),
        "IST by country": (read_ist(folder), 0.2, seeds),
        "GUSTO": (read_gusto(folder), 0.05, seeds),
        "IST by hospital": (read_ist(folder, "HOSPNUM"), 0.2, seeds[::10]),
    }
    for name, ((inputs, labels, sites, sex), max_error, own_seeds) in sets.items():
        inputs = pd.get_dummies(inputs, dtype=float)
        inputs = ((inputs - inputs.mean()) / inputs.std()).fillna(0).to_numpy()
        columns = labels.to_numpy(np.int64), sites.to_numpy(str), sex.to_numpy(str)
        results = [measure_split(inputs, *columns, max_error, seed) for seed in own_seeds]
        print(f"{name}, mean of {len(results)} splits (error of at most {max_error})")
        for kind in results[0]:
            table = pd.DataFrame([result[kind] for result in results], dtype=float)
            cells = (f"{key} {own.mean():+.4f} ± {own.sem():.4f}" for key, own in table.items())
            print(f"  {kind}: {'; '.join(cells)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
