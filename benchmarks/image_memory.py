"""The private memory of a run and of `predict`, as one site's images grow tenfold. Linux only.

Usage: python benchmarks/image_memory.py FOLDER [run | predict]

It writes 50,000 JPEGs of 224 pixels and their cache, about 8 GB, in FOLDER. Private memory is the
peak of RssAnon, which leaves out files that the system can drop from memory at will.
"""

import os
import re
import shutil
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

COUNTS = (5_000, 50_000)


def small(shape, classes):
    """Next to no arithmetic, since the question is about reading."""
    return nn.Sequential(nn.MaxPool2d(1, 28), nn.Flatten(), nn.Linear(shape[0] * 64, classes))


def write_images(folder):
    rng, lines = np.random.default_rng(0), ["file,label"]
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for row in range(max(COUNTS)):
        name, coarse = f"images/{row}.jpg", rng.integers(0, 200, (4, 4, 3), np.uint8)
        if not (folder / name).exists():
            picture = Image.fromarray(coarse + np.uint8(20 * (row % 2)))
            picture.resize((224, 224), Image.Resampling.NEAREST).save(folder / name)
        lines.append(f"{name},{row % 2}")
    for count in COUNTS:
        (folder / f"{count}.csv").write_text("\n".join(lines[: count + 1]))


def peak_megabytes(folder, *arguments):
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = {**os.environ, "NUCFL_CACHE": str(folder / "cache"), "PYTHONPATH": path}
    command = [sys.executable, "-m", "nucfl", *map(str, arguments)]
    process, peak = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        if found := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak = max(peak, int(found[1]))
        time.sleep(0.02)
    assert process.returncode == 0
    return peak / 1024


def main(folder, *commands):
    folder = Path(folder).absolute()
    write_images(folder)
    settings = ["data.image=file", "data.image_size=224", "model.name=image_memory:small"]
    settings += ["rounds=1", "training.epochs=1", "training.lr=0.001"]
    for command, count in product(commands or ("run", "predict"), COUNTS):
        manifest, run = folder / f"{count}.csv", folder / f"run-{count}"
        arguments = [run, manifest]
        if command == "run":
            for old in (run, folder / "cache"):
                shutil.rmtree(old, ignore_errors=True)
            arguments = [f"--set={setting}" for setting in (f"data.sites={manifest}", *settings)]
            arguments += ["--engine=inline", "--out", run]
        peak = peak_megabytes(folder, command, *arguments)
        print(f"{command}, {count:,} images: {peak:.0f} MiB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
