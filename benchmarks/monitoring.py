"""How often `nucfl monitor` alarms, on synthetic risks whose truth is known.

    python benchmarks/monitoring.py power|late|false-alarms|small FIRST_SEED TRIALS

Each trial draws a new holdout, which gives the model's reference and its held-out outputs. The
model's risks are off by a little, as a fitted model's are. The constants were chosen on seeds under
1,000.
"""

import sys
from functools import cache
from itertools import product

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from nucfl.evaluation.evaluator import Metrics
from nucfl.evaluation.monitoring import measure_drift, output_histograms
from nucfl.evaluation.reference import Reference
from nucfl.evaluation.risk_histogram import sum_risks
from nucfl.evaluation.risk_metrics import measure_overall_risks
from nucfl.evaluation.spending import share_of_look
from nucfl.tasks.classification.monitored import choose_measures
from nucfl.use.monitor.checks import LEVELS, divide_levels
from nucfl.use.monitor.history import History, Labelled, Look
from nucfl.use.monitor.labelled import find_departure

SPREADS = {0.7: 0.8, 0.85: 1.9}  # of the log-odds, by the AUROC that they give
CHANGES = ("halved", "doubled", "shuffled")
# The intercept's and the slope's error, for a model that was fitted to about 1,500 rows.
FIT_ERROR = 0.07


@cache
def find_centre(spread, prevalence):
    normal = np.random.default_rng(0).normal(size=100_000)
    return brentq(lambda centre: expit(centre + spread * normal).mean() - prevalence, -12, 12)


class Trial:
    """A model with one holdout, and the looks at it."""

    def __init__(self, seed, auroc, holdout, prevalence=0.25, is_mix=False):
        self.rng, self.spread = np.random.default_rng([seed, holdout]), SPREADS[auroc]
        self.centre = find_centre(self.spread, prevalence)
        self.shift, self.slope = self.rng.normal([0, 1], FIT_ERROR)
        self.history, self.reference, self.held_out = History(), Reference(), None
        if holdout:
            risks, events = self.draw(holdout)
            clinical = measure_overall_risks(sum_risks(risks, events), "yes", named=False)
            raw = {"count": holdout, "accuracy": 0.5, "confidence": 0.5}  # two classes need none
            self.reference = Reference.of(Metrics(raw=raw, clinical=clinical), is_mix)
            self.held_out = output_histograms(np.column_stack([1 - risks, risks]))

    def draw(self, rows, change=None):
        rng, spread = self.rng, self.rng.normal(0, self.spread, rows)
        events = rng.random(rows) < expit(self.centre + spread)
        if change == "halved":
            events &= rng.random(rows) < 0.5
        elif change == "doubled":
            events |= rng.random(rows) < events.mean() / (1 - events.mean())
        elif change == "shuffled":
            events = rng.permutation(events)
        return expit(self.centre + self.shift + self.slope * spread), events

    def add(self, risks, events):
        history, count = self.history, len(risks)
        keys = self.rng.integers(2**63, size=count)
        rows = Labelled(keys, keys, keys, np.column_stack([risks, events]), keys)
        history.count(rows, np.ones(count, bool), np.full(count, -1), takes_over=False)
        history.add(Look(time="", file="", rows=count, repeats=0, counts={}), keys)

    def look(self, rows, change=None, guarantees=0):
        """Whether the measures alarm at one more look, and whether the outputs do."""
        self.add(*(drawn := self.draw(rows, change)))
        measures, look = choose_measures(self.reference, 2, None), self.history.looks[-1]
        level = divide_levels(guarantees)[0] / len(measures)
        look.alarms = [m.name for m in measures if find_departure(m, self.history, level)]
        if self.held_out is None:
            return bool(look.alarms), False
        new = output_histograms(np.column_stack([1 - drawn[0], drawn[0]]))
        share = share_of_look(len(self.history.looks))
        drift = measure_drift(self.held_out, new, LEVELS["outputs"] * share, "ab")
        return bool(look.alarms), drift.alarm


def find_power(seeds, change, good_looks=0, guarantees=0, **settings):
    raised = 0
    for seed in seeds:
        trial = Trial(seed, **settings)
        for _ in range(good_looks):  # any alarm of theirs is counted among the false ones
            trial.add(*trial.draw(1000))
        raised += trial.look(1000, change, guarantees)[0]
    return raised / len(seeds)


def count_false_alarms(seeds, rows=1000, looks=12, **settings):
    """For each holdout, at how many of its looks anything alarmed."""
    trials = (Trial(seed, **settings) for seed in seeds)
    return np.array([sum(any(trial.look(rows)) for _ in range(looks)) for trial in trials])


def main(task, first, trials):
    seeds = range(int(first), int(first) + int(trials))
    if task in ("power", "late"):
        print("| Reference rows | AUROC |", " | ".join(CHANGES), "|")
        for holdout, auroc in product((0, 50, 200, 500, 2000), SPREADS):
            settings = {"holdout": holdout, "auroc": auroc, "good_looks": 11 * (task == "late")}
            found = (f"{find_power(seeds, change, **settings):.1%}" for change in CHANGES)
            print(f"| {holdout} | {auroc} |", " | ".join(found), "|", flush=True)
        return
    streams = [{"holdout": h, "auroc": a} for h, a in product((50, 200, 500, 2000), SPREADS)]
    if task == "small":
        rare = {"holdout": 2000, "auroc": 0.85, "prevalence": 0.02, "rows": 200}
        streams = [rare, {"holdout": 500, "auroc": 0.7, "rows": 10, "looks": 36}]
    for settings in streams:
        alarms = count_false_alarms(seeds, **settings)
        print(settings, f"{(alarms > 0).mean():.1%} ever alarm; at most {alarms.max()} times")


if __name__ == "__main__":
    main(*sys.argv[1:])
