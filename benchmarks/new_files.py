"""How often a new file stops `predict`: honest files, which should not, and shifted ones.

Usage: python benchmarks/new_files.py DATA_FOLDER [SEED] [TABLE...]

The folder is that of tables.py, with warfarin.csv.gz in multi-site/ too. No model is trained: the
sites' schemas and profiles are summed under the default floor, as a run sums them.
"""

import logging
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from tables import covid, gusto, heart, ist, support2

from nucfl.agreement.profile import Sample, publish_profile
from nucfl.client.rows import divide
from nucfl.data.reading import read
from nucfl.data.schema.floors import coarsen
from nucfl.data.schema.merging import align_moments, merge_schemas
from nucfl.data.simulation import read_simulated_data
from nucfl.data.splits import describe
from nucfl.drift.federation import list_sparse
from nucfl.drift.moves import compare_inputs
from nucfl.drift.reference import describe_site
from nucfl.drift.stop import find_shifts
from nucfl.study.config import load_config

FLOOR, SIZES, TRIALS = 5, (30, 100, 1000), 10
AGES = {"age", "AGE"}
SEXES = {"sex", "SEX", "gender"}
LABORATORY = ["scoma", "wblc", "pafi", "alb", "bili", "crea"]


def warfarin(folder):
    table = pd.read_csv(folder / "multi-site/warfarin.csv.gz", low_memory=False).query(
        "stable == 1"
    )
    table = table.assign(high=(table.dose_mg_week > 35) * 1)
    table = table.drop(columns=["dose_mg_week", "stable", "simvastatin"])
    return table, {"label": "high", "site_column": "site", "confirm": ["*"]}


def scaled(column, factor, offset=0):
    return lambda t: t.assign(**{column: t[column] * factor + offset}), [column]


def coded(column, code, share):
    return lambda t: t.assign(**{column: t[column].mask(np.arange(len(t)) % share == 0, code)}), [
        column
    ]


def swapped(first, second):
    return lambda t: t.rename(columns={first: second, second: first}), [first, second]


SHIFTS = {
    "support2": {
        "Glucose in mmol/L": scaled("glucose", 1 / 18),
        "PaO2/FiO2 in kPa": scaled("pafi", 1 / 7.5),
        "Bilirubin in µmol/L": scaled("bili", 17.1),
        "Creatinine in µmol/L": scaled("crea", 88.4),
        "Temperature in °F": scaled("temp", 1.8, 32),
        "Age in months": scaled("age", 12),
        "Blood pressure in kPa": scaled("meanbp", 1 / 7.5),
        "Urea in mmol/L": scaled("bun", 1 / 2.8),
        "Sex as M and F": (lambda t: t.assign(sex=t.sex.str[0].str.upper()), ["sex"]),
        "A flag as 1 and 2": scaled("diabetes", 1, 1),
        "Age -9 in a fifth": coded("age", -9, 5),
        "Sodium 999 in a tenth": coded("sod", 999, 10),
        "Six columns empty": (lambda t: t.assign(**dict.fromkeys(LABORATORY, np.nan)), LABORATORY),
        "Heart and breathing rates swapped": swapped("hrt", "resp"),
    },
    "gusto": {
        "Weight in pounds": scaled("weight", 2.2046),
        "Pressure and pulse swapped": swapped("sysbp", "pulse"),
        "Age and weight swapped": swapped("age", "weight"),
    },
}


def federate(splits):
    """The schema and the reference of a model of these sites."""
    described = {name: describe(site, FLOOR, simulated=True) for name, site in splits.items()}
    schema = merge_schemas({"all": coarsen(merge_schemas(described))})
    profiles = (Sample.of(site.train, schema).summarise(FLOOR) for site in splits.values())
    sparse = {
        name
        for own in described.values()
        for name in list_sparse(schema.input_names, align_moments(schema, own, 0), own.rows)
    }
    histograms = sum(profile["histograms"] for profile in profiles)
    examples = [len(site.train) for site in splits.values()]
    return schema, publish_profile(schema, histograms, examples, sorted(sparse))


