"""What a user waits for, through the public API. Rounds can be timed at another commit too."""

import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]


@contextmanager
def checkouts(commit):
    """Yield two folders that hold the package: that of `commit`, and this one."""
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "nucfl.tar")
        subprocess.run(["git", "archive", "-o", archive, commit, "nucfl"], cwd=ROOT, check=True)
        shutil.unpack_archive(archive, folder)
        for root in (Path(folder), ROOT):
            compileall.compile_dir(root / "nucfl", quiet=1)
        yield Path(folder), ROOT


def _python(checkout, *arguments):
    path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": path},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def default_run_seconds():
    started = time.monotonic()
    _python(ROOT, "-m", "nucfl", "run")
    return time.monotonic() - started


def round_seconds(checkout, config):
    """Return the median round after the first, on Ray."""
    script = f"import nucfl; nucfl.run({config}, 'run', 'ray'); "
    script += "print(open('run/rounds.jsonl').read(), end='')"
    lines = _python(checkout, "-c", script).splitlines()
    return statistics.median(json.loads(line)["seconds"] for line in lines[1:])


def one_row_seconds():
    return float(_python(ROOT, __file__))


def _time_one_row():
    """Use a table of ten numbers and three categories, as a patient's record might have."""
    import numpy as np
    import pandas as pd

    import nucfl

    rng = np.random.default_rng(0)
    table = pd.DataFrame({f"test{i}": rng.normal(50, 10, 400).round(1) for i in range(10)})
    for name in ("ward", "route", "season"):
        table[name] = rng.choice(["north", "south", "east"], 400)
    is_ill = table["test0"] + rng.normal(0, 5, 400) > 50
    table.assign(label=np.where(is_ill, "ill", "well")).to_csv("t.csv", index=False)
    config = {"rounds": 1, "data": {"source": "t.csv", "clients": 2, "partition": "iid"}}
    model, row = nucfl.load(nucfl.run(config, "run", "inline")["out"]), table.iloc[:1]
    print(statistics.median(timeit.repeat(lambda: model.predict_proba(row), number=1, repeat=41)))


if __name__ == "__main__":
    _time_one_row()
