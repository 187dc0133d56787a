"""The default of real sites: updates are masked with no set-up, and statistics go by site."""

import json
import shutil

import masked_sites
import numpy as np
import pytest
from masked_sites import STEPS, UPDATES, DefaultSites, Killed, edit_requests, recorded, step_of
from real_sites import PRIVATE
from scipy.stats import chisquare

from nucfl.cli import main
from nucfl.engines.launch import prepare
from nucfl.errors import DivergedError, InputError, QuorumLostError
from nucfl.privacy.secagg import wire
from nucfl.privacy.secagg.bonawitz.messages import Identity, IdentityRoster
from nucfl.protocol import records
from nucfl.protocol.messages import ENVELOPE
from nucfl.protocol.records import from_record
from nucfl.report import write_report
from nucfl.runs.checkpoint import save_checkpoint
from nucfl.study.config import load_real_config

# State at the sites, and a statistic that steers training from inside a round's messages.
FULL = {"rounds": 3, "strategy.name": "scaffold", "calibration.loss": "global-dca"}
PLAIN = {}

sites = masked_sites.default_sites


@pytest.fixture(autouse=True)
def no_flushing(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.fixture
def plain(run):
    if not PLAIN:  # every test has the same rows
        PLAIN["run"] = run(FULL)
    return PLAIN["run"]


def taking_part(run):
    return ["".join(line["clients"]) for line in run.history]


def assert_same(masked, plain):
    assert np.array_equal(masked.vector, plain.vector)
    for ours, theirs in zip(masked.history, plain.history, strict=True):
        for key in ("clients", "metrics", "pressure", "mean_beta"):
            assert ours.get(key) == theirs.get(key)
    assert masked.summary["sites"] == plain.summary["sites"]


def test_only_a_new_real_run_masks_by_default(run, base, tmp_path):
    def setting(*arguments, **options):
        return prepare(*arguments, **options).privacy.secure_aggregation

    assert setting(None, [], None, False, real_sites=True) == "updates"
    assert not setting(None, ["privacy.secure_aggregation=false"], None, False, real_sites=True)
    assert not setting(None, [], None, False)
    for name, changes in (("plain", {}), ("masked", UPDATES)):
        run(changes | {"rounds": 1}, tmp_path / name)
        assert bool(setting(None, [], tmp_path / name, True, real_sites=True)) == bool(changes)


def test_the_traffic_of_a_default_run_holds_no_sites_own_update(base, real_sites, tmp_path):
    base |= {"strategy": {"name": "scaffold"}, "model": {"name": "toys:normed"}}
    default, unmasked = real_sites(), real_sites()
    default.launch(load_real_config(base), tmp_path / "default")
    unmasked.launch(load_real_config(base, ["privacy.secure_aggregation=false"]), tmp_path / "open")
    own = [
        array.ravel()[:2].tobytes()
        for name in unmasked.paths
        for _, reply in unmasked.asked(name, "update")
        for record in (records.ARRAYS, records.EXTRA + "control-change")
        for array in from_record(reply.content[record]).values()
        if array.dtype.kind == "f"
    ]
    open_traffic, traffic = recorded(unmasked), recorded(default)
    assert len(own) >= 3 * 3 * 3 and all(value in open_traffic for value in own)
    assert not any(value in traffic for value in own)
    # Nor does it travel in another form: the only arrays that leave are uniform bytes.
    sent = [pair for *_, reply in default.exchanged for pair in reply.content.items()]
    masked = [wire.MASKED + "update", wire.MASKED + "cohort-total"]
    assert {name for name, _ in sent} == {ENVELOPE, records.METRICS, *masked}
    vectors = [from_record(own)[wire.VECTOR] for name, own in sent if name == masked[0]]
    assert len(vectors) == 3 * 3
    assert all(chisquare(np.bincount(v >> 4, minlength=16)).pvalue > 1e-9 for v in vectors)


def test_real_sites_give_a_plain_simulations_weights_and_results_by_site(run, sites, plain):
    masked = run(FULL | UPDATES, engine=sites)
    assert_same(masked, plain)
    assert all(own["beta"] and own["loss"] for own in masked.history[-1]["clients"].values())
    assert any("update, masked, with (not masked) its row" in line for line in sites.logs["a"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"model.name": "toys:normed"},
        {"model.name": "toys:normed", "strategy.name": "fedsam", "training.momentum": 0.0},
        {"model.name": "toys:Masked"},
        {"strategy.name": "fednova"},
        {"strategy.name": "feddyn", "strategy.fraction": 0.6, "rounds": 5},
        {"posthoc.source": "donated", "data.share": "samples"},
        {"data.share": {"a": "none", "b": "none"}, "training.keep": "best"},
        {"evaluation.external": ["c"]},
    ],
    ids=str,
)
def test_masking_updates_changes_no_result(run, changes):
    changes = {"rounds": 2} | changes
    masked, plain = run(changes | UPDATES), run(changes)
    assert_same(masked, plain)
    for key in ("external", "temperature", "notes"):
        assert masked.summary[key] == plain.summary[key]


