"""A frozen backbone's federated head against pooled logistic regression on the same features.

Usage: python benchmarks/backbones.py CONFIG [SEEDS] [KEY=VALUE ...]

SEEDS is a list such as 0,1,2. For the time that the features take, start from an empty NUCFL_CACHE.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from nucfl.data.simulation import read_simulated_data
from nucfl.data.splits import pool, split_site
from nucfl.engines.launch import Simulation, launch
from nucfl.models.backbones.chosen import choose_backbone
from nucfl.study.config import load_config


def pooled_accuracy(config, data):
    """Fitted on the sites' training rows, with its penalty chosen by cross-validation."""
    test = 0 if data.test else config.data.test
    sites = [
        split_site(rows, name, config.seed, config.data.holdout, test)
        for name, rows in data.sites.items()
    ]
    train, tested = pool([s.train for s in sites]), data.test or pool([s.test for s in sites])
    regression = LogisticRegressionCV(
        Cs=np.logspace(-4, -1, 7),
        cv=3,
        max_iter=500,
        scoring="neg_log_loss",
        l1_ratios=[0],
        use_legacy_attributes=False,
    )
    model = make_pipeline(StandardScaler(), regression).fit(np.asarray(train.x, float), train.y)
    return np.mean(model.predict(np.asarray(tested.x, float)) == tested.y)


def main(path, seeds="0", *assignments):
    for seed in seeds.split(","):
        config = load_config(path, [f"seed={seed}", *assignments])
        backbone, start = choose_backbone(config), time.process_time()
        data = read_simulated_data(config.data, config.seed, backbone)
        reading = time.process_time() - start
        with tempfile.TemporaryDirectory() as folder:
            run = Path(folder, "run")
            summary = launch(config, Simulation("inline"), run, with_report=False).summary
            history = map(json.loads, (run / "rounds.jsonl").read_text().splitlines())
            seconds = np.median([record["seconds"] for record in history][1:])
            weights = load_file(run / "model.safetensors")
        trained = sum(v.nbytes for k, v in weights.items() if not k.startswith("frozen_"))
        trained -= weights["backbone_recipe"].nbytes
        result = summary.calibrated or summary.raw
        pooled = "" if config.model.finetune else f" (pooled {pooled_accuracy(config, data):.1%})"
        print(
            f"seed {seed}: accuracy {result['accuracy']:.1%}{pooled}, ECE {result['ece']:.2%} "
            f"(noise floor {result['noise_floor']:.2%}), an update {trained:,} bytes, "
            f"reading {reading:.1f} s of CPU, a later round {seconds:.2f} s",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
