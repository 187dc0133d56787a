"""Five real sites under masks: dropouts, kills, resumes and each site's own terms."""

import shutil

import masked_sites
import numpy as np
import pytest
from masked_sites import MASKED, STEPS, Killed, step_of
from real_sites import RealSites

from nucfl.errors import InputError, QuorumLostError, RunError
from nucfl.privacy.secagg.bonawitz.messages import Identity, IdentityRoster
from nucfl.privacy.secagg.wire import MASKED as VECTOR_RECORD

SHORT = {"rounds": 2, "strategy.name": "scaffold", "posthoc.method": "none", "evaluation.every": 0}
UNBROKEN = {}

pytestmark = pytest.mark.slow
sites = masked_sites.sites


@pytest.fixture
def base(base, rows):
    base["data"]["sites"] += [rows("d", 70, 4), rows("e", 50, 5)]
    base["training"]["epochs"] = 1
    return base


@pytest.fixture
def unbroken(run):
    if not UNBROKEN:  # every test has the same rows
        UNBROKEN["vector"] = run(SHORT | MASKED).vector
    return UNBROKEN["vector"]


def taking_part(run):
    return ["".join(line["clients"]) for line in run.history]


@pytest.mark.parametrize("step", STEPS)
def test_a_site_may_drop_out_at_any_step(run, sites, real_sites, unbroken, step):
    sites.drop("b", 1, step)
    masked = run(SHORT | MASKED, engine=sites)
    if step in ("confirm", "unmask"):  # its update is already in the sum
        assert np.array_equal(masked.vector, unbroken) and not masked.history[0]["left_out"]
        return
    assert taking_part(masked) == ["acde", "abcde"]
    assert masked.history[0]["left_out"] == {"b": "not connected"}
    plain = real_sites()
    handle = plain.sites["b"].handle

    def fail_in_round_1(message, *more):
        if message.metadata.group_id == "1":
            return plain.sites["b"].gate.send_error(InputError("away"), message)
        return handle(message, *more)

    plain.sites["b"].handle = fail_in_round_1
    np.testing.assert_allclose(masked.vector, run(SHORT, engine=plain).vector, rtol=0, atol=1e-6)


@pytest.mark.parametrize("step", STEPS[:3])
def test_below_the_threshold_the_sites_that_are_left_begin_again(run, sites, step):
    sites.drop("bd", 1, step)
    assert taking_part(run(SHORT | MASKED, engine=sites)) == ["ace", "abcde"]


@pytest.mark.parametrize(
    ("names", "step", "changes", "words"),
    [
        ("bcd", "mask", {"strategy.min_clients": 1}, "needs 3 sites, and only 2"),
        ("b", "mask", {"strategy.min_clients": 5}, "needs 5 sites, and only 4"),
        ("bd", "confirm", {}, "4 of the sites that confirmed .* only 3 did"),
        ("bd", "unmask", {}, "4 of the sites that confirmed .* only 3 did"),
    ],
)
def test_with_too_few_sites_the_run_stops_and_resumes_once_they_are_back(
    run, sites, unbroken, tmp_path, names, step, changes, words
):
    sites.drop(names, 2, step)
    with pytest.raises(QuorumLostError, match=f"{words}.*not connected.*--resume"):
        run(SHORT | MASKED | changes, tmp_path / "out", sites)
    sites.drop("", 0, step)
    assert np.array_equal(run(SHORT | MASKED, tmp_path / "out", sites, True).vector, unbroken)


@pytest.mark.parametrize("number", [1, 2])
def test_a_sum_that_no_resume_can_open_gets_advice_that_works(run, sites, tmp_path, number):
    def lose_state(name, now, step, message):
        if name in "ab" and (now, step) == (number, "confirm"):
            shutil.rmtree(sites.folder / name)

    sites.before, out = lose_state, tmp_path / "out"
    with pytest.raises(RunError, match="folder of a, b is restored, start a new run") as raised:
        run(SHORT | MASKED, out, sites)
    assert "Continue with" not in str(raised.value)
    assert ("--resume --set rounds=1" in str(raised.value)) == (number == 2)
    if number == 2:
        sites.before = lambda *_: False
        assert not run(SHORT | MASKED | {"rounds": 1}, out, sites, True).summary["undelivered"]


@pytest.mark.parametrize("step", STEPS)
def test_everyone_may_be_killed_in_the_middle_of_any_step(run, sites, unbroken, tmp_path, step):
    sites.kill_server(2, step, at="c")
    with pytest.raises(Killed):
        run(SHORT | MASKED, tmp_path / "out", sites)
    for name in sites.paths:
        sites.start(name)
    assert np.array_equal(run(SHORT | MASKED, tmp_path / "out", sites, True).vector, unbroken)


