"""The heart example against scikit-learn's logistic regression on the hospitals' pooled rows.

Usage: python benchmarks/heart.py HEART_FOLDER [FIRST_SEED] [SEEDS]
"""

import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

import nucfl
from nucfl.client.rows import divide
from nucfl.config.values import read_toml
from nucfl.data.schema.encoder import Encoder
from nucfl.data.simulation import read_simulated_data
from nucfl.engines.launch import Simulation, launch
from nucfl.study.config import load_config


def compare_once(config, out):
    """AUROC and log loss on the same test rows, for the example and for each pooled fit."""
    launch(config, Simulation("inline"), out, False, with_report=False)
    model = nucfl.load(out)
    schema = model.card.data_schema
    sites = read_simulated_data(config.data, config.seed).sites
    splits = [divide(rows, name, config) for name, rows in sites.items()]

    def pool(*parts):
        tensors = [getattr(split, part).tensors(schema) for split in splits for part in parts]
        return map(torch.cat, zip(*tensors, strict=True))

    encode, (raw, labels) = Encoder(schema), pool("test")
    risks = [model.probabilities(raw.numpy())[:, 1]]
    for parts in (["train"], ["train", "holdout"]):
        x, y = pool(*parts)
        fit = LogisticRegression(max_iter=1000).fit(encode(x), y)
        risks.append(fit.predict_proba(encode(raw))[:, 1])
    return [(roc_auc_score(labels, each), log_loss(labels, each)) for each in risks]


def main(heart, first="0", seeds="20"):
    logging.disable(logging.WARNING)
    values = read_toml(Path(__file__).parents[1] / "examples/heart-disease.toml")
    values["data"]["sites"] = [str(Path(heart, name)) for name in values["data"]["sites"]]
    results = []
    for seed in range(int(first), int(first) + int(seeds)):
        with tempfile.TemporaryDirectory() as folder:
            results.append(compare_once(load_config({**values, "seed": seed}), Path(folder, "run")))
    names = ("The example", "Pooled, training rows", "Pooled, training and held-out rows")
    for name, (auroc, loss) in zip(names, np.mean(results, 0), strict=True):
        print(f"{name}: AUROC {auroc:.4f}, log loss {loss:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