def list_parts(table, label, rows):
    """The rows of files that are sorted or filtered."""
    ties = np.random.default_rng(0).random(len(table))
    for column in (AGES | SEXES | {label}) & {*table}:
        order = np.lexsort([ties, pd.factorize(table[column], sort=True)[0]])
        for size in SIZES:
            yield f"lowest {size} by {column}", order[:size]
            yield f"highest {size} by {column}", order[-size:]
    x = np.nan_to_num((rows.x - np.nanmean(rows.x, 0)) / (np.nanstd(rows.x, 0) + 1e-9))
    y = pd.factorize(table[label], sort=True)[0]
    order = np.argsort(LogisticRegression().fit(x, y).decision_function(x))
    for size in SIZES:
        yield f"sickest {size}", order[-size:]


def measure(name, table, keys, seed, tally):
    rng, table = np.random.default_rng(seed), table.reset_index(drop=True)
    with tempfile.TemporaryDirectory() as work:
        table.to_csv(path := Path(work, "table.csv"), index=False)
        config = load_config({"seed": seed, "data": {"source": str(path), **keys}})
        sites = read_simulated_data(config.data, seed).sites
    splits = {site: divide(rows, site, config) for site, rows in sites.items()}
    options = config.read_options().model_copy(update={"confirm": []})
    schema, reference = federate(splits)
    rows, site_of = read(table, options, schema, keep="columns"), table[keys["site_column"]]

    def honest(kind, what, rows, reference, schema=schema):
        stops = find_shifts(rows, schema, reference, options)
        tally[kind].update(files=1, stops=bool(stops))
        for stop in stops:
            print(f"{kind}: {name}, {what}: {stop.message}")

    for what, places in list_parts(table, keys["label"], rows):
        honest("Sorted or filtered", what, rows.take(places), reference)
        honest("Sorted or filtered, moments alone", what, rows.take(places), None)
    for site, split in splits.items():
        places = np.flatnonzero(site_of.astype(str).str.lower() == site.lower())
        own = rows.take(places)
        honest("A member's file", site, own, reference)
        honest("A member's file, moments alone", site, own, None)
        other_schema, others = federate({s: each for s, each in splits.items() if s != site})
        unseen = read(table.iloc[places], options, other_schema, keep="columns")
        honest("A file of a site that was left out", site, unseen, others, other_schema)
        own_reference = describe_site([split.train], schema, is_published=True)
        for what, part in list_parts(table.iloc[places], keys["label"], own):
            honest(
                "Sorted or filtered, the site's own model",
                f"{site}, {what}",
                own.take(part),
                own_reference,
            )
        for part in (split.holdout, split.test):
            same = own.take([]).__class__(**vars(part.conform(schema)))
            moves = compare_inputs(same, schema, own_reference, options, 0.05)
            tally["Monitor: a site's unchanged rows"].update(files=1, stops=bool(moves.moved))
    for size in (*SIZES, len(rows)):
        moves = compare_inputs(
            rows.take(rng.permutation(len(rows))[:size]), schema, reference, options, 0.05
        )
        tally["Monitor: the federation's unchanged rows"].update(files=1, stops=bool(moves.moved))
        for move in moves.moved:
            print(f"Monitor: {name}, {size} rows: {move.cells}")
    for what, (change, columns) in SHIFTS.get(name, {}).items():
        shifted, found = read(change(table), options, schema, keep="columns"), []
        for known in (reference, None):
            for size in SIZES:
                files = (shifted.take(rng.permutation(len(table))[:size]) for _ in range(TRIALS))
                named = ({s.subject for s in find_shifts(f, schema, known, options)} for f in files)
                found.append(f"{sum(own == {*columns} for own in named)}")
        print(f"| {what} | {' | '.join(found)} |", flush=True)


def main(folder, seed="0", *names):
    logging.disable(logging.WARNING)
    readers = {read.__name__: read for read in (heart, ist, gusto, support2, covid, warfarin)}
    tally = defaultdict(Counter)
    print(f"Of {TRIALS} shifted files, those stopped at {SIZES} rows; then with moments alone.")
    for name in names or readers:
        measure(name, *readers[name](Path(folder)), int(seed), tally)
    for kind, counts in tally.items():
        print(f"| {kind} | {counts['files']} | {counts['stops']} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