def test_a_kill_just_before_the_checkpoint_asks_the_sites_nothing_again(
    run, sites, tmp_path, monkeypatch
):
    def kill(path, state):
        if state.round:
            raise Killed

    changes = SHORT | MASKED | {"calibration.loss": "global-dca"}
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("nucfl.server.run.save_checkpoint", kill)
        run(changes, tmp_path / "out", sites)
    sites.before = lambda name, number, *_: number == 1 and pytest.fail("round 1 is in the journal")
    assert np.array_equal(run(changes, tmp_path / "out", sites, True).vector, run(changes).vector)


def test_a_finished_run_resumes_and_keeps_no_update_in_its_journal(run, sites, tmp_path):
    first = run(MASKED | {"rounds": 1}, tmp_path / "out", sites)
    assert run(MASKED | {"rounds": 1}, tmp_path / "out", sites, True).summary == first.summary
    journal = list((tmp_path / "out/checkpoint/masks").rglob("*.sum"))
    assert journal and not any(b"0 change" in path.read_bytes() for path in journal)


def test_lost_state_is_reset_as_without_masks_even_across_a_kill(run, sites, real_sites, tmp_path):
    def forget(record):
        if record["round"] == 1:
            shutil.rmtree(tmp_path / "state/b")

    plain = run(SHORT, engine=real_sites(), on_round=forget)
    sites.kill_server(2, "unmask", at="c")
    with pytest.raises(Killed):
        run(SHORT | MASKED, tmp_path / "out", sites, on_round=forget)
    masked = run(SHORT | MASKED, tmp_path / "out", sites, True)
    assert any("b had lost its algorithm state" in note for note in masked.summary["notes"])
    np.testing.assert_allclose(masked.vector, plain.vector, rtol=0, atol=1e-6)


@pytest.mark.parametrize("withholding", ["c", "ce"])
def test_a_site_that_withholds_leaves_the_cohort_and_sends_no_zeros(
    run, sites, real_sites, withholding
):
    plain_sites, changes = real_sites(), {"rounds": 2, "calibration.loss": "global-dca"}
    for name in withholding:
        sites.start(name, min_rows=20), plain_sites.start(name, min_rows=20)
    plain, masked = run(changes, engine=plain_sites), run(changes | MASKED, engine=sites)
    assert masked.summary["scope"] == plain.summary["scope"]
    assert masked.summary["scope"]["evaluation"]["missing"] == list(withholding)
    assert masked.history[0]["metrics"] == pytest.approx(plain.history[0]["metrics"], abs=1e-5)
    np.testing.assert_allclose(masked.vector, plain.vector, rtol=0, atol=1e-6)
    sent = {record for name, _, reply in sites.exchanged if name == "c" for record in reply.content}
    of_training_rows = ("profile", "input-moments", "tails", "update")
    assert sent - {"nucfl"} == {VECTOR_RECORD + name for name in of_training_rows}
    assert any("Withheld" in line and "--min-rows 20" in line for line in sites.logs["c"])


def test_a_site_stays_out_of_a_sum_smaller_than_its_own_minimum(run, sites):
    sites.start("a", min_cohort=5)
    sites.drop("b", 1, "mask")
    masked = run(SHORT | MASKED, engine=sites)
    assert taking_part(masked) == ["cde", "abcde"]
    assert masked.history[0]["left_out"]["a"] == "it joins only sums of at least 5 sites"


def test_too_few_sites_after_training_stop_the_run_rather_than_leave_it_uncalibrated(run, sites):
    def before(name, number, step, message):
        return name == "a" and "slopes" in step_of(message).by_sum

    sites.before = before
    sites.start("d", share="none"), sites.start("e", share="none")
    with pytest.raises(QuorumLostError, match=r"needs 3 sites, and only 2.*a: not connected"):
        run(MASKED | {"rounds": 1}, engine=sites)


def test_a_site_and_a_server_that_disagree_about_masks_are_told_at_the_start(run, sites):
    with pytest.raises(InputError, match=r"set privacy\.secure_aggregation = true"):
        run(engine=sites)
    assert all(reply.has_error() for _, _, reply in sites.exchanged)
    del sites.maskers["b"]
    RealSites.start(sites, "b")
    with pytest.raises(InputError, match=r"^b: .*--secure-aggregation and --roster"):
        run(MASKED, engine=sites)
    sites.start("b")
    sites.identities = IdentityRoster(
        keys=sites.identities.keys | {"e": Identity.generate("e").public}
    )
    with pytest.raises(InputError, match="not the one that the site pinned"):
        run(MASKED, engine=sites)
