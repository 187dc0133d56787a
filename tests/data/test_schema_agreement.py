"""One schema and one encoding from the sites' descriptions, checked against pooled rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from sklearn.preprocessing import StandardScaler

from nucfl.config.data import ReadOptions
from nucfl.data import read_site
from nucfl.data.arrays import from_arrays
from nucfl.data.dictionary.comparison import agree, check_joining
from nucfl.data.dictionary.sites import check_server_file
from nucfl.data.schema.encoder import Encoder, augment
from nucfl.data.schema.merging import check_fits
from nucfl.data.schema.schema import Schema
from nucfl.data.splits import SiteData, describe, pool, split_site
from nucfl.errors import InputError


def agreed(**sites):
    return agree({name: dataset.describe() for name, dataset in sites.items()}, ReadOptions())[0]


def encoded(dataset, schema):
    return Encoder(schema)(dataset.tensors(schema)[0]).numpy()


def labelled(labels, classes=None, shape=(2,)):
    return from_arrays(np.zeros((len(labels), *shape)), np.array(labels), "rows", classes)


@pytest.fixture
def table(tmp_path):
    def read(text, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.csv"
        path.write_text(text.replace(" / ", "\n"))
        return read_site(path, ReadOptions(**options))

    return read


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.sets(st.integers(1, 59), max_size=6))
def test_scaling_equals_the_pooled_one_under_any_split(cuts):
    rng = np.random.default_rng(0)
    x = rng.normal([0, 1e6, 5], [1, 20, 0], (60, 3)).astype(np.float32)
    x[::7, 0] = np.nan
    whole = from_arrays(x, np.arange(60) % 2, "rows")
    parts = {f"s{n}": whole.take(r) for n, r in enumerate(np.split(np.arange(60), sorted(cuts)))}
    schema = agreed(**parts)
    assert schema == agreed(**dict(reversed(parts.items())))
    assert schema == Schema.model_validate_json(schema.model_dump_json())
    scaled = np.nan_to_num(StandardScaler().fit_transform(x.astype(np.float64)))
    expected = np.column_stack([scaled, np.isnan(x[:, 0])])
    np.testing.assert_allclose(encoded(whole, schema), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("shape", "axes"), [((6, 5, 3), (0, 3, 1, 2)), ((3, 6, 5), (0, 1, 2, 3)), ((6, 5), None)]
)
def test_images_are_scaled_by_channel(shape, axes):
    x = np.random.default_rng(0).integers(0, 256, (20, *shape), dtype=np.uint8)
    whole = from_arrays(x, np.arange(20) % 2, "rows")
    schema = agreed(a=whole.take(range(3)), b=whole.take(range(3, 20)))
    first = x[:, None] if axes is None else x.transpose(axes)
    mean, deviation = first.mean((0, 2, 3), keepdims=True), first.std((0, 2, 3), keepdims=True)
    np.testing.assert_allclose(encoded(whole, schema), (first - mean) / deviation, atol=1e-5)
    assert encoded(whole.take([]), schema).shape == (0, *schema.encoded_shape)


def test_held_out_rows_give_categories_but_no_scaling(table):
    rows = table("n,c,label / 0,x,a / 0,x,b / 2,x,a / 4,x,a / 4,x,b / 1000,y,a")
    description = describe(SiteData(rows.take(range(5)), rows.take([5]), rows.take([])))
    assert description.moments[0].mean == 2
    assert description.columns[1].categories == ["x", "y"]


def test_tables_are_matched_by_name(table):
    north = table("Age,Sex,Chol,label / 30,M,?,ill / 50,F,,well / 40,f,NA,well")
    south = table("label,CHOL,sex,age / WELL,200,x,60 / WELL,100,,20")
    schema = agreed(north=north, south=south)
    assert schema.classes == ["ill", "well"]
    assert [column.name for column in schema.columns] == ["age", "sex", "chol"]
    assert south.tensors(schema)[1].tolist() == [1, 1]
    age = 20 / np.std([30, 50, 40, 60, 20])
    # age, chol, sex = f, m, x, and chol's missing flag
    np.testing.assert_allclose(
        encoded(south, schema), [[age, 1, 0, 0, 1, 0], [-age, -1, 0, 0, 0, 0]]
    )
    np.testing.assert_allclose(encoded(north, schema)[2], [0, 0, 1, 0, 0, 1])
    # The model's input does not depend on whose column order the schema took.
    np.testing.assert_array_equal(encoded(north, schema), encoded(north, agreed(z=north, a=south)))


def test_pooling_unlike_tables_equals_one_file(table):
    north = table("c,n,label / x,1,a / y,2,a / x,3,a")
    south = table("n,c,label / 4,z,b / 5,y,A")
    whole = table("c,n,label / x,1,a / y,2,a / x,3,a / z,4,b / y,5,a")
    assert pool([north, south]).fingerprint() == whole.fingerprint()
    sites = [split_site(rows, "site", 0, 0, 0) for rows in (north, south)]
    parts = [pool([getattr(s, part) for s in sites]) for part in ("train", "holdout", "test")]
    assert describe(SiteData(*parts)).columns == list(whole.columns)


def test_class_lists():
    assert agreed(a=labelled([10, 2]), b=labelled([1])).classes == ["1", "2", "10"]
    assert agreed(a=labelled(["A", "a"]), b=labelled(["b"])).classes == ["A", "a", "b"]
    schema = agreed(a=labelled([0], ["dog", "cat"]), b=labelled(["Cat"]))
    assert schema.classes == ["dog", "cat"]
    assert labelled(["Cat"]).tensors(schema)[1].tolist() == [1]
    with pytest.raises(InputError, match="labels bird"):
        labelled(["bird"]).tensors(schema)


@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        (labelled([0, 1]), labelled([0, 1], shape=(3,)), "shape"),
        (labelled([0, 1]), labelled(["no", "yes"]), "label_map"),
        (labelled([0], ["x", "y"]), labelled([0], ["y", "x"]), "has the classes y, x"),
        (
            from_arrays(np.ones((2, 2, 2), np.uint8), np.arange(2), "bytes"),
            from_arrays(np.full((2, 2, 2), 0.5), np.arange(2), "fractions"),
            "pixels from 0 to 1|from 0 to 255",
        ),
    ],
)
def test_a_mismatch_names_the_odd_site(usual, odd, message):
    for attempt in (
        lambda: agreed(aberrant=odd, b=usual, c=usual),
        lambda: check_fits(agreed(b=usual), odd.describe(), "aberrant"),
    ):
        with pytest.raises(InputError, match=message) as caught:
            attempt()
        assert "ite aberrant" in str(caught.value)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ("age,gender,label / 1,m,a", "Site odd lacks sex, and has gender instead"),
        ("age,sex,label / 1,0,a", "Site odd has numbers in column sex"),
    ],
)
def test_column_mismatches(table, odd, message):
    usual = table("age,sex,label / 1,m,a / 2,f,b")
    with pytest.raises(InputError, match=message):
        agreed(a=usual, b=usual, odd=table(odd))
    with pytest.raises(InputError, match=message):
        check_joining(agreed(a=usual), table(odd).describe(), "odd", ReadOptions())


def test_one_class_is_refused():
    with pytest.raises(InputError, match="needs two classes"):
        agreed(a=labelled([1]), b=labelled([1]))


def test_unseen_categories_are_reported(table):
    schema = agreed(a=table("sex,label / m,a / f,b"), b=table("sex,label / male,a / female,b"))
    rows = table("sex,label / other,a")
    assert not encoded(rows, schema).any()
    [mend] = check_server_file(rows, schema, ReadOptions())
    assert "no site named other" in mend.message


def test_numeric_categories_match_pandas_dummies(table):
    rows = table("cp,label / 10,a / 2.0,b / 2,a / -1,b", categorical=["cp"])
    schema = agreed(a=rows)
    assert rows.tensors(schema)[0].flatten().tolist() == [10, 2, 2, -1]
    np.testing.assert_array_equal(encoded(rows, schema), pd.get_dummies([10, 2, 2, -1]))
    # These two are the same float32.
    long = table("cp,label / 100000001,a / 100000002,b", categorical=["cp"])
    np.testing.assert_array_equal(encoded(long, agreed(a=long)), np.eye(2))


@pytest.mark.parametrize(
    "change",
    [
        {"moments": []},
        {"shape": [10**6, 10**6]},
        {"classes": ["a", "a"]},
        {"kind": "table"},
        {"moments": [{"count": 1, "mean": float("nan"), "squares": 0}] * 2},
        {"moments": [{"count": 1, "mean": 0, "squares": -1}] * 2},
    ],
)
def test_an_inconsistent_description_is_invalid(change):
    with pytest.raises(ValidationError):
        Schema.model_validate(labelled([0, 1]).describe().model_dump() | change)


def test_augment_draws_every_shift_and_mirror_and_nothing_else():
    image = torch.arange(1.0, 2 * 8 * 9 + 1).view(2, 8, 9)
    padded = torch.nn.functional.pad(image, (1, 1, 1, 1))
    crops = [padded[:, y : y + 8, x : x + 9] for y in range(3) for x in range(3)]
    expected = {tuple(v.flatten().tolist()) for crop in crops for v in (crop, crop.flip(2))}
    first, again = (
        augment(image.expand(300, -1, -1, -1), torch.Generator().manual_seed(0)) for _ in range(2)
    )
    assert {tuple(view.flatten().tolist()) for view in first} == expected
    assert torch.equal(first, again)
