"""CPU time and peak memory of reading one table in each format, each in a new process."""

import subprocess
import sys
import tempfile
from pathlib import Path

WRITE = """
import sys, numpy as np, pandas as pd
path, rows, columns, rng = sys.argv[1], *map(int, sys.argv[2:]), np.random.default_rng(0)
x = rng.normal(50, 20, (rows, columns - 4)).round(3)
frame = pd.DataFrame(np.where(rng.random(x.shape) < 0.05, np.nan, x)).add_prefix("number")
for name in ("ward", "sex", "insurer", "label"):
    frame[name] = rng.choice(["north", "south", "east"], rows)
getattr(frame, "to_" + path.rpartition(".")[2].replace("xlsx", "excel"))(path, index=False)
"""
READ = """
import pathlib, resource, sys, time
from nucfl.config.data import ReadOptions
from nucfl.data import read_site
start = time.process_time()
read_site(pathlib.Path(sys.argv[1]), ReadOptions()).describe()
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(f"{time.process_time() - start:.1f} s | {peak:.0f} MiB |")
"""
CASES = [
    ("csv", 10**5, 14),
    ("csv", 10**6, 14),
    ("parquet", 10**6, 14),
    ("xlsx", 10**5, 14),
    ("csv", 60, 5000),
]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for suffix, rows, columns in CASES:
            path = Path(folder, f"table.{suffix}")
            subprocess.run([sys.executable, "-c", WRITE, path, str(rows), str(columns)], check=True)
            size = path.stat().st_size / 2**20
            print(f"| {suffix} | {rows:,} | {columns:,} | {size:.0f} MiB | ", end="", flush=True)
            subprocess.run([sys.executable, "-c", READ, path], check=True)
