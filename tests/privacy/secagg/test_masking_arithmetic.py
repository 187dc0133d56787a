"""Fixed-point words, the mask stream, Shamir's shares and framing."""

import math
from itertools import combinations

import numpy as np
import pytest

from nucfl.privacy.secagg.bonawitz import shamir
from nucfl.privacy.secagg.bonawitz.encoding import RINGS, Layout, Section, add_words, decode, encode
from nucfl.privacy.secagg.bonawitz.primitives import add_stream
from nucfl.privacy.secagg.bonawitz.values import RefusedError, frame


def layout_of(kind, size, total_weight=1):
    return Layout(sections=[Section(name="x", shape=[size], kind=kind, total_weight=total_weight)])


def add_encoded(layout, inputs, weights):
    total = np.zeros(layout.size, np.uint8)
    for values, weight in zip(inputs, weights, strict=True):
        vector = encode(layout, {"x": values}, {"x": weight} if weight else {}, len(inputs))
        for width, piece in layout.pieces():
            add_words(total[piece], vector[piece], width)
    return decode(layout, total)["x"]


@pytest.mark.parametrize("kind", ["change", "vector", "short-change", "short-vector"])
@pytest.mark.parametrize("entries", ["random", "highest", "lowest"])
def test_a_weighted_mean_errs_by_at_most_half_a_step_a_site(kind, entries):
    rng, ring = np.random.default_rng(0), RINGS[kind]
    rows = rng.integers(1, 5000, size=7)
    inputs = {
        "random": rng.uniform(-8, 8, (7, 40_000)),
        "highest": np.full((7, 40_000), ring.largest),
        "lowest": np.full((7, 40_000), -ring.largest),
    }[entries].astype(np.float32)
    mean = add_encoded(layout_of(kind, 40_000, rows.sum()), inputs, rows) / rows.sum()
    plain = np.average(inputs.astype(np.float64), axis=0, weights=rows)
    assert np.abs(mean - plain).max() <= 7 / (2 * ring.scale) + 1e-15 * np.abs(plain).max()


def test_statistics_add_exactly_whatever_their_sizes():
    rng = np.random.default_rng(1)
    inputs = rng.normal(size=(5, 200)) * 10.0 ** rng.integers(-15, 34, size=(5, 200))
    inputs[:, 0] = [1e30, 1.5, -1e30, 0.25, 0]
    total = add_encoded(layout_of("statistic", 200), inputs, [None] * 5)
    np.testing.assert_allclose(total, [math.fsum(column) for column in inputs.T], rtol=3e-16)
    assert total[0] == 1.75


@pytest.mark.parametrize("width", [4, 8, 16, 32])
@pytest.mark.parametrize("sign", [1, -1])
def test_words_wrap_around_as_pythons_integers_do(width, sign):
    def integers(vector):
        return [int.from_bytes(word.tobytes(), "little") for word in vector.reshape(-1, width)]

    rng = np.random.default_rng(2)
    total, term = rng.choice(np.array([0, 1, 255], np.uint8), (2, 300 * width), p=[0.1, 0.1, 0.8])
    pairs = zip(integers(total), integers(term), strict=True)
    expected = [(a + sign * b) % 256**width for a, b in pairs]
    add_words(total, term, width, sign)
    assert integers(total) == expected


@pytest.mark.parametrize("kind", RINGS)
@pytest.mark.parametrize("factor", [1.001, -1.001, np.nan, np.inf])
def test_an_entry_out_of_range_is_refused_and_never_clipped(kind, factor):
    values = np.array([0, RINGS[kind].largest * factor])
    with pytest.raises(RefusedError, match="NaN or too large"):
        encode(layout_of(kind, 2), {"x": values}, {"x": 1} if RINGS[kind].is_weighted else {}, 3)


def test_many_sites_statistics_cannot_wrap_around():
    with pytest.raises(RefusedError, match="too large"):
        encode(layout_of("statistic", 1), {"x": np.array([2.0**119])}, {}, sites=256)


def test_a_weight_above_the_cohorts_total_or_another_shape_is_refused():
    with pytest.raises(RefusedError, match="too large"):
        encode(layout_of("change", 2, 10), {"x": np.ones(2)}, {"x": 11}, 3)
    with pytest.raises(RefusedError, match="shapes"):
        encode(layout_of("change", 2), {"x": np.ones((2, 1))}, {}, 3)


@pytest.mark.parametrize("layout", [layout_of("change", 1), layout_of("statistic", 1, 2.0**100)])
@pytest.mark.parametrize("count", [1.0, 9.0])
def test_a_statistic_is_refused_in_any_other_encoding_whatever_its_size(layout, count):
    with pytest.raises(RefusedError, match="that the server expects"):
        encode(layout, {"x": np.array([count])}, {}, 3)


def test_a_zero_keys_stream_is_that_of_rfc_8439_and_runs_on_through_sections():
    def stream(*sizes):
        parts = [Section(name=str(size), shape=[size], kind="short-change") for size in sizes]
        layout = Layout(sections=parts)
        vector = np.zeros(layout.size, np.uint8)
        add_stream(layout, vector, bytes(32), 1)
        return vector.view("<u4")

    whole = stream(100_000)
    assert whole[:2].tolist() == [0xADE0B876, 0x903DF1A0]
    assert np.array_equal(whole, stream(3, 0, 99_997))
    assert len(np.unique(whole)) > 99_990


def test_any_threshold_of_shares_gives_the_secret_and_one_fewer_does_not():
    secret = bytes(range(32))
    shares = shamir.split(secret, 4, [1, 2, 4, 5, 9])
    for chosen in [*combinations(shares, 4), tuple(shares)]:
        assert shamir.combine({at: shares[at] for at in chosen}, 32) == secret
    for chosen in combinations(shares, 3):
        with pytest.raises(OverflowError):
            shamir.combine({at: shares[at] for at in chosen}, 32)
    assert shamir.split(secret, 4, [1])[1] != shares[1]


def test_no_two_lists_of_fields_frame_alike():
    framed = [
        frame("p", a="xy", b="z"),
        frame("p", a="x", b="yz"),
        frame("p", a="xybz"),
        frame("p", b="xy", a="z"),
        frame("q", a="xy", b="z"),
    ]
    assert len(set(framed)) == len(framed)