def test_an_external_site_is_evaluated_and_joins_no_sum(run, sites):
    masked = run(UPDATES | {"rounds": 1, "evaluation.external": ["c"]}, engine=sites)
    assert masked.summary["external"]["c"] and not sites.asked("c", "masking")


@pytest.mark.parametrize(("factor", "kinds"), [(40.0, {"change", "vector"}), (1e30, {"wide"})])
def test_an_update_of_any_size_that_a_plain_run_takes_is_taken(run, sites, factor, kinds):
    changes = {"rounds": 2, "strategy.name": "toys:Pushing", "strategy.push": factor}
    changes |= {"model.name": "toys:Spare"}
    masked, plain = run(changes | UPDATES, engine=sites), run(changes)
    assert taking_part(masked) == ["abc"] * 2
    assert np.abs(plain.vector).max() > factor and np.array_equal(masked.vector, plain.vector)
    offers = "".join(str(step_of(message)) for message, _ in sites.asked("a", "masking"))
    assert all(f'"{kind}"' in offers for kind in kinds)


def test_a_run_that_diverges_says_so(run):
    with pytest.raises(DivergedError, match=r"diverged.*Lower training\.lr"):
        run(UPDATES | {"training.lr": 1e6})


def test_an_outlying_update_is_still_named(run, monkeypatch):
    monkeypatch.setattr("nucfl.server.outliers._NORM_RATIO", 1.0001)
    notes = [run(changes | {"rounds": 1}).summary["notes"] for changes in ({}, UPDATES)]
    assert notes[0] == notes[1] and any("sent an update over" in note for note in notes[1])


def test_two_sites_are_enough(run, base, tmp_path):
    base["data"]["sites"].pop()
    pair = DefaultSites(base["data"]["sites"], tmp_path / "state")
    assert_same(run(FULL | UPDATES, engine=pair), run(FULL))


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS)
def test_a_minority_may_be_lost_at_any_step(run, sites, real_sites, plain, step):
    sites.drop("b", 2, step)
    masked = run(FULL | UPDATES, engine=sites)
    if step in ("confirm", "unmask"):  # its update is in the sum, and it goes on from that state
        assert_same(masked, plain)
        return
    assert taking_part(masked) == ["abc", "ac", "abc"]
    unmasked = real_sites()
    handle, gate = unmasked.sites["b"].handle, unmasked.sites["b"].gate
    unmasked.sites["b"].handle = lambda message, context: (
        gate.send_error(InputError("away"), message)
        if message.metadata.group_id == "2"
        else handle(message, context)
    )
    assert_same(masked, run(FULL, engine=unmasked))


def test_a_round_that_is_left_with_one_site_stops_and_sends_nothing(run, sites):
    sites.drop("bc", 1, "advertise")
    with pytest.raises(QuorumLostError, match="needs 2 sites, and only 1"):
        run(UPDATES | {"strategy.min_clients": 1}, engine=sites)
    assert not sites.asked("a", "update")


def test_a_latecomer_is_added_to_the_roster(run, sites, real_sites):
    def join_late(group, changes):
        group.offline.add("c")
        changes = FULL | changes | {"strategy.timeout": 0.5}
        return run(changes, engine=group, on_round=lambda _: group.offline.clear())

    masked = join_late(sites, UPDATES)
    assert taking_part(masked) == ["ab", "abc", "abc"]
    assert_same(masked, join_late(real_sites(), {}))


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS)
def test_everyone_may_be_killed_at_any_step(run, sites, plain, tmp_path, step):
    sites.kill_server(2, step, at="c")
    with pytest.raises(Killed):
        run(FULL | UPDATES, tmp_path / "out", sites)
    for name in sites.paths:
        sites.start(name)
    assert_same(run(FULL | UPDATES, tmp_path / "out", sites, True), plain)


