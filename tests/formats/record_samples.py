"""Write a sample of each stored format with the nucfl on the path: `record_samples.py FOLDER`.

Run it once for a release that changes a format. README.md says what each sample holds.
"""

import os
import platform
import shutil
import sqlite3
import sys
from contextlib import closing, redirect_stdout, suppress
from pathlib import Path

import numpy as np
import pandas as pd
from follow_up import FINDINGS, examined, followed
from masked_sites import DefaultSites, Killed
from patients import patients
from real_sites import RealSites
from safetensors.numpy import load_file

import nucfl
from nucfl.cli import main
from nucfl.privacy.secagg.bonawitz.messages import Identity
from nucfl.study.config import load_config, planned_config, study_terms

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
DEFAULT = {"rounds": 2, "privacy.secure_aggregation": "updates", "privacy.min_rows": 5}
# Each has its rows, and a study that sets nothing but their outcome.
OUTCOMES = {
    "classes": (patients, {"data.label": "outcome", "data.ignore": ["mrn"]}),
    "time": (followed, {"data.label": "died", "data.time": "days", "model.name": "regression"}),
    "findings": (examined, {"data.label": list(FINDINGS), "model.name": "regression"}),
}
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


def record_outcomes():
    for name, (draw, study) in OUTCOMES.items():
        sites = {site: draw(400, seed) for seed, site in enumerate(SITES[:2])}
        nucfl.run(study | {"rounds": 2}, f"scratch/{name}", "inline", data=sites)
        shutil.copy(f"scratch/{name}/model.safetensors", model := f"models/{name}.safetensors")
        draw(8, 9).to_csv(rows := f"data/{name}.csv", index=False)
        command("predict", model, rows, printed=f"expected/{name}.csv")


def record_site(paths):
    sites = RealSites(paths, Path("scratch/state"))
    sites.start("north", out=Path("site"))
    sites.launch(load_config(config_with(DELIVERED)), Path("scratch/delivered"))
    command("predict", "site", "data/new.csv", printed="expected/site.csv")
    command("monitor", "site", "data/new.csv")


def record_private(paths):
    """The sites have paid for round 2, which the server has not saved."""
    os.environ["NUCFL_HOME"] = str(Path("scratch/private/home").resolve())

    def copy_midway(event):
        number = getattr(getattr(event, "record", None), "round", None)
        for part in {1: ["run"], 2: ["state", "home"]}.get(number, []):
            shutil.copytree(f"scratch/private/{part}", f"private/{part}")

    sites = RealSites(paths, Path("scratch/private/state"))
    config = load_config(config_with(PRIVATE))
    sites.launch(config, Path("scratch/private/run"), False, [copy_midway])


def default_sites(paths, folder, approve):
    """They have floors, and keys that can be made again. Their home is in `folder` too."""
    os.environ["NUCFL_HOME"] = str(Path(folder, "home").resolve())
    sites = DefaultSites(paths, Path(folder, "state"))
    for name in SITES:
        sites.keys[name] = Identity.simulate(name)
        sites.start(name, approve=approve, min_rows=5)
    return sites


def record_default(paths):
    config = load_config(config_with(DEFAULT))
    unbroken = default_sites(paths, "scratch/unbroken", study_terms(planned_config(config)))
    unbroken.launch(config, Path("scratch/unbroken/run"))
    np.savetxt("expected/default.txt", weights_of("scratch/unbroken/run"), "%.9g")
    sites = default_sites(paths, "default", study_terms(planned_config(config)))
    sites.kill_server(2, "unmask", at=SITES[0])
    with suppress(Killed):
        sites.launch(config, Path("default/run"))


def record(folder):
    folder.mkdir()
    os.chdir(folder)
    for name in ("data", "expected", "models", "scratch"):
        Path(name).mkdir()
    os.environ["NUCFL_HOME"] = str(folder / "scratch/home")
    for seed, (name, count) in enumerate(
        zip([*SITES, "new", "later"], (150, 120, 100, 40, 80), strict=True)
    ):
        write_table(name, count, seed)
    paths = [f"data/{name}.csv" for name in SITES]
    record_run(paths[:2])
    record_outcomes()
    record_site(paths)
    record_private(paths[:2])
    record_default(paths)

    # Pages and plots are large, and are drawn again from the rest.
    for path in [Path("scratch"), *Path().rglob("plots"), *Path().rglob("tables")]:
        shutil.rmtree(path, ignore_errors=True)
    for path in [*Path().rglob("*.html"), *Path().rglob("lock"), *Path().rglob(".*.nucfl")]:
        path.unlink()
    for path in Path().rglob("config.toml"):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    with closing(sqlite3.connect("private/home/ledger.sqlite", isolation_level=None)) as ledger:
        for own, plain in ((f"{Path.cwd()}/", ""), (f"host {platform.node()} ", "host sample ")):
            change = "UPDATE places SET place = CAST(replace(CAST(place AS TEXT), ?, ?) AS BLOB)"
            ledger.execute(change, (own, plain))
        ledger.execute("VACUUM")


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
