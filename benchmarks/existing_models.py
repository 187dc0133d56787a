"""IST's own predicted risk of being dead or dependent, by country, before and after recalibration.

Usage: python benchmarks/existing_models.py DATA_FOLDER [RUN_FOLDER]

The folder holds multi-site/ist.csv.gz. The study sets only the file, the label, the sites and the
risk's column. Every other column of the trial stays in the file.
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd
from sklearn.metrics import roc_auc_score

import nucfl
from nucfl.runs.model import read_simulated_sites

LARGE = 500  # patients


def describe(risks):
    if not risks:
        return "withheld"
    return f"{100 * (risks['mean_risk'] - risks['prevalence']):+.1f}"


def main(folder, out=None):
    table = pd.read_csv(Path(folder, "multi-site/ist.csv.gz")).query("OCCODE in [1, 2, 3, 4]")
    table = table.assign(poor=(table.OCCODE <= 2) * 1)
    with tempfile.TemporaryDirectory() as work:
        table.to_csv(path := Path(work, "ist.csv"), index=False)
        data = {"source": path, "label": "poor", "site_column": "COUNTRY"}
        study = {"data": data, "model": {"name": "given", "risk_column": "EXPDD"}}
        summary = nucfl.run(study, out := Path(out or Path(work, "run")))
        own = read_simulated_sites(out)
    given, after = summary["given"]["metrics"]["clinical"], summary["clinical"]
    print(f"scikit-learn's AUROC: {roc_auc_score(table.poor, table.EXPDD):.4f}")
    for name, risks in (("As given", given), ("Recalibrated", after)):
        keys = "rows", "mean_risk", "prevalence", "observed_to_expected", "slope", "intercept"
        print(name, {key: round(risks[key], 4) for key in (*keys, "auroc")})
    print("| Country | Patients | Observed | AUROC | As given | Recalibrated | Own | Noise |")
    large = {name: site for name, site in given["sites"].items() if site and site["rows"] >= LARGE}
    for name, site in sorted(large.items(), key=lambda pair: -pair[1]["rows"]):
        corrected = own[name].summary.own.clinical.model_dump()
        low, high = corrected["prevalence_interval"]
        print(
            f"| {name.upper()} | {site['rows']:,} | {site['prevalence']:.1%} | {site['auroc']:.3f} "
            f"| {describe(site)} | {describe(after['sites'][name])} | {describe(corrected)} "
            f"| ±{50 * (high - low):.1f} |"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
