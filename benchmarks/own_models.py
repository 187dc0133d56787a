"""What sites gain from their own models, and how `adapt` and `monitor` do on FEMNIST.

Usage: python benchmarks/own_models.py fashion|hospitals|femnist DATA_FOLDER RUNS_FOLDER

Runs are kept in RUNS_FOLDER, so a second call trains nothing. The correction's priors were chosen
on seeds 0 to 11, and these are from 101.
"""

import logging
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import nucfl
from nucfl.calibration.metrics import bin_index
from nucfl.calibration.query import StoredPredictions
from nucfl.config.values import read_toml
from nucfl.data.simulation import read_simulated_data
from nucfl.data.splits import split_site
from nucfl.engines.launch import Simulation, launch
from nucfl.runs.model import read_simulated_sites
from nucfl.study.config import load_config
from nucfl.tasks.classification.own_model import fit_to_unseen_rows
from nucfl.use.monitor.checks import check_rows
from nucfl.use.monitor.history import History
from nucfl.use.predict.model import read_new_rows

FIRST_SEED = 101


def train(values, out):
    """The federation's model, and each site's card and class mix."""
    if not read_simulated_sites(out):
        launch(
            load_config(values, ["privacy.min_rows=1"]),
            Simulation("inline"),
            out,
            out.exists(),
            with_report=False,
        )
    model, sites = nucfl.load(out), read_simulated_sites(out)
    return model, {n: (s.change(model.card), s.summary.class_mix) for n, s in sites.items()}


def measure(card, logits, labels, weights=None):
    """Accuracy, ECE and coverage, in percent. Coverage is NaN where no sets are guaranteed."""
    probs = card.calibrator(logits)
    weights = np.ones(len(labels)) if weights is None else weights
    right, confidence = probs.argmax(1) == labels, probs.max(1)
    gaps = np.bincount(bin_index(confidence, 20), weights * (confidence - right))
    covered = card.members(probs)[np.arange(len(labels)), labels] if card.has_sets else np.nan
    sums = [weights @ right, np.abs(gaps).sum(), (weights * covered).sum()]
    return 100 * np.array(sums) / weights.sum()


def fashion(data, runs):
    """Each site is measured on the 10,000 test images, weighted to its own class mix."""
    common = {"rounds": 25, "evaluation.every": 0, "decision.coverage": 0.9, "data.clients": 20}
    common |= {"data.source": str(data), "data.limit": 12000, "data.holdout": 0.125}
    settings = {"0.1": {"data.alpha": 0.1}, "0.5": {}, "iid": {"data.partition": "iid"}}
    print("setting seed model  accuracy  worst ECE  mean coverage  worst coverage  sites with sets")
    for name, setting in settings.items():
        for seed in range(FIRST_SEED, FIRST_SEED + 3):
            model, sites = train({**common, **setting, "seed": seed}, runs / f"f-{name}-{seed}")
            test = read_new_rows(data, model, model.card.reading)
            logits, labels = test.logits, test.data.y
            for whose in ("federation", "own"):
                accuracy, ece, coverage = np.transpose(
                    [
                        measure(
                            card if whose == "own" else model.card,
                            logits,
                            labels,
                            np.array(mix)[labels] / np.bincount(labels)[labels],
                        )
                        for card, mix in sites.values()
                    ]
                )
                print(
                    f"{name} {seed} {whose:10} {accuracy.mean():6.2f} {ece.max():5.1f} "
                    f"{np.nanmean(coverage):5.1f} {np.nanmin(coverage):5.1f} "
                    f"{np.isfinite(coverage).sum()}"
                )


