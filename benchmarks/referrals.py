"""How many ordinary rows a model cannot judge, and how many spoilt ones, on six clinical tables.

Usage: python benchmarks/referrals.py DATA_FOLDER [SEED] [TABLE...]

The folder is that of tables.py, with multi-site/warfarin.csv.gz too. The model learns its domain
from 70% of the patients, and the others are the new rows. A spoilt row has one cell changed, in
each column in turn. "Moments" is the rule of a model whose sites share no statistics.
"""

import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from tables import covid, gusto, heart, ist, support2

import nucfl
from nucfl.data.reading import read
from nucfl.domain.moments import infer_domain, is_flag
from nucfl.engines.launch import Simulation, launch
from nucfl.study.config import load_config
from nucfl.use.predict.guard import Guard
from nucfl.use.predict.referrals import refer_rows

# Neither rule reads the weights, so any will do.
QUICK = {"rounds": 1, "model.name": "linear", "training.epochs": 1, "training.batch_size": 512}
SPOILT = {"-9": lambda x: -9.0, "/ 18": lambda x: x / 18, "* 12": lambda x: x * 12}


def warfarin(folder):
    table = pd.read_csv(folder / "multi-site/warfarin.csv.gz", dtype={"simvastatin": str})
    table = table.query("stable == 1").assign(high=lambda rows: 1 * (rows.dose_mg_week > 35))
    table["simvastatin"] = table.simvastatin.replace({"NO": "0", "YES": "1"}).astype(float)
    keys = {"label": "high", "site_column": "site", "confirm": ["*"]}
    return table.drop(columns=["stable", "dose_mg_week"]), keys


def gusto_capped(folder):
    """A published model's inputs, in which most blood pressures are cut to 100."""
    table, keys = gusto(folder)
    table = table[["age", "miloc", "pmi", "Killip", "sysbp", "pulse", "regl", "day30"]]
    return table.assign(sysbp=table.sysbp.clip(upper=100)), keys | {"confirm": ["sysbp"]}


def measure(model, guard, new):
    """The share of rows that are referred, their commonest reasons, and the share of each fault."""
    schema = model.card.data_schema

    def find_reasons(rows):
        return np.array(refer_rows(read(rows, model.card.reading, schema), guard).reasons)

    reasons = find_reasons(new)
    sample, caught = new[reasons == ""][:200], {}
    names = {str(name).lower(): name for name in new}
    for column, moments in zip(schema.columns, schema.moments, strict=True):
        name = names[column.name]
        is_number = column.kind == "number" and moments.varies and not is_flag(moments)
        changes = SPOILT if is_number else {"unseen": lambda x: "?!"} if column.categories else {}
        for fault, change in (changes | {"empty": lambda x: None}).items():
            if len(rows := sample[sample[name].notna() & (sample[name] != 0)]):
                found = find_reasons(rows.assign(**{name: change(rows[name])})) != ""
                caught.setdefault(fault, []).append(found.mean())
    shares = [f"{np.mean(caught[key]):.0%}" for key in (*SPOILT, "unseen", "empty")]
    return f"{np.mean(reasons != ''):.2%}", shares, Counter(filter(None, reasons.tolist()))


def main(folder, seed="0", *names):
    logging.disable(logging.WARNING)
    readers = (heart, ist, gusto, gusto_capped, support2, covid, warfarin)
    readers = {each.__name__: each for each in readers}
    print("| Table | Rule | New rows | Referred | -9 | / 18 | * 12 | Unseen | Empty | Reasons |")
    for name in names or readers:
        table, keys = readers[name](Path(folder))
        people = pd.factorize(table[keys["group"]])[0] if "group" in keys else np.arange(len(table))
        is_new = np.random.default_rng(int(seed)).random(len(table))[people] < 0.3
        with tempfile.TemporaryDirectory() as work:
            table[~is_new].to_csv(path := Path(work, "table.csv"), index=False)
            config = load_config(QUICK | {"data": {"source": str(path), "test": 0, **keys}})
            launch(config, Simulation("inline"), Path(work, "run"), False, with_report=False)
            model = nucfl.load(Path(work, "run"))
        schema, new = model.card.data_schema, table[is_new].drop(columns=keys["label"])
        for rule, guard in {
            "Tails": model.guard,
            "Moments": Guard(schema, infer_domain(schema)),
        }.items():
            referred, caught, reasons = measure(model, guard, new)
            cells = name, rule, len(new), referred, *caught, reasons.most_common(4)
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
