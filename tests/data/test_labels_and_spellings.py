"""Labels that are no classes, and spellings that are answers of their own."""

import tomllib

import numpy as np
import pandas as pd
import pytest
from findings_rig import pasted, read_frame, refusal, table

import nucfl
from nucfl.config.data import ReadOptions
from nucfl.data import read
from nucfl.data.memory import InMemory
from nucfl.errors import InputError

N = 600
OUTCOMES = {
    "stay": lambda frame, rng: 1 + rng.negative_binomial(1.5, 0.12, len(frame)),
    "cost": lambda frame, rng: rng.lognormal(9, 1, len(frame)).round(),
    "cents": lambda frame, rng: rng.lognormal(9, 1, len(frame)).round(2),
    "pressure": lambda frame, rng: rng.normal(130, 10, len(frame)).round(),
    "rank": lambda frame, rng: (frame.age + rng.normal(0, 9, len(frame))).rank() * 39 // len(frame),
}


@pytest.mark.parametrize("kind", OUTCOMES)
def test_a_continuous_outcome_stops_in_those_words_and_can_be_cut(kind):
    frame = table(N)
    frame["label"] = OUTCOMES[kind](frame, np.random.default_rng(1))
    message = str(refusal(frame))
    assert "continuous outcome" in message and "identifier" not in message
    cut = tomllib.loads(message.partition("as in: ")[2].splitlines()[0])
    rows = read_frame(frame, **cut)
    assert rows.classes == ["high", "low"] and abs(rows.y.mean() - 0.5) < 0.06
    with pytest.raises(InputError, match="continuous outcome"):
        read(InMemory((frame.iloc[:, :3].to_numpy(), frame.label.to_numpy())), ReadOptions())


def test_a_heading_tells_a_short_count_and_confirming_it_keeps_the_classes():
    frame = table(N).drop(columns="label").assign(days=np.arange(N) % 14 + 1)
    assert "continuous outcome" in str(refusal(frame, label="days"))
    assert len(read_frame(frame, label="days", confirm=["days"]).classes) == 14


