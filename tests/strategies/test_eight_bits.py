"""training.update_bits = 8: the encoding, and runs with it against runs without."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, RecordDict
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from safetensors.numpy import load_file

from nucfl.engines.flower import start_run
from nucfl.privacy.secagg.bonawitz.encoding import Layout, Section, add_words, decode, encode
from nucfl.privacy.secagg.wire import hash_request
from nucfl.protocol.records import from_record, to_record
from nucfl.protocol.rounding import round_values
from nucfl.runs.checkpoint import load_checkpoint

EIGHT = {"training.update_bits": 8}
MLP = {"model.name": "mlp", "training.lr": 0.01, "training.keep": "last"}
MASKS = "privacy.secure_aggregation"


def traffic(run):
    return sum(line["bytes_sent"] + line["bytes_received"] for line in run.history)


def unrounded(run):
    state = load_checkpoint(run.path / "checkpoint/server.safetensors")
    return state.learner_arrays.get("sgd/unrounded/parameters", state.model["parameters"])


@given(arrays("f4", st.integers(0, 100), elements=st.floats(-(2.0**100), 2.0**100, width=32)))
def test_rounding_moves_a_value_little_and_only_once(values):
    record = to_record({"x": values}, ["x"])
    rounded = from_record(record)["x"]
    assert rounded.dtype == np.float32 and len(record["x"].data) == 33 * -(-len(values) // 32)
    for start in range(0, len(values), 32):
        own, theirs = values[start : start + 32], rounded[start : start + 32]
        assert np.abs(own - theirs).max() <= max(np.abs(own).max() / 127, 2.0**-126)
    assert np.array_equal(round_values(rounded), rounded)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_diverged_vector_still_shows_as_one(bad):
    assert np.isnan(round_values(np.array([1, bad, *range(40)], "f4"))).sum() == 32


@pytest.mark.parametrize("shape", [(33,), (10**12,), (-32,), (-4, -8)])
def test_a_rounded_array_must_have_the_length_that_it_claims(shape):
    with pytest.raises(ValueError):
        from_record(ArrayRecord({"x": Array("float32", shape, "nucfl.8-bit", bytes(33))}))


def test_a_cohort_signs_how_the_models_bytes_are_read():
    start_run()
    arrays = (Array("float32", (32,), kind, bytes(33)) for kind in ("numpy.ndarray", "nucfl.8-bit"))
    messages = [Message(RecordDict({"m": ArrayRecord({"x": own})}), 2, "train") for own in arrays]
    assert hash_request(messages[0], {}) != hash_request(messages[1], {})


def test_the_narrow_ring_keeps_changes_that_are_smaller_than_its_unit():
    layout = Layout(sections=(Section(name="x", shape=(50_000,), kind="half-change"),))
    total, unit = np.zeros(layout.size, np.uint8), 2.0**-14
    for site in range(4):
        own = encode(layout, {"x": np.full(50_000, (site + 1) * unit / 10)}, {"x": 0.25}, 4)
        add_words(total, own, 2)
    assert decode(layout, total)["x"].mean() == pytest.approx(0.25 * unit, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, masks",
    [
        *((name, False) for name in ("fedavg", "scaffold", "fedmr")),
        *((name, "updates") for name in ("fedavg", "fednova", "scaffold", "feddyn")),
        ("fedavg", True),
    ],
)
def test_a_run_sends_a_third_as_much_and_learns_the_same(run, name, masks):
    settings = {**MLP, "strategy.name": name, MASKS: masks}
    whole, rounded, start = run(settings), run(settings | EIGHT), run(MLP | {"training.lr": 1e-9})
    assert traffic(rounded) < 0.36 * traffic(whole)
    error, learnt = (unrounded(other) - unrounded(whole) for other in (rounded, start))
    assert 0 < np.linalg.norm(error) < 0.1 * np.linalg.norm(learnt)


def test_updates_far_below_the_models_rounding_still_add_up(run):
    settings = {**MLP, "training.lr": 1e-5, "calibration.loss": "none"}
    whole, rounded, start = run(settings), run(settings | EIGHT), run(MLP | {"training.lr": 1e-9})
    moves = [unrounded(each) - unrounded(start) for each in (whole, rounded)]
    assert np.abs(moves[0]).max() < 2.0**-11  # half a step of the smallest layer's rounding
    assert np.corrcoef(*moves)[0, 1] > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("masks", [False, "updates"])
def test_a_resume_gives_the_weights_of_an_unbroken_run(run, masks):
    settings = {**EIGHT, "strategy.name": "scaffold", "model.name": "toys:normed", MASKS: masks}
    resumed = run(settings, run(settings | {"rounds": 1}).path, resume=True)
    assert np.array_equal(resumed.vector, run(settings).vector)


def test_scaffolds_control_stays_the_sum_of_the_sites_own(run):
    done = run(
        {**EIGHT, "strategy.name": "scaffold", "rounds": 6}
        | {
            "data": {"sites": [], "source": "digits", "limit": 150, "clients": 1},
            "model.name": "linear",
        }
    )
    state = load_checkpoint(done.path / "checkpoint/server.safetensors")
    (site,) = state.sites.values()
    (kept,) = map(load_file, done.path.glob("checkpoint/sites/*/*/6-*.safetensors"))
    owed = kept["nucfl-owed.control-change"]
    control = state.learner_arrays["sgd/algorithm/controls"] / site.examples
    assert np.abs(owed).max() > 1e-6
    np.testing.assert_allclose(control + owed, kept["control"], rtol=0, atol=1e-7)


@pytest.mark.parametrize("masks", ["updates", True])
def test_a_change_that_the_narrow_ring_cannot_hold_gets_a_wider_one(run, masks):
    settings = {**EIGHT, "model.name": "linear", "training.lr": 0.3, "training.epochs": 8}
    settings |= {"rounds": 1}
    plain, masked = run(settings), run(settings | {MASKS: masks})
    assert np.abs(unrounded(plain)).max() > 1 and not masked.history[0].get("left_out")
    np.testing.assert_allclose(unrounded(masked), unrounded(plain), atol=1e-6)


def test_a_regression_beside_the_network_is_not_rounded(run, base, tmp_path):
    rng = np.random.default_rng(0)
    for name in "ab":
        x = rng.normal(size=(300, 2))
        table = np.column_stack([x, rng.random(300) < 1 / (1 + np.exp(-x @ [1.0, -0.5]))])
        np.savetxt(tmp_path / f"{name}.csv", table, "%.4g", ",", header="u,v,label", comments="")
    settings = {"data.sites": [str(tmp_path / f"{n}.csv") for n in "ab"], "model.name": "auto"}
    whole, rounded = run(settings), run(settings | EIGHT)
    assert whole.summary["regression"] and not whole.summary["network_share"]
    assert np.array_equal(whole.vector, rounded.vector)
