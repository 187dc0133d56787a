"""What differential privacy costs, in accuracy and in time.

python benchmarks/privacy.py fashion FOLDER    Fashion-MNIST's idx files
python benchmarks/privacy.py cifar FOLDER      CIFAR-10 as train.npz and test.npz
python benchmarks/privacy.py people            protecting people against rows, on a made-up table
python benchmarks/privacy.py step              a private step of the MLP against a plain one
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from product import run_rounds

import nucfl
from nucfl.config.values import parse_assignments

CLASSES = {"data.classes": list(range(10))}
SHARED = {"data.partition": "iid", "model.name": "linear", "rounds": 20, "training.keep": "last"}
SHARED |= {"training.epochs": 1, "training.batch_size": 256, "training.device": "cpu"}
STUDIES = {
    "fashion": {**CLASSES, "data.clients": 10, "privacy.epsilon": 1}
    | {"training.lr": 0.3, "training.schedule": "cosine"},
    "cifar": {"data.clients": 5, "privacy.epsilon": 3, "training.lr": 0.4}
    | {"model.backbone": "timm/resnet18.a1_in1k", "data.image_size": 96},
}


def measure_accuracy(study, source, seeds, changes):
    for seed in seeds:
        config = {**SHARED, **STUDIES[study], "data.source": source, "seed": seed, **changes}
        with tempfile.TemporaryDirectory() as folder:
            summary = nucfl.run(config | {"evaluation.every": 0}, Path(folder, "run"), "inline")
        raw, calibrated = summary["raw"], summary["calibrated"]
        print(
            f"seed {seed}: accuracy {raw['accuracy']:.2%}, ECE {raw['ece']:.2%} before and "
            f"{calibrated['ece']:.2%} after T = {summary['temperature']:.2f}",
            flush=True,
        )


def _write_visits(path, rng, weights, people):
    """Each person has 1 + Poisson(3) rows, which share half the variance of each input."""
    who = np.repeat(np.arange(people), 1 + rng.poisson(3, people))
    x = (rng.normal(size=(people, len(weights)))[who] + rng.normal(size=(len(who), 20))) / 2**0.5
    y = x @ weights - 1 + rng.normal(0, 0.5, people)[who] + rng.logistic(size=len(who)) > 0
    np.savez(path, x=x.astype("f4"), y=y.astype(int), person=[f"{path.stem}{n}" for n in who])
    return str(path)


def measure_people(seeds, changes):
    shared = {k: v for k, v in SHARED.items() if k != "data.partition"}
    shared |= {"data.classes": [0, 1], "data.bounds": {"*": [-4, 4]}, "training.lr": 0.1}
    shared |= {"calibration.loss": "none", "evaluation.every": 0}
    by_person = {"data.group": "person", "training.batch_size": 64}  # about 256 rows
    studies = {"no noise": {"data.group": "person"}}
    for epsilon in (3, 1):
        studies[f"rows, epsilon {epsilon}"] = private = {"privacy.epsilon": epsilon}
        studies[f"people, epsilon {epsilon}"] = private | by_person
    for name, study in studies.items():
        found = []
        for seed in seeds:
            rng = np.random.default_rng(seed)
            weights = rng.normal(0, 0.4, 20)
            with tempfile.TemporaryDirectory() as folder:
                *sites, test = (
                    _write_visits(Path(folder, f"{part}.npz"), rng, weights, people)
                    for part, people in (("a", 500), ("b", 500), ("test", 5000))
                )
                config = shared | study | {"data.sites": sites, "data.test_source": test}
                summary = nucfl.run(config | {"seed": seed} | changes, Path(folder, "r"), "inline")
            found.append([summary["calibrated"][key] for key in ("accuracy", "ece")])
        accuracy, ece = np.mean(found, 0)
        each = ", ".join(f"{own:.1%}" for own, _ in found)
        print(f"{name}: accuracy {accuracy:.1%} ({each}), ECE {ece:.1%}", flush=True)


def _take_turns(config, pipe):
    def wait_for_turn(_):
        pipe.send(time.process_time())
        pipe.recv()

    torch.set_num_threads(1)
    run_rounds(config, wait_for_turn, "inline")


def measure_step(batch_size, rounds=16):
    """CPU time of whole rounds of one site, with the two runs taking turns."""
    rng, steps = np.random.default_rng(0), 200
    with tempfile.TemporaryDirectory() as folder:
        path, rows = Path(folder, "rows.npz"), 50 * batch_size
        np.savez(path, x=rng.integers(256, size=(rows, 28, 28), dtype="u1"), y=np.arange(rows) % 10)
        plain = {**CLASSES, "data.sites": [str(path)], "data.holdout": 0, "data.test": 0}
        plain |= {"rounds": rounds, "training.epochs": 4, "training.batch_size": batch_size}
        plain |= {
            "evaluation.every": 0,
            "calibration.loss": "none",
            "posthoc.method": "none",
            "training.device": "cpu",
        }
        context, pipes, clocks = multiprocessing.get_context("spawn"), [], [[], []]
        for config in (plain, plain | {"privacy.epsilon": 3}):
            ours, theirs = context.Pipe()
            context.Process(target=_take_turns, args=(config, theirs)).start()
            pipes.append(ours)
        for turn in range(rounds):
            for pipe, clock in zip(pipes, clocks, strict=True):
                if turn:
                    pipe.send(None)
                clock.append(pipe.recv())
        for pipe in pipes:
            pipe.send(None)
        for process in multiprocessing.active_children():
            process.join()
    plain, private = np.diff(clocks) / steps * 1000
    print(
        f"batch {batch_size}: {np.median(plain):.2f} ms plain, {np.median(private):.2f} ms "
        f"private, {statistics.median(private / plain):.2f} times"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("study", choices=[*STUDIES, "people", "step"])
    parser.add_argument("source", nargs="?")
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 4, 5])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    if arguments.study == "step":
        for size in (64, 256):
            measure_step(size)
    elif arguments.study == "people":
        measure_people(arguments.seeds, parse_assignments(arguments.set))
    else:
        changes = parse_assignments(arguments.set)
        measure_accuracy(arguments.study, arguments.source, arguments.seeds, changes)
