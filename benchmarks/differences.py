"""The time and disk that the guard on differences takes, as a site's studies add up.

Before each study one more patient withdraws from a table of 100,000 rows and 20 columns.
Run: python benchmarks/differences.py [STUDIES]
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from nucfl.client.rows import divide
from nucfl.config.policy import SitePolicy, plan_settings
from nucfl.data import read_site
from nucfl.privacy.differences import Differences
from nucfl.protocol.messages import Plan
from nucfl.study.config import load_config

ROWS, COLUMNS = 100_000, 20


def main(folder, studies):
    os.environ["NUCFL_HOME"] = str(folder)
    rng, config = np.random.default_rng(0), load_config()
    table = pd.DataFrame(rng.normal(size=(ROWS, COLUMNS)).round(2)).add_prefix("x")
    table.assign(label=rng.integers(2, size=ROWS)).to_csv(folder / "site.csv", index=False)
    rows = read_site(folder / "site.csv", config.read_options())
    for number in range(studies + 1):
        data = divide(rows.take(np.arange(number, ROWS)), "site", config)
        plan = Plan(experiment=f"{number:x}", settings=plan_settings(config, False))
        start = time.process_time()
        kept = Differences(SitePolicy()).divide(data, plan)
        took = time.process_time() - start
        left_out = ROWS - number - sum(map(len, (kept.train, kept.holdout, kept.test)))
        size = sum(path.stat().st_size for path in folder.glob("differences/*")) / 1e6
        print(f"after {number} studies: {took:.1f} s, {left_out} left out, {size:.0f} MB in all")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), int(sys.argv[1]) if len(sys.argv) > 1 else 20)