def test_a_site_that_is_killed_before_its_reply_leaves_repeats_it_at_any_step(run, sites, plain):
    def answer_and_die(name, number, step, message):
        sites.sites[name].handle(message, None)
        sites.start(name)

    sites.before = lambda name, *rest: name == "b" and answer_and_die(name, *rest)
    assert_same(run(FULL | UPDATES, engine=sites), plain)


def test_a_kill_before_the_checkpoint_loses_nothing_that_came_beside_the_sum(
    run, sites, plain, tmp_path, monkeypatch
):
    def kill(path, state):
        if state.round == 2:
            raise Killed
        save_checkpoint(path, state)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("nucfl.server.run.save_checkpoint", kill)
        run(FULL | UPDATES, tmp_path / "out", sites)
    sites.before = lambda name, number, *_: number == 2 and pytest.fail("it is in the journal")
    assert_same(run(FULL | UPDATES, tmp_path / "out", sites, True), plain)


def test_lost_state_is_reset_for_all_and_a_site_that_missed_the_reset_goes_on(run, sites):
    def interfere(record):
        if record["round"] == 1:
            shutil.rmtree(sites.folder / "b")
            sites.drop("c", 2, "advertise")

    masked = run(FULL | UPDATES | {"rounds": 4}, engine=sites, on_round=interfere)
    assert taking_part(masked) == ["abc", "ab", "abc", "abc"]
    assert sum("was reset in round" in note for note in masked.summary["notes"]) == 1


@pytest.mark.slow
def test_differential_privacy_goes_on_top(run, sites):
    statement = run(PRIVATE | UPDATES | {"rounds": 2}, engine=sites).summary["privacy"]
    sent = {release["what"]: release["protection"] for release in statement["sent"]}
    assert sent["a model update"] == "noised and masked" and sent["the update's norm"] == "noised"
    assert "the training loss" not in sent
    assert all("loss" not in r.content[records.METRICS] for _, r in sites.asked("a", "update"))


@pytest.mark.slow
@pytest.mark.parametrize("step", ["advertise", "confirm"])
def test_a_site_with_a_new_key_goes_on_once_its_peers_approve(run, base, tmp_path, step):
    base["data"]["sites"].pop()
    changes, out = FULL | UPDATES | {"strategy.timeout": 30}, tmp_path / "out"
    pair, asked = DefaultSites(base["data"]["sites"], tmp_path / "state"), []

    def approve_all(seconds, wait=pair.wait):
        wait(seconds)
        for name in pair.paths:
            if study := pair.approval_record(name).waiting():
                asked.append((name, list(study.new_keys)))
                pair.approval_record(name).approve(study)

    pair.wait = approve_all
    for name in "ab":
        pair.start(name, approve=None)
    pair.kill_server(2, step, at="b")
    with pytest.raises(Killed):
        run(changes, out, pair)
    shutil.rmtree(pair.folder / "homes/b")
    pair.keys["b"] = Identity.generate("b")
    pair.start("b", approve=None)
    asked.clear()
    assert_same(run(changes, out, pair, True), run(FULL))
    assert asked == [("b", []), ("a", ["b"])]


def test_a_site_that_makes_a_new_key_during_the_run_misses_one_round(run, sites):
    def replace_key(record):
        if record["round"] == 1:
            sites.keys["b"] = Identity.generate("b")
            sites.start("b")

    assert taking_part(run(UPDATES, engine=sites, on_round=replace_key)) == ["abc", "ac", "abc"]


def test_a_site_never_falls_back_to_an_unmasked_update(run, sites):
    run(UPDATES | {"rounds": 1}, engine=sites)
    [(message, _)] = sites.asked("a", "update")
    reply = sites.send_again("a", message, step="")
    assert reply.has_error() and "needs-masks" in reply.error.reason


