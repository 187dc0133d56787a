"""What real sites send in a masked run, to an honest server and to a mock one that is not."""

import json

import masked_sites
import numpy as np
import pytest
from flwr.app import Array, ConfigRecord, Message, RecordDict
from masked_sites import MASKED
from scipy.stats import chisquare

from nucfl.client.gate import Gate
from nucfl.client.reply import Reply
from nucfl.client.state import DiskStore
from nucfl.config.policy import SitePolicy
from nucfl.errors import QuorumLostError
from nucfl.protocol import records
from nucfl.protocol.masking import MASKING, VECTORS, Replies, Requests
from nucfl.protocol.messages import ENVELOPE, Description
from nucfl.protocol.records import from_record, to_record

EVERYTHING = {
    "rounds": 2,
    "model.name": "toys:normed",
    "strategy.name": "scaffold",
    "calibration.loss": "global-dca",
    "decision.coverage": 0.8,
}

sites = masked_sites.sites


def recorded(sites):
    """Every byte of every reply, with numbers as text."""
    parts = []
    for _, _, reply in sites.exchanged:
        for value in (value for record in reply.content.values() for value in record.values()):
            value = value.data if isinstance(value, Array) else value
            parts.append(value if isinstance(value, bytes) else str(value).encode())
    return b"".join(parts)


def own_values(plain):
    """From a plain run, by kind: the forms in which each of the sites' values travelled."""
    found = {"update": [], "answer": [], "moment": [], "loss": []}
    for _, _, reply in plain.exchanged:
        envelope = reply.content.get(ENVELOPE, {})
        if "description" in envelope:
            moments = Description.model_validate_json(envelope["description"]).data_schema.moments
            found["moment"] += [str(v).encode()[:10] for m in moments for v in (m.mean, m.squares)]
        if "answers" in envelope:
            for sums in records.unpack(envelope["answers"]).values():
                found["answer"] += [value.tobytes() for value in sums[sums % 1 != 0][:5]]
        if records.CONTRIBUTION in reply.content:
            for vector in from_record(reply.content[records.CONTRIBUTION]).values():
                found["update"] += [vector[:2].tobytes()] if vector.size > 1 else []
            found["loss"].append(str(reply.content[records.METRICS]["loss"]).encode()[:10])
    return found


def test_the_recorded_traffic_holds_no_sites_own_values(run, sites, real_sites):
    plain = real_sites()
    run(EVERYTHING, engine=plain), run(EVERYTHING | MASKED, engine=sites)
    open_traffic, masked_traffic = recorded(plain), recorded(sites)
    for kind, values in own_values(plain).items():
        assert values and all(value in open_traffic for value in values), kind
        assert not any(value in masked_traffic for value in values), kind

    vectors = []
    for _, _, reply in sites.exchanged:
        if ENVELOPE in reply.content:
            assert {name: list(record) for name, record in reply.content.items()} == {
                ENVELOPE: ["description"]
            }
            own = json.loads(reply.content[ENVELOPE]["description"])
            assert set(own) <= {"data_schema", "examples", "share", "digest", "rows_hash"}
            assert own["data_schema"].pop("moments") == [{}] * 4
            assert set(own["data_schema"]) == {"kind", "shape", "classes", "rows"}
        elif reply.content:
            assert set(reply.content) <= {MASKING, VECTORS}
            vectors += Replies.read(reply).vectors.values()
    # Unmasked, a fixed-point vector would be mostly the bytes 0 and 255.
    assert len(vectors) >= 3 * 7
    assert all(chisquare(np.bincount(v >> 4, minlength=16)).pvalue > 1e-9 for v in vectors)
    assert all("under masks: a model update" in "".join(log) for log in sites.logs.values())


@pytest.mark.parametrize("is_noised", [False, True])
def test_the_log_says_whether_a_masked_sum_was_noised(is_noised):
    log, replies = [], Replies("mask", vectors={"update": np.zeros(8, np.uint8)})
    asked = Message(RecordDict(), 2, "train")
    Gate(SitePolicy(), log.append).send(Reply(masked=replies), asked, 1, is_noised)
    assert ("noised before it was masked" in log[0]) == is_noised


def edit_requests(message, change):
    asked = Requests.read(message)
    bodies = {label: json.loads(text) for label, text in asked.by_label.items()}
    for body in bodies.values():
        change(body)
    texts = {label: json.dumps(body) for label, body in bodies.items()}
    message.content[MASKING] = asked.model_copy(update={"by_label": texts}).to_record()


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
        (name, Replies.read(reply))
        for name, message, reply in sites.exchanged
        if MASKING in message.content and Requests.read(message).round == 1
    ]
    assert not any(replies.step == "unmask" for _, replies in in_round)
    assert step == "confirm" or not any(r.vectors for name, r in in_round if name == "a")
    assert words in sites.logs["a"][-1]


def test_a_request_without_masks_in_a_masked_run_is_refused(run, sites, tmp_path):
    run(MASKED | {"rounds": 1}, engine=sites)
    kinds = {m.metadata.message_type: m for name, m, _ in sites.exchanged if name == "a"}
    for kind in ("train", "query.ask"):
        content = RecordDict({k: v for k, v in kinds[kind].content.items() if k != MASKING})
        store = DiskStore(tmp_path / "state/a")
        reply = sites.sites["a"].handle(Message(content, 2, kind), store, sites.maskers["a"])
        assert reply.has_error() and "needs-masks" in reply.error.reason


def test_frozen_tensors_that_are_not_the_plans_are_refused(run, sites):
    def before(name, number, step, message):
        if name == "a" and records.FROZEN in message.content:
            frozen = from_record(message.content[records.FROZEN])
            message.content[records.FROZEN] = to_record({k: 0 * v for k, v in frozen.items()})

    sites.before = before
    with pytest.raises(QuorumLostError, match="got 2 valid updates and needs 3"):
        run(MASKED | {"model.name": "toys:partly_frozen"}, engine=sites)
