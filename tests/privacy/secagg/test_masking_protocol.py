"""Five sites and an honest server, with dropouts and restarts at each step."""

import json

import numpy as np
import pytest
from masking_rig import LAYOUT, STEPS, MockServer

from nucfl.errors import InputError
from nucfl.privacy.secagg.bonawitz.encoding import decode
from nucfl.privacy.secagg.bonawitz.server import RuinedSumError, TooFewError
from nucfl.privacy.secagg.bonawitz.values import RefusedError


@pytest.fixture
def server(tmp_path):
    return MockServer(tmp_path)


def test_the_same_inputs_travel_as_different_bytes_and_give_the_same_sum(tmp_path):
    first, second = MockServer(tmp_path / "1"), MockServer(tmp_path / "2")
    for server in (first, second):
        server.play_until()
        server.assert_sum_of("abcde")
    assert all(np.array_equal(first.open()[key], second.open()[key]) for key in first.open())
    assert all((first.vectors[name] != second.vectors[name]).mean() > 0.9 for name in "abcde")


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("dropout", "ace")
def test_one_of_five_may_drop_out_at_any_step(server, step, dropout):
    rest = [name for name in "abcde" if name != dropout]
    server.play_until(step)
    for later in STEPS[STEPS.index(step) :]:
        server.play(later, rest)
    server.assert_sum_of(rest if step in STEPS[:3] else "abcde")


def test_dropouts_at_several_steps_are_survived_down_to_the_threshold(tmp_path):
    server = MockServer(tmp_path, "abcdefghij")
    assert server.context.threshold == 7
    left = ["abcdefghij", "abcdefghi", "acdefgi", "acdefgi", "acdefgi"]
    for step, names in zip(STEPS, left, strict=True):
        server.play(step, names)
    server.assert_sum_of("acdefgi")


@pytest.mark.parametrize("step", STEPS)
def test_below_the_threshold_there_is_no_sum(server, step):
    server.play_until(step)
    with pytest.raises(TooFewError, match="3 sites are left, and the sum needs 4"):
        for later in STEPS[STEPS.index(step) :]:
            server.play(later, "abc")
        server.open()


@pytest.mark.parametrize("step", STEPS)
def test_a_restarted_site_gives_its_saved_reply(server, step):
    server.play_until(step)
    first = server.ask(step, "a")
    expected = server.inputs["a"]
    if step == "mask":  # as when training again gives another update
        server.inputs["a"] = server.inputs["b"]
    assert np.array_equal(server.ask(step, "a"), first)
    for later in STEPS[STEPS.index(step) :]:
        server.play(later)
    server.inputs["a"] = expected
    server.assert_sum_of("abcde")


@pytest.mark.parametrize("step", STEPS[:3])
def test_a_server_restarted_before_step_3_begins_again_with_fresh_keys(server, step):
    server.play_until(step)
    server.play(step)
    before = server.collector.keys
    server.begin(attempt=1)
    server.play_until()
    server.assert_sum_of("abcde")
    assert all(before[name].masking != server.collector.keys[name].masking for name in before)


@pytest.mark.parametrize("step", STEPS[3:])
def test_a_server_restarted_later_goes_on_from_its_stored_sum(server, step):
    server.play_until(step)
    server.play(step, "abcd")
    server.restart()
    server.play("confirm", "bcde")
    server.play("unmask", "bcde")
    server.assert_sum_of("abcde")


def test_a_site_with_nan_drops_out_and_the_others_are_added(server):
    server.inputs["c"]["change"][3] = np.nan
    server.play_until("mask")
    with pytest.raises(RefusedError, match="NaN"):
        server.ask("mask", "c")
    for step in STEPS[2:]:
        server.play(step, "abde")
    server.assert_sum_of("abde")


def test_a_false_vector_or_share_gives_no_sum(server):
    server.play_until()
    with pytest.raises(RuinedSumError, match="false vector"):
        server.unmasker.open(np.roll(server.collector.total, 1))
    server.unmasker.shares["a"].seeds["b"] = bytes(66)
    with pytest.raises(RuinedSumError, match="false share"):
        server.open()


def test_the_server_leaves_out_a_reply_that_would_stop_the_others(server):
    with pytest.raises(RefusedError, match="signature"):
        server.collector.add_keys("a", server.ask("advertise", "b"))
    server.play("advertise")
    with pytest.raises(RefusedError, match="shares"):
        server.collector.add_sealed("a", server.ask("share", "b"))
    server.play("share")
    with pytest.raises(RefusedError, match="shapes"):
        server.collector.add_vector("a", np.zeros(8, np.uint8))
    server.play("mask")
    with pytest.raises(RefusedError, match="repeats"):
        server.collector.add_vector("a", server.vectors["a"])
    server.play("confirm")
    server.play("unmask")
    server.assert_sum_of("abcde")


def test_one_sites_vector_decodes_to_noise(server):
    server.play_until()
    alone = decode(LAYOUT, server.vectors["a"])
    assert np.abs(alone["bins"]).min() > 1e20 and np.abs(alone["control"]).mean() > 1e6


def test_secrets_are_private_on_disk_and_erased_once_used(server, tmp_path):
    server.play_until("confirm")
    files = [path for path in (tmp_path / "a").rglob("*") if path.is_file()]
    assert len(files) == 2 and all(path.stat().st_mode & 0o777 == 0o600 for path in files)
    server.play("confirm")
    server.play("unmask")
    (kept,) = [path for path in files if path.exists()]
    state = json.loads(kept.read_text())
    assert (state["format"], state["secrets"], state["held"]) == (2, None, {})


def test_old_rounds_are_deleted_and_stay_closed(server, tmp_path):
    for number in (1, 2, 3):
        server.begin(round=number)
        server.play_until()
    assert sorted(path.name for path in (tmp_path / "a/run/masks").iterdir()) == ["2", "3"]
    server.begin(round=1, attempt=5)
    with pytest.raises(RefusedError, match="round is over"):
        server.ask("advertise", "a")


@pytest.mark.parametrize(
    ("content", "message"), [("{", "is damaged"), ('{"format": 3}', "has format 3")]
)
def test_an_unreadable_slot_is_not_begun_afresh(server, tmp_path, content, message):
    server.play_until()
    next((tmp_path / "a").rglob("*.json")).write_text(content)
    server.begin(attempt=1)
    with pytest.raises(InputError, match=message):
        server.ask("advertise", "a")
