"""What leaves a real site, read from the replies themselves."""

import json
import re

import numpy as np
import pytest
from flwr.app import Error, Message

import nucfl
from nucfl import InputError, RunError
from nucfl.calibration.query import Query
from nucfl.protocol.records import from_record, size_of


def answered(sites, name):
    return {request for request, _ in sites.answers(name)} - {"input-moments"}


def test_custom_code_needs_the_operators_leave(run, real_sites):
    sites = real_sites()
    sites.start("b", allow=[])
    with pytest.raises(InputError, match=r"b: .*--allow toys:small"):
        run(engine=sites)
    sites.start("b", allow=["toys:small"])
    assert np.array_equal(run(engine=sites).vector, run().vector)


def test_an_unexpected_error_leaves_as_its_type_alone(run, rows, real_sites, caplog):
    sites = real_sites([rows("ill", 7)])
    settings = {"data": {"holdout": 0, "test": 0}, "calibration.loss": "toys:fails_on_seven_rows"}
    with pytest.raises(RunError, match="ValueError") as raised:
        run(settings, engine=sites)
    assert "4711" not in str(raised.value) + str(sites.logs) and "4711" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "share, expected",
    [
        ("none", set()),
        ("statistics", {"test", "gap", "selection", "slopes", "scores", "assessment", "outputs"}),
    ],
)
def test_a_server_cannot_widen_a_sites_policy(run, real_sites, monkeypatch, share, expected):
    monkeypatch.setattr("nucfl.server.roster.Roster.consenting", lambda self, _: sorted(self.nodes))
    sites = real_sites()
    sites.start("a", share=share)
    greedy = {"calibration.loss": "global-dca", "decision.coverage": 0.5}
    run(greedy, engine=sites)
    result = run({**greedy, "posthoc.source": "donated"}, engine=sites)
    assert answered(sites, "a") == expected | ({"profile", "tails"} if expected else set())
    assert ("loss" in result.history[0]["clients"]["a"]) == (share != "none")
    assert any(
        f"Withheld: logits and labels of up to 5 holdout rows (share = {share})" in line
        for line in sites.logs["a"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("share", ["none", "statistics"])
def test_the_log_has_a_line_for_each_reply_with_its_size_and_its_loss(run, real_sites, share):
    sites = real_sites()
    sites.start("a", share=share)
    run(engine=sites)
    replies = [reply for name, _, reply in sites.exchanged if name == "a"]
    assert "approved by" in sites.logs["a"][0]
    for line, reply in zip(sites.logs["a"][1:], replies, strict=True):
        assert int(re.search(r"\((\d+) bytes\)", line)[1]) == size_of(reply.content)
        has_loss = "loss" in reply.content.get("metrics", {})
        assert (
            ("the training loss" in line)
            == has_loss
            == (share != "none" and "model update" in line)
        )
    assert sum("a model update" in line for line in sites.logs["a"]) == 3


@pytest.mark.parametrize(
    "narrowing",
    [{"holdout": 0.999, "test": 0}, {"holdout": 0.4, "test": 0.55}, {"limit": 2}],
    ids=str,
)
def test_a_site_refuses_a_plan_that_leaves_it_a_handful_of_rows(run, real_sites, narrowing):
    sites = real_sites()
    with pytest.raises(InputError, match="too few rows"):
        run({"data": narrowing}, engine=sites)
    assert all(reply.has_error() for *_, reply in sites.exchanged)


def test_a_tiny_site_needs_only_half_of_its_rows(run, rows, real_sites):
    sites = real_sites([rows("tiny", 12)])
    result = run({"data": {"holdout": 0.25, "test": 0.25}}, engine=sites)
    assert result.summary["sites"]["tiny"]["examples"] == 6


def test_a_simulation_stops_where_every_real_site_would_refuse(run, caplog):
    with pytest.raises(InputError, match="leaves 1 of this site's 60 rows"):
        run({"data": {"holdout": 0.999, "test": 0}})
    run({"data": {"holdout": 0.8, "test": 0}})
    assert "A real site would refuse this plan. c:" in caplog.text


@pytest.mark.slow
def test_min_rows_withholds_each_sum_over_fewer(run, real_sites):
    sites = real_sites()
    sites.start("a", min_rows=12, share="samples")  # 12 rows in its holdout, and 12 to test
    summary = run({"decision.coverage": 0.5}, engine=sites).summary
    assert answered(sites, "a") == {"profile", "tails", "test", "assessment", "cohort-column"}
    assert summary["scope"]["decision"] == {"sites": ["b", "c"], "missing": ["a"]}
    assert "(--min-rows 12)" in str(sites.logs["a"])
    run({"posthoc.source": "donated"}, engine=sites)
    assert "samples" in answered(sites, "a")  # the operator has consented to those single rows
    sites.start("a", min_rows=37)
    with pytest.raises(InputError, match=r"a: .*too few rows"):
        run(engine=sites)


def test_min_rows_removes_a_small_class_from_ccvrs_moments(run, real_sites):
    sites = real_sites()
    sites.start("b", share="samples", min_rows=18)
    run({"strategy.name": "ccvr"}, engine=sites)
    [sent] = [sums for request, sums in sites.answers("b") if request == "moments"]
    withheld = sent["count"] == 0
    assert withheld.any() and (sent["count"][~withheld] >= 18).all()
    assert not sent["products"][withheld].any()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_no_cell_is_in_any_reply_or_log_whatever_the_server_names(run, real_sites, tmp_path, seed):
    rng = np.random.default_rng(seed)
    secrets = [f"zq{rng.integers(10**8):08d}" for _ in range(120)]
    lines = ["name,note,ward,age,label"] + [
        f"{secrets[i]},{secrets[60 + i]} was seen,{'ab'[i % 2]},{20 + i % 9},{label}"
        for i, label in enumerate(["ill", "well", "ill"] * 20)
    ]
    (path := tmp_path / "site.csv").write_text("\n".join(lines))
    words = ["name", "note", "ward", "age", "label", "ill", "absent", secrets[3]]
    sites = real_sites([path])
    for _ in range(6):
        data = {"label": str(rng.choice(words))}
        for key in ("categorical", "ignore", "numeric"):
            data[key] = rng.choice(words[:-1], rng.integers(3), replace=False).tolist()
        try:
            run({"data": data, "rounds": 1, "model.name": "mlp"}, engine=sites)
        except InputError as error:
            assert "zq" not in str(error)
    for *_, reply in sites.exchanged:
        sent = (
            reply.error.reason if reply.has_error() else str(dict(reply.content.get("nucfl", {})))
        )
        assert "zq" not in sent
    assert "zq" not in str(sites.logs) and len(sites.exchanged) >= 6


def edit_envelopes(sites, edit):
    def push(messages, true=sites.push_messages):
        for message in messages:
            edit(message.content["nucfl"])
        return true(messages)

    sites.push_messages = push


@pytest.mark.parametrize("section", ["training", "strategy", "calibration", "telepathy"])
def test_a_key_that_a_site_does_not_know_asks_for_an_update(run, real_sites, section):
    def add_a_key(envelope):
        plan = json.loads(envelope["plan"])
        plan["settings"].setdefault(section, {})["warp"] = 9
        envelope["plan"] = json.dumps(plan)

    edit_envelopes(sites := real_sites(), add_a_key)
    with pytest.raises(InputError, match="install the same version on both"):
        run(engine=sites)


def test_a_site_names_both_versions_when_the_server_speaks_another_protocol(
    run, real_sites, caplog
):
    edit_envelopes(sites := real_sites(), lambda sent: sent.update(version=99, release="9.1"))
    with pytest.raises(InputError, match=f"It runs nucfl {nucfl.__version__}, and the server"):
        run(engine=sites)
    assert f"runs nucfl {nucfl.__version__}, which" in caplog.text and "nucfl 9.1" in caplog.text


def test_the_server_names_both_versions_when_a_site_runs_the_first_release(run, real_sites):
    refusal = Error(101, '{"fault":{"code":"update-nucfl"}}')  # as that release words it
    (sites := real_sites()).sites["b"].handle = lambda sent, _: Message(refusal, reply_to=sent)
    with pytest.raises(InputError, match=f"b: .*0.1.0, and the server nucfl {nucfl.__version__}"):
        run(engine=sites)


def test_a_statistic_that_a_site_does_not_know_asks_for_an_update(run, real_sites, monkeypatch):
    class Novel(Query):
        name = wording = "novel"

    monkeypatch.setattr("nucfl.calibration.posthoc.temperature.Slopes", lambda **_: Novel())
    with pytest.raises(RunError, match="install the same version on both"):
        run(engine=real_sites())


def test_the_plan_holds_every_key_that_a_site_works_by_and_no_path(run, real_sites, tmp_path):
    run({"posthoc.rounds": 7}, engine=(sites := real_sites()))
    plan = sites.exchanged[-1][1].content["nucfl"]["plan"]
    settings = json.loads(plan)["settings"]
    assert (settings["training"]["lr"], settings["training"]["momentum"]) == (0.05, 0.9)
    assert settings["posthoc"]["rounds"] == 7 and str(tmp_path) not in plan


def test_the_penalty_record_is_the_one_that_the_site_trains_with(run, real_sites):
    run({"calibration": {"loss": "mdca", "scale": 3}}, engine=(sites := real_sites()))
    record = next(m for _, m, _ in sites.exchanged if "nucfl-penalty" in m.content).content[
        "nucfl-penalty"
    ]
    assert (record["loss"], record["scale"]) == ("mdca", 3)


@pytest.mark.slow
@pytest.mark.parametrize("model, times", [("toys:partly_frozen", 1), ("toys:pretrained", 0)])
def test_frozen_tensors_travel_once_or_not_at_all(run, real_sites, model, times):
    result = run({"model.name": model}, engine=(sites := real_sites()))
    sent = [m.content for name, m, _ in sites.exchanged if name == "a"]
    assert sum("nucfl-frozen" in content for content in sent) == times
    assert from_record(sent[-1]["arrays"]).keys() == {"parameters"}
    assert result.history[-1]["bytes_sent"] < result.vector.nbytes / 10
    assert (result.weights["0.1.running_var"] == 1).all()
    with pytest.MonkeyPatch.context() as patch:  # the same run, with every tensor sent each round
        patch.setattr("nucfl.models.network.FROZEN", "buffers")
        assert run({"model.name": model}).vector == pytest.approx(result.vector, abs=1e-6)
