"""What real sites send in a masked run, to an honest server and to a mock one that is not."""

import masked_sites
import numpy as np
import pytest
from flwr.app import ConfigRecord
from masked_sites import MASKED, edit_requests, recorded, step_of
from real_sites import PRIVATE
from scipy.stats import chisquare

from nucfl.agreement.reference import Verdict
from nucfl.errors import QuorumLostError
from nucfl.privacy.secagg import wire
from nucfl.protocol import records
from nucfl.protocol.messages import ENVELOPE, Instruction
from nucfl.protocol.records import from_record, to_record
from nucfl.protocol.requests import Description

EVERYTHING = {
    "rounds": 2,
    "model.name": "toys:normed",
    "strategy.name": "scaffold",
    "calibration.loss": "global-dca",
    "decision.coverage": 0.8,
}

sites = masked_sites.sites


def own_values(plain):
    """From a plain run, by kind: the forms in which each of the sites' values travelled."""
    found = {"update": [], "answer": [], "moment": [], "loss": []}
    for request, sums in (answer for name in plain.paths for answer in plain.answers(name)):
        for array in sums.values():
            kind = "moment" if request == "input-moments" else "answer"
            found[kind] += [value.tobytes() for value in array[array % 1 != 0][:5]]
    for _, reply in (pair for name in plain.paths for pair in plain.asked(name, "update")):
        for record in (records.ARRAYS, records.EXTRA + "control-change"):
            found["update"].append(from_record(reply.content[record])["parameters"][:2].tobytes())
        found["loss"].append(str(reply.content[records.METRICS]["loss"]).encode()[:10])
    return found


@pytest.mark.slow
def test_the_recorded_traffic_holds_no_sites_own_values(run, sites, real_sites):
    plain = real_sites()
    run(EVERYTHING, engine=plain), run(EVERYTHING | MASKED, engine=sites)
    open_traffic, masked_traffic = recorded(plain), recorded(sites)
    for kind, values in own_values(plain).items():
        assert values and all(value in open_traffic for value in values), kind
        assert not any(value in masked_traffic for value in values), kind

    vectors = []
    for _, _, reply in sites.exchanged:
        content = dict(reply.content)
        fields = dict(content.pop(ENVELOPE, {}))
        if text := fields.pop("description.text", None):
            own = Description.model_validate_json(text).model_dump(exclude_defaults=True)
            assert set(own) == {"data_schema", "examples", "share", "digest"}
            assert own["data_schema"].pop("moments") == [{}] * 4
            assert set(own["data_schema"]) == {"kind", "shape", "classes", "rows", "min_rows"}
        if text := fields.pop("reference.text", None):
            assert Verdict.model_validate_json(text) == Verdict()
        assert set(fields) <= {"masking.text"} and all(n.startswith(wire.MASKED) for n in content)
        vectors += [from_record(record)[wire.VECTOR] for record in content.values()]
    # Unmasked, a fixed-point vector would be mostly the bytes 0 and 255.
    assert len(vectors) >= 3 * 7
    assert all(chisquare(np.bincount(v >> 4, minlength=16)).pvalue > 1e-9 for v in vectors)
    assert all("a model update, masked" in "".join(log) for log in sites.logs.values())


def test_the_log_says_that_a_masked_sum_was_noised_first(run, sites):
    run(PRIVATE | MASKED | {"rounds": 1}, engine=sites)
    assert any("sent a model update, noised and masked" in line for line in sites.logs["a"])


def another_model(message):
    arrays = from_record(message.content[records.ARRAYS])
    message.content[records.ARRAYS] = to_record({name: 0 * array for name, array in arrays.items()})


def another_rate(message):
    envelope = dict(message.content[ENVELOPE])
    assert '"lr":0.05' in envelope["plan"]
    plan = envelope["plan"].replace('"lr":0.05', '"lr":1e-30')
    message.content[ENVELOPE] = ConfigRecord(envelope | {"plan": plan})


def another_penalty(message):
    message.content[records.PENALTY] = ConfigRecord(
        {**message.content[records.PENALTY], "scale": 9.0}
    )


def swapped_key(message):
    edit_requests(message, lambda body: body["keys"]["b"].update(masking="A" * 43 + "="))


def smaller_cohort(message):
    edit_requests(message, lambda body: body["by_sender"].pop("b"))


def other_cohort(message):
    edit_requests(message, lambda body: body["cohort"].remove("b"))


@pytest.mark.parametrize(
    ("step", "cheat", "words"),
    [
        ("share", swapped_key, "a signature is not its site's"),
        ("mask", another_model, "not those that the whole cohort signed"),
        ("mask", another_rate, "not those that the whole cohort signed"),
        ("mask", another_penalty, "not those that the whole cohort signed"),
        ("mask", smaller_cohort, "smaller than the site accepts"),
        ("confirm", other_cohort, "smaller than the site accepts"),
    ],
)
def test_a_server_that_cheats_one_site_gets_no_share_that_opens_the_round(
    run, sites, step, cheat, words
):
    sites.before = lambda *at: at[:3] == ("a", 1, step) and cheat(at[3])
    with pytest.raises(QuorumLostError, match=f"a: it refused, because .*{words}"):
        run(MASKED, engine=sites)
    in_round = [
        (name, step_of(message).step, reply)
        for name, message, reply in sites.exchanged
        if step_of(message) and Instruction.read(message).round == 1
    ]
    assert not any(taken == "unmask" for _, taken, _ in in_round)
    sent = {record for name, _, reply in in_round if name == "a" for record in reply.content}
    assert step == "confirm" or sent == {ENVELOPE}
    assert words in sites.logs["a"][-1]


def test_a_request_without_masks_in_a_masked_run_is_refused(run, sites, tmp_path):
    run(MASKED | {"rounds": 1}, engine=sites)
    for request in ("input-moments", "update", "slopes"):
        [(message, _)] = sites.asked("a", request)
        message.content["nucfl"]["step"] = ""
        reply = sites.send_again("a", message)
        assert reply.has_error() and "needs-masks" in reply.error.reason


def test_frozen_tensors_that_are_not_the_plans_are_refused(run, sites):
    def before(name, number, step, message):
        if name == "a" and records.FROZEN in message.content:
            frozen = from_record(message.content[records.FROZEN])
            message.content[records.FROZEN] = to_record({k: 0 * v for k, v in frozen.items()})

    sites.before = before
    with pytest.raises(QuorumLostError, match="needs 3 sites, and only 2"):
        run(MASKED | {"model.name": "toys:partly_frozen"}, engine=sites)
