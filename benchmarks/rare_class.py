"""Whether guarantees protect the positives among the Philadelphia COVID-19 tests.

Usage: python benchmarks/rare_class.py TESTS_CSV [SEEDS]
"""

import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
from product import run_without_floors


def main(path, seeds="20"):
    logging.disable(logging.WARNING)
    data = {"source": path, "label": "result", "site_column": "site", "group": "subject_id"}
    base = {"rounds": 5, "data": data, "model.name": "linear", "training.epochs": 1}
    base |= {"evaluation": {"positive": "positive", "every": 0}, "decision.coverage": 0.9}
    base["decision.per_class"] = False
    results = []
    for seed in range(int(seeds)):
        with tempfile.TemporaryDirectory() as folder:
            values, out = {**base, "seed": seed}, Path(folder, "run")
            pooled = run_without_floors(values, out)
            values |= {"decision.per_class": True, "decision.sensitivity": 0.9}
            each = run_without_floors(values, out, resume=True)
        point = each.clinical.at_threshold
        found = (point.sensitivity, point.flagged) if point else (np.nan, np.nan)
        results.append([pooled.by_class[1].covered, each.by_class[1].covered, *found])
    names = ("in their set, pooled", "in their set, per class", "flagged")
    names = [*(f"Positives {name}" for name in names), "All rows flagged"]
    for name, values in zip(names, np.transpose(results), strict=True):
        given = values[~np.isnan(values)]
        print(
            f"{name}: mean {given.mean():.1%}, from {given.min():.1%} to {given.max():.1%}; "
            f"under 90% in {(given < 0.9).sum()} of {len(given)} runs"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
