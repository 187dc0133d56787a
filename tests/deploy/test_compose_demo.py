"""What docker-compose.yml prepares for its sites."""

import runpy
from pathlib import Path

from nucfl.config.data import ReadOptions
from nucfl.data import read_site
from nucfl.study.config import load_config

prepare = runpy.run_path(str(Path(__file__).parents[2] / "deploy/demo.py"))["main"]


def test_the_demo_gives_each_digit_to_one_site_and_writes_a_valid_experiment(tmp_path):
    prepare(tmp_path)
    sites = [read_site(tmp_path / f"data/{site}/site.npz", ReadOptions()) for site in "abc"]
    assert sum(map(len, sites)) == 1797 and min(map(len, sites)) > 400
    assert load_config(tmp_path / "config/experiment.toml").strategy.name == "scaffold"


def test_the_demo_leaves_a_users_own_files_alone(tmp_path):
    own = [tmp_path / "data/a/ward.csv", tmp_path / "config/experiment.toml"]
    for path in own:
        path.parent.mkdir(parents=True)
        path.write_text("mine")
    prepare(tmp_path)
    assert {path: path.read_text() for path in tmp_path.rglob("*.*")} == dict.fromkeys(own, "mine")
