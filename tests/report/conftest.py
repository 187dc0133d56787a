import json

import numpy as np
import pytest

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.query import StoredPredictions
from nucfl.core import select_prefix
from nucfl.evaluation.assessment import Assessment
from nucfl.evaluation.evaluator import summarise_bins
from nucfl.runs.folder import RunFolder
from nucfl.runs.records import Summary
from nucfl.study.config import load_config, resolve_values


def measure(temperature, rows=4000, seed=0):
    """Metrics before and after the right temperature, for a model that needs that one."""
    rng = np.random.default_rng(seed)
    truth = rng.normal(0, 2, (rows, 4))
    labels = (truth + rng.gumbel(size=truth.shape)).argmax(1)
    calibrator = Calibrator(method="temperature", values={"temperature": [temperature]})
    predictions = StoredPredictions(truth * temperature, labels)
    sums = Assessment(bins=20, calibrator=calibrator).compute(predictions)
    return {stage: summarise_bins(select_prefix(stage, sums)) for stage in ("raw", "calibrated")}


@pytest.fixture(scope="session")
def measured():
    return measure


@pytest.fixture(scope="session")
def make_run(tmp_path_factory):
    """Writes a run folder with no training. `changes` replace parts of its summary."""

    def make(names=("north", "south"), rounds=3, left_out=None, **changes):
        folder = RunFolder(tmp_path_factory.mktemp("run"))
        whole, mild, worst = measure(2), measure(1.1, 500), measure(6, 500)
        sites = {
            name: {"examples": 90, "rows": "holdout", "raw": mild["raw"], "calibrated": None}
            for name in names
        }
        sites[names[-1]]["raw"] = worst["raw"]
        if len(names) > 100:  # as in a real summary, which then has no bins or intervals by site
            for site in sites.values():
                site["raw"] = {
                    k: site["raw"][k] for k in ("accuracy", "ece", "confidence", "count")
                }
        posthoc = {"method": "temperature", "source": "federated", "rows": 800}
        summary = {
            "rounds": rounds,
            "kept_round": rounds,
            "classes": ["a", "b", "c", names[0]],
            "temperature": 2.0,
            "mean_beta": 0.4,
            "evaluated_on": "server",
            **whole,
            "posthoc": {**posthoc, "changed_predictions": 0},
            "sites": sites,
            "decision": None,
            "notes": [],
            **changes,
        }
        metrics = summary["raw"] and {
            k: summary["raw"][k] for k in ("accuracy", "ece", "confidence")
        }
        line = {
            "seconds": 1.0,
            "metrics": metrics,
            "clients": {name: {"examples": 90, "beta": summary["mean_beta"]} for name in names},
            "left_out": left_out or {},
            "bytes_sent": 10**6,
            "bytes_received": 10**6,
        }
        lines = (json.dumps({"round": r + 1, **line}) for r in range(rounds))
        folder.history_path.write_text("\n".join(lines))
        folder.write_config(resolve_values(load_config()))
        folder.write_summary(Summary(**summary))
        return folder.path

    return make


@pytest.fixture(scope="session")
def hostile_names():
    return [
        "<script>document.title = 'hacked'</script>",
        '"><img src=x onerror=alert(1)>',
        r"$\frac{$ {{ 7 * 7 }} &amp;",
        "_" + "long" * 80,
        "bell\x07 and\nbreak",
        "\u75c5\u9662 \u0645\u0633\u062a\u0634\u0641\u0649 \U0001f3e5 </svg> $x^$",
    ]