def test_a_short_count_is_known_by_its_hump_and_a_total_by_its_inputs():
    frame = table(N)
    total = (frame.glucose.rank() * 15 // (N + 1)).astype(int)
    for label in (np.random.default_rng(0).poisson(5, N) + 1, total):
        assert "continuous outcome" in str(refusal(frame.assign(label=label)))


@pytest.mark.parametrize(
    ("labels", "renamed"),
    [
        (["yes", "no", "y", "n"], {"y": "yes", "n": "no"}),
        (["yes", "no", "TRUE"], {"yes": "TRUE"}),
        (["benign", "malignant", "M"], {"M": "malignant"}),
    ],
)
def test_two_words_for_one_label_stop_and_are_mapped(labels, renamed):
    frame = table(N).assign(label=np.resize(labels, N))
    assert pasted(refusal(frame)) == {"label_map": renamed}
    assert len(read_frame(frame, label_map=renamed).classes) == 2


@pytest.mark.parametrize(
    "labels", [[0, 1, 9], [1, 2, 3, 99], [0, 1] * 5 + [-1], ["alive", "dead", "Unknown"]]
)
def test_a_label_that_means_no_outcome_stops_until_it_is_mapped_or_listed(labels):
    frame, names = table(N).assign(label=np.resize(labels, N)), sorted({*map(str, labels)})
    assert f"mean no outcome: {labels[-1]}." in str(error := refusal(frame))
    assert "[data]\n" not in str(error)
    assert len(read_frame(frame, classes=names).classes) == len(names)
    mapped = read_frame(frame, label_map={str(labels[-1]): str(labels[0])})
    assert len(mapped.classes) == len(names) - 1


@pytest.mark.parametrize(
    "labels",
    [range(5), range(10), [-1, 0, 1], [3, 5, 9], ["A", "AB", "B"], ["I", "II", "III"], [*"NSVFQ"]],
)
def test_grades_and_short_names_are_classes(labels):
    assert len(read_frame(table(N).assign(label=np.resize(labels, N))).classes) == len(labels)


@pytest.mark.parametrize("keys", [{}, {"categorical": ["vessels"]}])
def test_none_in_a_count_that_lacks_zero_stops_and_is_mapped(keys):
    frame = table(N).assign(vessels=np.resize(["None", "1", "2", "3"], N))
    lines = pasted(refusal(frame, **keys))
    assert read_frame(frame, **keys, **lines).x[:4, -1].tolist() == [0, 1, 2, 3]
    # A file that writes None among measurements means a missing value by it.
    frame["bmi"] = ["None", *map(str, frame.bmi[1:])]
    assert np.isnan(read_frame(frame, **keys).x).sum() == 1 + N / 4


def test_a_cost_in_more_rows_than_can_be_classes_is_no_identifier():
    frame = table(21_000).assign(label=np.arange(21_000) * 1.25)
    assert "continuous outcome" in str(refusal(frame))
    assert "identifier" in str(refusal(frame.assign(label=np.arange(21_000))))


@pytest.mark.parametrize("seed", range(3))
def test_many_honest_classes_pass(seed):
    rng = np.random.default_rng(seed)
    long_tail = np.repeat(np.arange(100), np.geomspace(100, 3, 100).astype(int))
    skewed = rng.choice(100, N, p=rng.dirichlet([0.3] * 100))
    codes = rng.choice(rng.choice(900, 30) + 100, N)
    for y in (np.arange(N) % 100, long_tail, skewed, codes, np.arange(N) % 5):
        x = rng.normal(size=(1000, 8))[y] + rng.normal(size=(len(y), 8))
        assert len(read(InMemory((x, y)), ReadOptions()).classes) == len(set(y))


@pytest.mark.parametrize(
    "labels",
    [
        ["Effusion", "Mass", "Effusion|Mass", "No Finding"],
        ["Effusion", "Mass", "Mass; Effusion"],
        ["a, b", "b, c", "a, b, c"],
        ["['Mass']", "['Effusion']", "['Effusion', 'Mass']", "[]"],
        ["1", "2", "1,2", "1,2,3", "3"],
        ["4", "17", "4 17"],
    ],
)
def test_several_findings_in_a_cell_stop_with_that_cause(labels):
    frame = table(N).assign(label=np.resize(labels, N))
    assert "several findings" in str(error := refusal(frame))
    assert "data.label_separator" in str(error)
    with pytest.raises(InputError, match="several findings"):
        read(InMemory((frame.iloc[:, :3].to_numpy(), np.resize(labels, N))), ReadOptions())


def test_a_matrix_of_several_findings_is_not_told_to_keep_only_the_first():
    with pytest.raises(InputError, match=r"Several findings[^(]*$"):
        read(InMemory((np.eye(3), np.array([[1, 1], [0, 1], [1, 0]]))), ReadOptions())


@pytest.mark.parametrize(
    "labels",
    [
        ["Duct carcinoma, NOS", "Lobular carcinoma, NOS", "Normal"],
        ["left, mild", "left, severe", "right, mild", "right, severe", "none"],
        ["SK", "tPA", "SK+tPA"],
    ],
)
def test_a_class_may_have_a_comma_in_its_name(labels):
    assert len(read_frame(table(N).assign(label=np.resize(labels, N))).classes) == len(labels)


@pytest.mark.parametrize("values", [["AA", "Aa", "aa"], ["C", "c", "E"], ["AaBb", "AABb", "aabb"]])
def test_values_that_differ_only_by_case_stop_until_they_are_listed(values):
    frame = table(N).assign(gene=np.resize(values, N))
    assert len(np.unique(read_frame(frame, **pasted(refusal(frame))).x[:, -1])) == 3
    assert len(np.unique(read_frame(frame, confirm=["gene"]).x[:, -1])) < 3
    labelled = table(N).assign(label=np.resize(values, N))
    assert sorted(read_frame(labelled, **pasted(refusal(labelled))).classes) == sorted(values)


@pytest.mark.parametrize(
    ("values", "distinct"),
    [
        (["Yes", "yes", "NO", "No", "no"], 2),
        (["M", "m", "F"], 2),
        (["A", "a", "B", "b", "AB", "ab", "O"], 4),
        (["II", "ii", "IIa", "IIA", "I"], 3),
        (["AA"] * 300 + ["Aa"], 1),
    ],
)
def test_a_careless_case_is_still_one_value(values, distinct):
    assert len(np.unique(read_frame(table(N).assign(a=np.resize(values, N))).x[:, -1])) == distinct


def test_labels_of_arrays_that_differ_carelessly_are_offered_a_map():
    rows = InMemory((table(N).to_numpy()[:, :3], np.resize(["Yes", "Yes", "yes", "no"], N)))
    with pytest.raises(InputError, match="differ only in spelling") as error:
        read(rows, ReadOptions())
    assert read(rows, ReadOptions(**pasted(error.value))).classes == ["no", "Yes"]


@pytest.mark.parametrize("values", [["EU", "AS", "NA"], ["yes", "no", "N/A", ""]])
def test_na_that_seems_an_answer_stops_until_it_is_listed(values):
    frame = table(N).assign(answer=np.resize(values, N))
    assert len(set(read_frame(frame, **pasted(refusal(frame))).x[:3, -1]) & {0, 1, 2}) == 3
    assert np.isnan(read_frame(frame, confirm=["answer"]).x[2, -1])


@pytest.mark.parametrize("values", [["yes", "no", "NA"], ["AA", "AG", "GG", "NA"]])
def test_other_na_is_missing(values):
    assert np.isnan(read_frame(table(N).assign(a=np.resize(values, N))).x).sum() == N / len(values)


def test_na_is_missing_in_a_file_that_writes_it_among_numbers(tmp_path):
    frame = table(N).assign(state=np.resize(["NY", "TX", None], N))
    frame.loc[0, "age"] = None
    frame.to_csv(tmp_path / "a.csv", index=False, na_rep="NA")
    assert np.isnan(read(tmp_path / "a.csv", ReadOptions()).x).sum() == 1 + N / 3


def test_a_run_of_an_earlier_release_keeps_its_reading_of_a_list():
    frame = table(N).assign(gene=np.resize(["AA", "Aa", "aa"], N))
    rows = read_frame(frame, categories={"gene": ["AA", "Aa", "aa"]}, confirm=["*"])
    assert rows.columns[-1].categories == ["aa"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"categories": {"gene": ["AA", "Aa", "aa"], "region": ["EU", "NA"]}},
        {
            "map": {
                "gene": {"values": {"AA": "both", "Aa": "one", "aa": "neither"}},
                "region": {"values": {"NA": "America"}},
            }
        },
    ],
)
def test_what_is_kept_apart_stays_so_in_prediction(tmp_path, keys):
    rng = np.random.default_rng(0)
    gene, region = rng.choice(["AA", "Aa", "aa"], 2000), rng.choice(["EU", "NA"], 2000)
    risk = 0.15 + 0.45 * (gene == "Aa") + 0.25 * (region == "NA")
    frame = table(2000).assign(gene=gene, region=region, label=rng.random(2000) < risk)
    config = {"data": keys | {"clients": 2, "partition": "iid"}, "model": {"name": "regression"}}
    nucfl.run(config, data=frame, out=tmp_path / "run")
    model = nucfl.load(tmp_path / "run")
    new = frame.drop(columns="label")
    risks = model.predict_proba(new)[:, 1]
    assert np.abs(risks - risk).mean() < 0.05
    # A few rows take a faster path.
    known = new[new.region == "EU"][:20]
    np.testing.assert_allclose(model.predict_proba(known)[:, 1], risks[known.index], atol=1e-6)
    unknown = pd.concat([known[:1].assign(gene=name) for name in ("aA", None)])
    if "categories" in keys:
        assert len(set(model.predict_proba(unknown)[:, 1])) == 1
