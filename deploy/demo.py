"""Give the docker-compose federation an experiment and data, where it has none of its own."""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

SITES = ("a", "b", "c")
EXPERIMENT = """\
rounds = 20

[strategy]
name = "scaffold"
timeout = 120
"""


def write_digits(folders: list[Path]) -> None:
    """Each digit mostly at one site, as if the sites saw different patients."""
    digits = load_digits()
    rng = np.random.default_rng(0)
    at_home = rng.random(len(digits.target)) < 0.6
    site = np.where(
        at_home, digits.target % len(folders), rng.integers(len(folders), size=len(at_home))
    )
    for index, folder in enumerate(folders):
        np.savez(folder / "site.npz", x=digits.data[site == index], y=digits.target[site == index])


def main(root: Path) -> None:
    data = [root / "data" / site for site in SITES]
    homes = [root / "homes" / site for site in SITES]
    caches = [root / "caches" / name for name in (*SITES, "server")]
    for folder in (*data, *homes, *caches, root / "config", root / "runs"):
        folder.mkdir(parents=True, exist_ok=True)
    if not any(file for folder in data for file in folder.iterdir()):
        write_digits(data)
    if not (config := root / "config/experiment.toml").exists():
        config.write_text(EXPERIMENT)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
