"""The default model on five clinical tables, beside scikit-learn's regressions on the pooled rows.

Usage: python benchmarks/tables.py DATA_FOLDER [FIRST_SEED] [SPLITS] [TABLE...]

The folder holds heart-disease/processed.*.data, covid-tests/tests.csv.gz, and ist.csv.gz,
gusto.csv.gz and support2.csv.gz in multi-site/. A study sets only the label, sites, columns and
group. scikit-learn gets the training and held-out rows, and both are measured on the test rows.
"""

import logging
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.preprocessing import SplineTransformer, StandardScaler

import nucfl
from nucfl.client.rows import divide
from nucfl.data.schema.encoder import Encoder
from nucfl.data.simulation import read_simulated_data
from nucfl.engines.launch import Simulation, launch
from nucfl.study.config import load_config

HEART = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal diagnosis"
SUPPORT2 = """age sex dzgroup num.co edu income scoma race hday diabetes dementia ca meanbp wblc hrt
resp temp pafi alb bili crea sod ph glucose bun urine adlp adls hospdead"""


def heart(folder):
    table = pd.concat(
        pd.read_csv(path, names=HEART.split(), na_values="?").assign(site=path.suffixes[0][1:])
        for path in sorted(folder.glob("heart-disease/processed.*.data"))
    )
    keys = {"label": "diagnosis", "categorical": ["cp", "restecg", "slope", "thal"]}
    keys["map"] = {"chol": {"missing": [0]}, "trestbps": {"missing": [0]}}
    return table.assign(diagnosis=table.diagnosis.clip(upper=1)), keys | {"site_column": "site"}


def ist(folder):
    """Dead or dependent at six months, in the countries with at least 200 patients."""
    table = pd.read_csv(folder / "multi-site/ist.csv.gz").query("OCCODE in [1, 2, 3, 4]")
    table = table[table.groupby("COUNTRY").COUNTRY.transform("size") >= 200]
    inputs = table.loc[:, "RDELAY":"RXHEP"].assign(site=table.COUNTRY, poor=(table.OCCODE <= 2) * 1)
    return inputs, {"label": "poor", "site_column": "site"}


def gusto(folder):
    table = pd.read_csv(folder / "multi-site/gusto.csv.gz").drop(columns=["grpl", "grps", "tpa"])
    return table, {"label": "day30", "site_column": "regl"}


def support2(folder):
    """It has no sites, so its diseases stand in for three unlike hospitals."""
    table = pd.read_csv(folder / "multi-site/support2.csv.gz")[SUPPORT2.split()]
    lean = table.dzgroup.astype("category").cat.codes % 3
    rng = np.random.default_rng(0)
    site = np.where(rng.random(len(table)) < 0.6, lean, rng.integers(3, size=len(table)))
    return table.assign(site=site), {"label": "hospdead", "site_column": "site"}


def covid(folder):
    table = pd.read_csv(folder / "covid-tests/tests.csv.gz")
    return table, {"label": "result", "site_column": "site", "group": "subject_id"}


def compare_once(config, out):
    """The log losses of nucfl, the straight regression and the one with splines, and the rest."""
    started = time.process_time()
    summary = launch(config, Simulation("inline"), out, False, with_report=False).summary
    seconds, model = time.process_time() - started, nucfl.load(out)
    schema, sites = model.card.data_schema, read_simulated_data(config.data, config.seed).sites
    splits = [divide(rows, name, config) for name, rows in sites.items()]

    def pool(*parts):
        tensors = [getattr(split, part).tensors(schema) for split in splits for part in parts]
        raw, labels = map(torch.cat, zip(*tensors, strict=True))
        return raw.numpy(), Encoder(schema)(raw).double().numpy(), labels.numpy()

    (_, x, y), (raw, test, labels) = pool("train", "holdout"), pool("test")
    is_number = np.array([len(np.unique(column)) > 2 for column in x.T])
    risks = [model.probabilities(raw)[:, 1]]
    for bend in (StandardScaler(), SplineTransformer()):
        bend.fit(x[:, is_number])
        own, new = (np.c_[bend.transform(a[:, is_number]), a[:, ~is_number]] for a in (x, test))
        fit = LogisticRegression(solver="newton-cholesky").fit(own, y)
        risks.append(fit.predict_proba(new)[:, 1])
    losses = [log_loss(labels, each) for each in risks]
    auroc, excess = roc_auc_score(labels, risks[0]), risks[0].mean() - labels.mean()
    return *losses, auroc, 100 * excess, bool(summary.network_share), seconds


def main(folder, first="0", splits="5", *names):
    logging.disable(logging.WARNING)
    readers = {read.__name__: read for read in (heart, ist, gusto, support2, covid)}
    print("| Table | nucfl | Pooled | With splines | Gap | AUROC | Mean risk | Network | CPU s |")
    for name in names or readers:
        table, keys = readers[name](Path(folder))
        with tempfile.TemporaryDirectory() as work:
            table.to_csv(path := Path(work, "table.csv"), index=False)
            results = [
                compare_once(
                    load_config({"seed": seed, "data": {"source": str(path), **keys}}),
                    Path(work, str(seed)),
                )
                for seed in range(int(first), int(first) + int(splits))
            ]
        own, line, splines, auroc, excess, kept, seconds = np.mean(results, 0)
        print(
            f"| {name} | {own:.4f} | {line:.4f} | {splines:.4f} | {own - min(line, splines):+.4f} "
            f"| {auroc:.3f} | {excess:+.1f} | {kept:.0%} | {seconds:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