def hospitals(data, runs):
    """examples/heart-disease.toml on 20 splits, measured on each hospital's test rows."""
    example = read_toml(Path(__file__).parents[1] / "examples/heart-disease.toml")
    example["data"]["sites"] = [str(data / name) for name in example["data"]["sites"]]
    rows = {}  # for each hospital: the outcome, the federation's risk and its own
    for seed in range(FIRST_SEED, FIRST_SEED + 20):
        model, sites = train({**example, "seed": seed}, runs / f"hospitals-{seed}")
        section, disease = load_config(example).data, model.classes.index("disease")
        for name, dataset in read_simulated_data(section, seed).sites.items():
            test = split_site(dataset, name, seed, section.holdout, section.test).test
            test = test.conform(model.card.data_schema)
            risks = [c.calibrator(model.logits(test.x)) for c in (model.card, sites[name][0])]
            rows.setdefault(name, []).append([test.y == disease, *(p[:, disease] for p in risks)])
    for name, splits in rows.items():
        observed, federation, own = 100 * np.hstack(splits).mean(1)
        print(f"{name}: observed {observed:.1f}, federation {federation:.1f}, own {own:.1f}")
    summaries = [
        site.summary
        for run in runs.glob("hospitals-*")
        for site in read_simulated_sites(run).values()
    ]
    print("corrected:", dict(Counter(each.site for each in summaries if each.is_corrected)))
    rises = sorted(each.own.raw["nll"] - each.federation.raw["nll"] for each in summaries)
    clear = sum(each.gain_interval[1] < 0 for each in summaries if each.gain_interval)
    print(f"worse in {sum(rise > 0 for rise in rises)}, clearly in {clear}, by up to {rises[-2:]}")
    losses = np.array(
        [
            -np.log(np.where(split[0], split[1:], 1 - split[1:])).mean(1)
            for split in map(np.hstack, zip(*rows.values(), strict=True))
        ]
    )
    change = losses[:, 1] - losses[:, 0]
    print(f"log loss {losses.mean(0).round(3)}; lower in {(change < 0).sum()} of 20 splits")
    print(f"the worst change in a split is {change.max():+.3f}")


def femnist(data, runs):
    values = {"seed": FIRST_SEED, "rounds": 20, "training.epochs": 3, "evaluation.every": 0}
    values |= {"data.source": str(data), "data.partition": "natural", "data.clients": 20}
    values |= {"data.holdout": 0.2, "decision.max_error": 0.1, "decision.coverage": 0.9}
    model, _ = train(values, runs / f"femnist-{FIRST_SEED}")
    card, rng = model.card, np.random.default_rng(FIRST_SEED)
    as_rows = card.reading.model_copy(update={"group": "none"})
    own, unseen = (
        read_new_rows(data / name, model, as_rows)
        for name in ("test.npz", "test-unseen-writers.npz")
    )

    def draw(rows, count):
        order = rng.permutation(len(rows.data))
        return rows.take(order[:count]), rows.take(order[count:])

    def adapt(rows):
        predictions = StoredPredictions(rows.logits, rows.data.y)
        return fit_to_unseen_rows("new", card, predictions, in_detail=False)[0]

    def alarms(card, rows):
        return check_rows(card, rows, History()).alarm

    for name, rows in (("own writers", own), ("unseen writers", unseen)):
        found = check_rows(card, rows, History())
        print(
            name, measure(card, rows.logits, rows.data.y).round(1), found.outputs, found.guarantees
        )
        for count in (100, 500):
            raised = sum(alarms(card, draw(rows, count)[0]) for _ in range(200))
            print(f"  alarms on {count} of them: {raised} of 200")
    reading = card.reading.model_copy(update={"group": "writer"})
    grouped = read_new_rows(data / "test.npz", model, reading)
    writers = grouped.data.groups
    files = [np.isin(writers, rng.choice(np.unique(writers), 30, False)) for _ in range(200)]
    for name, rows in (("with", grouped), ("without", own)):
        raised = sum(alarms(card, rows.take(np.flatnonzero(file))) for file in files)
        print(f"alarms on 30 own writers' rows, {name} data.group: {raised} of 200")
    trials = [draw(own, 500) for _ in range(100)]
    raised = sum(alarms(adapt(first), rest) for first, rest in trials)
    print(f"adapted to 500 own writers' rows, alarms on the rest: {raised} of 100")

    trials = [(adapt(first), rest) for first, rest in (draw(unseen, 500) for _ in range(20))]
    metrics = np.array([measure(new, rest.logits, rest.data.y) for new, rest in trials])
    print(f"adapted to 500 unseen writers' rows: {metrics.mean(0).round(1)} on the rest")
    print(f"  coverage from {metrics[:, 2].min():.1f} to {metrics[:, 2].max():.1f}")
    sizes = [new.members(new.calibrator(rest.logits)).sum(1).mean() for new, rest in trials]
    accepting = sum(new.accept_threshold is not None for new, _ in trials)
    print(f"  {np.mean(sizes):.1f} classes in a set; an accept threshold in {accepting} of 20")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    which, *folders = sys.argv[1:]
    {"fashion": fashion, "hospitals": hospitals, "femnist": femnist}[which](*map(Path, folders))
