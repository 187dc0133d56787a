"""Cross-validation on the International Stroke Trial, beside pooled fits on the same folds.

Usage: python benchmarks/validation.py DATA_FOLDER

The folder is that of benchmarks/tables.py.
"""

import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from tables import heart, ist

import nucfl
from nucfl.runs.model import read_simulated_sites

_LARGE = 500


def validate(table, keys, work, folds, model):
    table.to_csv(path := work / "table.csv", index=False)
    study = {"data": {"source": str(path), **keys}, "model": {"name": model}}
    study["evaluation"] = {"folds": folds, "positive": "1"}
    return nucfl.run(study, out=work / f"{keys['label']}-{folds}-{model}")


def fit_pooled(table, keys, run):
    """The AUROC and slope of an all but unpenalised fit, with a flag for each missing value."""
    labels = table[keys["label"]].to_numpy()
    inputs = table.drop(columns=[keys["label"], "site"])
    for column, entry in keys.get("map", {}).items():
        inputs[column] = inputs[column].replace(entry["missing"], np.nan)
    inputs = inputs.astype(dict.fromkeys(keys.get("categorical", []), object))
    numbers = inputs.select_dtypes("number")
    parts = [((numbers - numbers.mean()) / numbers.std()).fillna(0), numbers.isna()]
    parts.append(pd.get_dummies(inputs.drop(columns=numbers.columns), dummy_na=True))
    folds = pd.read_csv(Path(run["out"], "splits.csv")).sort_values("row").fold.factorize()[0]
    fit = LogisticRegression(C=1e4, solver="newton-cholesky")
    x = pd.concat(parts, axis=1).to_numpy(float)
    risks = cross_val_predict(fit, x, labels, cv=PredefinedSplit(folds), method="predict_proba")
    slope = sm.Logit(labels, sm.add_constant(logit(risks[:, 1]))).fit(disp=0).params[1]
    return roc_auc_score(labels, risks[:, 1]), slope


def main(folder):
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as work:
        print("| Table | Folds | AUROC | Pooled | Slope | Pooled |")
        for read, folds in ((ist, 5), (ist, "sites"), (heart, 5)):
            table, keys = read(Path(folder))
            run = validate(
                table := table.reset_index(drop=True), keys, Path(work), folds, "regression"
            )
            risk, (auroc, slope) = run["validation"]["risk"], fit_pooled(table, keys, run)
            print(
                f"| {read.__name__} | {folds} | {risk['auroc']:.4f} | {auroc:.4f} "
                f"| {risk['slope']:.3f} | {slope:.3f} |"
            )
        run = validate(*ist(Path(folder)), Path(work), "sites", "auto")
        own = read_simulated_sites(Path(run["out"]))
        print("| Country | Patients | AUROC | Left out | After its own correction | Noise |")
        for name, site in run["clinical"]["sites"].items():
            if site["rows"] >= _LARGE:
                after, (low, high) = own[name].summary.own.clinical, site["prevalence_interval"]
                print(
                    f"| {name} | {site['rows']:,} | {site['auroc']:.2f} "
                    f"| {100 * (site['mean_risk'] - site['prevalence']):+.1f} "
                    f"| {100 * (after.mean_risk - after.prevalence):+.1f} "
                    f"| ±{50 * (high - low):.1f} |"
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