def test_a_site_that_masks_everything_refuses_a_run_that_masks_less(run, sites):
    sites.start("a", secure_aggregation=True)
    with pytest.raises(InputError, match=r"^a: .*set privacy\.secure_aggregation = true"):
        run(UPDATES, engine=sites)


def with_key_of(name):
    def change(body):
        roster = IdentityRoster.model_validate_json(json.dumps(body["roster"]))
        roster = roster.model_copy(update={"keys": roster.keys | {name: bytes(32)}})
        body["roster"] = roster.model_dump(mode="json")
        body["context"]["roster"] = roster.fingerprint

    return change


@pytest.mark.parametrize(
    ("changes", "step", "cheat", "words"),
    [
        ({}, "advertise", with_key_of("stranger"), "does not train in this study"),
        ({"evaluation.external": ["c"]}, "advertise", with_key_of("c"), "does not train"),
        ({}, "advertise", lambda body: body["context"].update(min_cohort=1), "smaller than"),
        ({}, "advertise", lambda body: body["context"].update(invited=["a"]), "lacks this one"),
        ({}, "mask", lambda body: body["by_sender"].clear(), "smaller than"),
        (
            {"strategy.min_clients": 3},
            "advertise",
            lambda body: body["context"].update(min_cohort=2),
            "smaller than",
        ),
    ],
)
def test_a_site_holds_a_mock_server_to_the_studys_sites_and_threshold(
    run, sites, changes, step, cheat, words
):
    sites.before = lambda *at: at[2] == step and edit_requests(at[3], cheat)
    with pytest.raises(QuorumLostError, match=words):
        run(UPDATES | changes, engine=sites)
    assert not any(wire.MASKED + "update" in reply.content for *_, reply in sites.exchanged)


def test_a_site_takes_no_less_than_a_majority_of_those_invited(run, base, rows, tmp_path):
    five = DefaultSites([*base["data"]["sites"], rows("d", 70, 4), rows("e", 50, 5)], tmp_path)

    five.drop("de", 1, "mask")
    assert taking_part(run(UPDATES | {"rounds": 1}, engine=five)) == ["abc"]
    assert len(five.asked("a", "update")) == 1  # three of five need no second attempt

    def shrink(body):
        body["by_sender"] = {"b": body["by_sender"]["b"]}

    five.before = lambda *at: at[::2] == ("a", "mask") and edit_requests(at[3], shrink)
    left_out = run(UPDATES | {"rounds": 1}, engine=five).history[0]["left_out"]
    assert "smaller than the site accepts" in left_out["a"]


@pytest.mark.parametrize(
    "changes",
    [
        *({"strategy.name": name} for name in ("fedmr", "fedcross", "centralised", "toys:Median")),
        {"strategy.fraction": 0.3},
        {"evaluation.external": ["b", "c"]},
    ],
    ids=str,
)
def test_what_needs_single_updates_is_refused_with_the_way_out(run, changes):
    with pytest.raises(InputError, match="secure_aggregation = false"):
        run(changes | UPDATES, on_round=pytest.fail)


def test_the_server_command_exits_2_for_a_method_that_needs_single_updates(tmp_path, capsys):
    kits = str(tmp_path / "kits")
    with pytest.raises(SystemExit, match="0"):
        main(["provision", "--out", kits, "--server", "127.0.0.1:9092", "--sites", "a,b"])
    with pytest.raises(SystemExit, match="2"):
        main(["server", f"{kits}/server", "--set", "strategy.name=fedmr"])
    assert "secure_aggregation = false" in " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
def test_the_statement_and_the_report_say_what_was_masked(run):
    masked = run(UPDATES | {"rounds": 1})
    statement = masked.summary["privacy"]
    assert statement["secure_aggregation"] == "updates"
    assert "each site's own statistics" in statement["headline"]
    update, cohort = (own["what"] for own in statement["sent"] if own["protection"] != "none")
    assert update == "a model update" and cohort.startswith("for the table of the cohort")
    sent = {own["what"] for own in statement["sent"]}
    assert sent >= {"the update's norm", "its public identity key", "the training loss"}
    everything = run({"privacy.secure_aggregation": True, "rounds": 1})
    pages = [write_report(one.path).read_text(encoding="utf-8") for one in (masked, everything)]
    assert ["no metrics by site here" in " ".join(page.split()) for page in pages] == [False, True]
