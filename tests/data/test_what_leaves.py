"""Whatever [data] settings a server names, cells leave a site only as screened names."""

import dataclasses
import json
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

from nucfl.config.data import Data, ReadOptions
from nucfl.config.policy import SitePolicy
from nucfl.data import read_site
from nucfl.data.schema.merging import merge_schemas
from nucfl.data.simulation import read_simulated_data
from nucfl.data.splits import describe, split_site
from nucfl.deploy.join import _open_data, join
from nucfl.errors import FAULTS, Fault, InputError, NeedsSettingsError
from nucfl.study.config import load_config

# The columns whose values belong to one person. The headings give nothing away.
PRIVATE = ("first", "second", "third", "fourth", "fifth", "sixth")


def patients(rng, rows=40):
    def serials(pattern):
        return [pattern.format(n) for n in rng.choice(10**6, rows, replace=False) + 10**6]

    sparse = np.arange(rows) < 3
    return pd.DataFrame(
        {
            "first": serials("Kowalczyk-{}"),
            "second": serials("{}.25"),
            "third": np.resize(serials("k{}@example.org")[:4], rows),
            "fourth": np.where(np.arange(rows) < 6, serials("fell at home on day {} again"), "no"),
            "fifth": np.where(sparse, serials("{}.5"), ""),
            "sixth": np.where(sparse, serials("Rare{}"), ""),
            "age": rng.integers(30, 36, rows),
            "ward": rng.choice(["east", "west"], rows),
            "outcome": rng.choice(["ill", "well"], rows),
        }
    ).sample(frac=1, random_state=rng)


def hostile_settings(rng, frame):
    """Mostly workable, with names drawn from the headings and from one row's cells."""
    row = [str(cell) for cell in frame.iloc[rng.integers(len(frame))] if cell != ""]
    names = row if rng.random() < 0.3 else list(frame)
    label, *others = rng.permutation(names).tolist()
    if names is not row and rng.random() < 0.7:
        label, others = "outcome", [name for name in names if name != "outcome"]
    roles = rng.choice(["ignore", "categorical", "numeric", "missing"], 9, p=[0.7, 0.2, 0.02, 0.08])
    settings = {key: [n for n, r in zip(others, roles, strict=False) if r == key] for key in roles}
    if rng.random() < 0.3:
        settings["columns"] = names
    if rng.random() < 0.2:
        settings["limit"] = int(rng.integers(1, 8))
    extra, other = rng.choice(["group", "site_column", "codes", "classes", *[""] * 8]), others[0]
    if extra:
        settings[extra] = ["ill", "well"] if extra == "classes" else other
    if rng.random() < 0.1:
        settings["bounds"] = {other: [0, 1]}
    return ReadOptions(label=label, **settings)


@pytest.mark.slow
def test_no_cell_leaves_in_a_fault_and_no_private_cell_in_a_schema(tmp_path):
    rng, path, outcomes = np.random.default_rng(0), tmp_path / "site.csv", Counter()
    keys = {None, *(f"data.{key}" for key in ReadOptions.model_fields)}
    for _ in range(200):
        frame = patients(rng).sample(frac=1, axis=1, random_state=rng)
        options = hostile_settings(rng, frame)
        frame.to_csv(path, index=False, header=rng.random() < 0.8)
        try:
            schema = describe(split_site(read_site(path, options), "a", 0, 0.1, 0), min_rows=5)
        except InputError as error:
            code, key, columns, *rest = dataclasses.astuple(error.public)
            assert not any(rest)
            assert code in FAULTS
            assert key in keys
            assert set(columns) <= set(range(1, 10))
            outcomes[code] += 1
            continue
        outcomes["schema"] += 1
        assert {column.name for column in schema.columns} <= {
            name.lower().replace(" ", "_").replace("-", "_") for name in options.columns or frame
        }
        # The server knew the names that it sent.
        sent = json.dumps(schema.model_dump(exclude={"columns": {"__all__": {"name"}}})).lower()
        private = {cell.lower() for name in PRIVATE for cell in frame[name]} - {"", "no"}
        assert not [cell for cell in private if cell in sent]
    assert min(outcomes[kind] for kind in ("schema", "identifier", "missing-column")) >= 10


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("columns", [["first", "age", "outcome"], ["first", "ward", "outcome"]])
def test_a_class_named_as_the_label_makes_no_row_the_header(tmp_path, header, columns):
    frame = patients(np.random.default_rng(1))[columns]
    frame.to_csv(tmp_path / "a.csv", index=False, header=header)
    for settings in ({"categorical": ["absent"]}, {"ignore": list(frame["first"])}):
        with pytest.raises(NeedsSettingsError, match="in a row of data") as caught:
            read_site(tmp_path / "a.csv", ReadOptions(label="ill", **settings))
        assert caught.value.public == Fault("missing-column", "data.label")


