"""Write a sample of each stored format with the nucfl on the path: `record_samples.py FOLDER`.

Run it once for a release that changes a format. README.md says what each sample holds.
"""

import os
import shutil
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path

import numpy as np
import pandas as pd
from masked_sites import Killed, MaskedSites
from real_sites import RealSites
from safetensors.numpy import load_file

import nucfl
from nucfl.cli import main
from nucfl.study.config import load_config

SITES = ["north", "south", "west"]
COMMON = {
    "data": {"holdout": 0.4},
    "model": {"name": "linear"},
    "strategy": {"name": "scaffold"},
    "training": {"epochs": 1, "batch_size": 16, "lr": 0.1, "keep": "last", "device": "cpu"},
    "evaluation": {"bins": 5},
}
SIMULATED = {
    "rounds": 3,
    "calibration.loss": "global-dca",
    "training.keep": "best",
    "training.lr": 3.0,  # so high that the best round is not the last
    "decision": {"max_error": 0.4, "coverage": 0.8},
}
DELIVERED = {"rounds": 2, "decision": {"max_error": 0.4, "coverage": 0.8}}
MASKED = {"rounds": 2, "privacy.secure_aggregation": True, "evaluation.every": 0}
PRIVATE = {
    "rounds": 3,
    "privacy.epsilon": 2,
    "decision.per_class": False,
    "data.classes": ["ill", "well"],
    "data.bounds": {"age": [0, 120]},
    "data.categories": {"ward": ["a", "b", "c"]},
}


def config_with(changes, sites=()):
    """Return COMMON with these changes, as dotted keys."""
    keys = {f"{name}.{key}": v for name, table in COMMON.items() for key, v in table.items()}
    return keys | changes | ({"data.sites": list(sites)} if sites else {})


def weights_of(run):
    weights = sorted(load_file(Path(run, "model.safetensors")).items())
    return np.concatenate([value.ravel() for _, value in weights])


def write_table(name, count, seed):
    rng = np.random.default_rng(seed)
    age, ward = rng.normal(60, 12, count).round(), rng.choice(["a", "b", "c"], count)
    ill = (age - 60) / 4 + (ward == "a") + rng.logistic(size=count) > 0
    table = pd.DataFrame({"age": age, "ward": ward}).mask(rng.random((count, 2)) < 0.05)
    table.assign(label=np.where(ill, "ill", "well")).to_csv(f"data/{name}.csv", index=False)


def command(*words, printed=os.devnull):
    with Path(printed).open("w") as file, redirect_stdout(file):
        try:
            main(list(words))
        except SystemExit as end:
            assert not end.code, words


def record_run(paths):
    nucfl.run(config_with(SIMULATED, paths), "run", "inline")
    command("predict", "run", "data/new.csv", printed="expected/run.csv")
    command("predict", "run", "data/new.csv", "--site", "south", printed="expected/run-south.csv")
    nucfl.run({"rounds": 6}, shutil.copytree("run", "scratch/run"), "inline", resume=True)
    np.savetxt("expected/run-resumed.txt", weights_of("scratch/run"), "%.9g")
    shutil.copy("scratch/run/rounds.jsonl", "expected/run-resumed.jsonl")


def record_site(paths):
    sites = RealSites(paths, Path("scratch/state"))
    sites.start("north", out=Path("site"))
    sites.launch(load_config(config_with(DELIVERED)), Path("scratch/delivered"))
    command("predict", "site", "data/new.csv", printed="expected/site.csv")
    command("adapt", "site", "data/later.csv", "--out", "scratch/adapted")
    command("predict", "scratch/adapted", "data/new.csv", printed="expected/adapted.csv")
    command("monitor", "site", "data/new.csv")
    shutil.copytree("site", "scratch/site")
    command("monitor", "scratch/site", "data/later.csv")
    shutil.copy("scratch/site/monitor/monitor.json", "expected/monitor.json")


def record_private(paths):
    """The stopped sample's sites have paid for round 2, which its server has not saved."""
    config, run = load_config(config_with(PRIVATE)), Path("private-finished/run")

    def copy_midway(event):
        number = getattr(getattr(event, "record", None), "round", None)
        if part := {1: "run", 2: "state"}.get(number):
            shutil.copytree(f"private-finished/{part}", f"private-stopped/{part}")

    RealSites(paths, Path("private-finished/state")).launch(config, run, False, [copy_midway])


def record_masked(paths):
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    server = ("--server", "localhost:9092")
    command("provision", "--out", "scratch/kits", *server, "--sites", ",".join(SITES))
    lines = []
    for name in SITES:
        command("identity", f"scratch/kits/{name}", printed="scratch/line")
        lines.append(Path("scratch/line").read_text().strip())
    command("roster", "scratch/kits/server", *lines, printed="expected/fingerprint.txt")
    for name in ("server/roster.json", *(f"{name}/identity.key" for name in SITES)):
        Path("masked/kits", name).parent.mkdir(parents=True)
        shutil.copy(Path("scratch/kits", name), Path("masked/kits", name))

    def start(state):
        sites = MaskedSites(paths, Path(state))
        for name in SITES:
            pem = Path("masked/kits", name, "identity.key").read_bytes()
            sites.keys[name] = type(sites.keys[name])(name, load_pem_private_key(pem, None))
        sites.identities = type(sites.identities)(keys={n: k.public for n, k in sites.keys.items()})
        for name in SITES:
            sites.start(name)
        return sites

    config = load_config(config_with(MASKED))
    start("scratch/unbroken-state").launch(config, Path("scratch/unbroken"))
    np.savetxt("expected/masked.txt", weights_of("scratch/unbroken"), "%.9g")
    sites = start("masked/state")
    sites.kill_server(2, "unmask", at=SITES[0])
    with suppress(Killed):
        sites.launch(config, Path("masked/run"))


def record(folder):
    folder.mkdir()
    os.chdir(folder)
    for name in ("data", "expected", "scratch"):
        Path(name).mkdir()
    for seed, (name, count) in enumerate(
        zip([*SITES, "new", "later"], (150, 120, 100, 40, 80), strict=True)
    ):
        write_table(name, count, seed)
    paths = [f"data/{name}.csv" for name in SITES]
    record_run(paths[:2])
    record_site(paths)
    record_private(paths[:2])
    record_masked(paths)

    # Pages and plots are large, and are drawn again from the rest.
    for path in [Path("scratch"), *Path().rglob("plots"), *Path().rglob("tables")]:
        shutil.rmtree(path, ignore_errors=True)
    for path in [*Path().rglob("report.html"), *Path().rglob("lock")]:
        path.unlink()
    for path in Path().rglob("config.toml"):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
