"""What a model learns of its training rows' values, and the rows that it then refers."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from wards import ward

import nucfl
from nucfl.cli.use import export
from nucfl.config.data import ReadOptions
from nucfl.data import read_site
from nucfl.data.schema.merging import merge_schemas
from nucfl.domain.estimate import estimate_ranges
from nucfl.domain.tails import Observed


def spoil(rows):
    rows = rows.drop(columns="outcome").astype(object)
    changes = [("age", -9), ("glucose", 6.1), ("temp", 98.6), ("smoker", "Y"), ("pulse", None)]
    changes += [("unit", None), ("bili", None), ("lactate", None)]
    for row, (name, value) in enumerate(changes):
        rows.loc[row, name] = value
    return rows


def test_each_kind_of_row_is_referred_with_its_column(hospitals):
    found = nucfl.load(hospitals).predict(spoil(ward(400, 21)))
    assert found.reason[:8].tolist() == [
        "outside the training range: age",
        "outside the training range: glucose",
        "outside the training range: temp",
        "unseen category: smoker",
        "missing, unlike in training: pulse",
        "missing, unlike in training: unit",
        "",
        "",
    ]
    assert set(found.decision[:6]) == {"refer"}


def test_ordinary_rows_are_hardly_ever_referred(hospitals):
    assert np.mean(np.array(nucfl.load(hospitals).reasons_to_refer(ward(5000, 22))) != "") < 0.005


def observe(table, path):
    table.assign(label=np.arange(len(table)) % 2).to_csv(path, index=False)
    rows = read_site(path, ReadOptions(confirm=["*"], group="none"))
    return Observed.of(rows, merge_schemas({"site": rows.describe()}))


def test_the_range_holds_what_many_training_rows_had(tmp_path):
    """Most pressures are cut to 100, so the low ones lie over six deviations from the mean."""
    pressure = np.minimum(np.random.default_rng(0).normal(135, 22, 20_000), 100).round()
    rows = observe(pd.DataFrame({"pressure": pressure}), tmp_path / "t.csv")
    low, high = estimate_ranges(rows.schema, rows.count_tails(5), 10)["pressure"]
    assert (pressure < pressure.mean() - 6 * pressure.std()).sum() > 100
    assert low > 0 and (pressure < low).sum() < 10 and 100 <= high < 150


def test_no_count_shows_the_few_people_who_lie_furthest_out(tmp_path):
    rows = observe(ward(300, 23)[["age", "glucose"]], tmp_path / "t.csv")
    raw = rows.raw.copy()
    raw[raw[:, 1].argsort()[-4:], 1] *= 5
    raw[raw[:, 0].argsort()[:4], 0] = 1
    changed = Observed(rows.schema, raw, {}, None)
    assert np.array_equal(changed.count_tails(5), rows.count_tails(5))
    assert not (rows.count_tails(5) % 5).any()
    raw[:4, 0] = np.nan
    assert not changed.count_gaps(5)["lacking"].any()


@pytest.mark.slow
@pytest.mark.parametrize("site", [None, "north"])
def test_the_onnx_graph_decides_as_predict_does(tmp_path, site):
    def draw(count, seed):
        """float32 cannot tell these codes apart."""
        codes = np.random.default_rng(seed).choice([20_000_001, 20_000_002, 20_000_003], count)
        return ward(count, seed).assign(code=codes)

    study = {"data.label": "outcome", "data.holdout": 0.4, "data.categorical": ["code"]}
    study |= {"model.name": "regression", "decision.max_error": 0.4, "decision.coverage": 0.6}
    tables = {"north": draw(2000, 1), "south": draw(2000, 2)}
    nucfl.run(study | {"decision.threshold": 0.3}, tmp_path / "run", "inline", data=tables)
    export(tmp_path / "run", tmp_path / "model.onnx", site)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    facts = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}

    def encode(value, codes):
        if pd.isna(value):
            return np.nan
        return codes.get(str(value).lower(), np.inf) if codes else value

    rows = spoil(draw(500, 3))
    x = [[encode(v, c["codes"]) for v in rows[c["name"]]] for c in facts["columns"]]
    names = ["probabilities", "refer", "accept", "set", "flagged"]
    probs, refer, accept, sets, flagged = session.run(names, {"input": np.float32(x).T})
    found = nucfl.load(tmp_path / "run", site).predict(rows)
    assert probs == pytest.approx(found[["p_0", "p_1"]].to_numpy(), abs=1e-5)
    assert np.where(refer, "refer", np.where(accept, "accept", "")).tolist() == [*found.decision]
    assert ["|".join(np.array(["0", "1"])[row]) for row in sets] == found["set"].tolist()
    assert flagged.tolist() == (found.flagged == "yes").tolist()
    assert accept.any() and refer[:6].all()
    assert set(found.decision[found["set"] == ""]) == {"refer"}