@pytest.mark.parametrize(
    "header", ["0,1,2,3,4,label", "400.5,401,402,410,415,label", "a,b,1990,d,e,ill"]
)
def test_numbers_or_a_class_may_be_true_headings(tmp_path, header):
    rows = "".join(f"{n},1,2,3,4,{'ill' if n % 2 else 'well'}\n" for n in range(9))
    (tmp_path / "a.csv").write_text(f"{header}\n{rows}")
    assert len(read_site(tmp_path / "a.csv", ReadOptions(label=header.split(",")[-1]))) == 9


def test_too_few_values_send_no_moments_and_are_not_taken_for_gaps(tmp_path):
    def described(values, min_rows=0):
        frame = pd.DataFrame({"dose": values, "label": np.resize(["a", "b"], len(values))})
        frame.to_csv(tmp_path / "a.csv", index=False)
        rows = read_site(tmp_path / "a.csv", ReadOptions())
        return describe(split_site(rows, "a", 0, 0, 0), min_rows)

    few, many = described([7.5] * 4), described([1.5, 2.5, 3.5, 4.5, 5.5])
    for hidden in (few, described([7.5] * 4 + [None] * 30), described([7.5] * 19, min_rows=20)):
        assert (hidden.moments[0].mean, hidden.moments[0].squares) == (0, 0)
    schema = merge_schemas({"few": few, "many": many})
    assert (schema.moments[0].mean, schema.encoded_shape) == (3.5, (1,))
    with pytest.raises(InputError, match="too few values"):
        merge_schemas({"few": few})


def test_arrays_labelled_by_name_stop(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.eye(12), y=[f"Nowak {n}" for n in range(12)])
    with pytest.raises(NeedsSettingsError, match="labels that look like identifiers"):
        read_site(tmp_path / "a.npz", ReadOptions())
    assert len(read_site(tmp_path / "a.npz", ReadOptions(confirm=["label"])).classes) == 12


def save_column(path, name, values):
    labels = np.resize(["a", "b"], len(values))
    pd.DataFrame({name: values, "n": np.arange(len(values)) * 7 % 61 / 7, "label": labels}).to_csv(
        path, index=False
    )
    return path


@pytest.mark.parametrize("role", ["categorical", "label"])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("name", [f"Drug {n // 5}" for n in range(60)]),
        ("desk", ["a@example.org"] * 30 + ["b@example.org"] * 30),
        ("why", [f"seen by the nurse on day {n}" for n in range(4)] + ["no"] * 56),
    ],
)
def test_only_their_owner_lets_personal_looking_values_leave(tmp_path, role, name, values):
    path = save_column(tmp_path / "a.csv", name, values)
    settings = {"label": name} if role == "label" else {"categorical": [name]}
    with pytest.raises(NeedsSettingsError, match=f"{name} that look like.*--config") as caught:
        _open_data(path, None, False)(ReadOptions(**settings), None)
    assert caught.value.public == Fault("identifier", "data.ignore", (1,))
    assert (
        len(_open_data(path, ReadOptions(**settings), False)(ReadOptions(**settings), None)) == 60
    )
    [note] = read_simulated_data(Data(sites=[str(path)], **settings), seed=0).notes
    assert f"values of {name} leave the site" in note


@pytest.mark.parametrize(
    "values",
    [[f"K{n}" for n in range(25)] + ["I10", "E11"] * 20, ["Nowak", "Kowalski"] + [""] * 63],
)
def test_one_off_categories_bring_only_a_warning(tmp_path, caplog, values):
    rows = read_site(save_column(tmp_path / "a.csv", "extra", values), ReadOptions())
    [column, _] = describe(split_site(rows, "a", 0, 0.1, 0)).columns
    assert column.categories == sorted({value.lower() for value in values} - {""})
    assert "values of extra leave the site" in caplog.text


def test_a_site_with_a_budget_takes_any_group_but_one_that_its_operator_ruled_out(
    tmp_path, monkeypatch
):
    path = tmp_path / "rows.csv"
    path.write_text("ward,age,label\n" + "".join(f"{i % 2},{i % 7},{i % 3}\n" for i in range(60)))

    def start(**policy):
        site = Mock(side_effect=KeyboardInterrupt)
        monkeypatch.setattr("nucfl.client.site.Site", site)
        with pytest.raises(KeyboardInterrupt):
            join(
                Mock(home=tmp_path),
                path,
                tmp_path / "state",
                tmp_path / "out",
                policy=SitePolicy(**policy),
                masker=Mock(pinned=None),
            )
        return site.call_args.args[2]

    config = load_config({"data.group": "ward", "privacy.epsilon": 1})
    assert start().admit(config) and start(epsilon=1).admit(config)
    with pytest.raises(InputError, match=r"data\.group is 'ward', but this site's operator"):
        start(epsilon=1, pinned={"data.group": None}).admit(config)
