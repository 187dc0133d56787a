"""False and missed stops in the comparison of sites, on real tables.

Usage: python benchmarks/agreement.py DATA_FOLDER [FIRST_SEED] [SEEDS]

The folder is that of benchmarks/tables.py, with warfarin.csv.gz, tcga-brca.csv and birds.csv.gz in
multi-site/ too. Each table is compared as its real sites hold it, and cut into 10 sites at
Dirichlet 0.1. Then its labels are swapped at each site in turn, and some units are changed.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import tables

from nucfl.agreement.profile import Sample
from nucfl.agreement.reference import Verdict, judge_together
from nucfl.config.data import Data, ReadOptions
from nucfl.data import read
from nucfl.data.memory import InMemory
from nucfl.data.partitions import partition
from nucfl.data.splits import split_site

FLOOR = 5
UNITS = {"temp": (1.8, 32), "crea": (88.4, 0), "alb": (10, 0), "glucose": (1 / 18, 0)}
UNITS |= {"pafi": (1 / 7.5, 0), "bili": (17.1, 0), "bun": (1 / 2.8, 0)}


def warfarin(folder):
    table = pd.read_csv(folder / "multi-site/warfarin.csv.gz", dtype={"simvastatin": str})
    drug = table.simvastatin.map({"0": 0, "1": 1, "NO": 0, "YES": 1})
    table = table.assign(simvastatin=drug, high=table.pop("dose_mg_week") > 30)
    return table.drop(columns="dose_mg_week", errors="ignore"), {
        "label": "high",
        "site_column": "site",
    }


def tcga(folder):
    table = pd.read_csv(folder / "multi-site/tcga-brca.csv").drop(columns=["T", "split"])
    return table, {"label": "E", "site_column": "region"}


def birds(folder):
    table = pd.read_csv(folder / "multi-site/birds.csv.gz").drop(columns="split")
    *others, commonest = table.filter(like="has_").sum().sort_values().index
    return table.drop(columns=others), {"label": commonest, "site_column": "location"}


def compare(sites, seed):
    """The verdicts that are not empty, by site."""
    schema = next(iter(sites.values())).describe(list(sites.values()))
    splits = {name: split_site(rows, name, seed, 0.1, 0.2) for name, rows in sites.items()}
    seen = {name: Sample.of(own.train, schema).summarise(FLOOR) for name, own in splits.items()}
    whole = {name: Sample.of_all(rows, schema) for name, rows in sites.items()}
    verdicts = {}
    for name, verdict in judge_together(whole, seen)[1].items():
        if verdict != Verdict():
            places = (*verdict.differing, *verdict.constant, *verdict.zero)
            verdicts[name] = [schema.input_names[p] for p in places] + ["labels"] * bool(
                verdict.swapped
            )
    return verdicts


def convert(rows, column, factor, offset):
    x, place = np.array(rows.x), [own.name for own in rows.columns].index(column)
    x[:, place] = factor * x[:, place] + offset
    return replace(rows, x=x)


def main(folder, first="0", seeds="20"):
    chosen = range(int(first), int(first) + int(seeds))
    readers = tables.heart, tables.ist, tables.gusto, tables.support2, tables.covid
    for load in (*readers, warfarin, tcga, birds):
        table, keys = load(Path(folder))
        keys = {key: value for key, value in keys.items() if key != "map"}
        rows = read(InMemory(table), ReadOptions(**keys, confirm=["*"]))
        sites = partition(rows, Data(**keys), 0)
        print(f"{load.__name__}: as published, {compare(sites, chosen[0]) or 'no stop'}")
        skewed = [compare(partition(rows, Data(alpha=0.1), seed), seed) for seed in chosen]
        print(
            f"  Dirichlet 0.1: stops in {sum(map(bool, skewed))} of {len(chosen)} seeds",
            *filter(None, skewed),
        )
        found = [
            "labels" in compare({**sites, name: replace(own, y=1 - own.y)}, chosen[0]).get(name, [])
            for name, own in list(sites.items())[:6]
        ]
        print(f"  Swapped labels: found at {sum(found)} of {len(found)} sites", flush=True)
        if load is tables.support2:
            small = {name: own.limit(800, chosen[0]) for name, own in sites.items()}
            for column, change in UNITS.items():
                verdicts = compare({**small, "0": convert(small["0"], column, *change)}, chosen[0])
                print(f"  {column} in another unit at one site of 800 rows: {verdicts or 'missed'}")


if __name__ == "__main__":
    main(*sys.argv[1:])
