import json

import numpy as np
import pytest
from safetensors import safe_open

import nucfl
from nucfl.errors import InputError
from nucfl.protocol.messages import DELIVER
from nucfl.protocol.records import size_of

MIXES = {"a": [0.8, 0.1, 0.1], "b": [0.1, 0.8, 0.1], "c": [0.1, 0.1, 0.8]}
PROMISED = {"decision.coverage": 0.8, "data.holdout": 0.3}


def draw(mix, count, seed):
    rng = np.random.default_rng(seed)
    y = rng.choice(3, count, p=mix)
    return (np.eye(3, 4)[y] + rng.normal(size=(count, 4))).astype("f4"), y


@pytest.fixture
def base(base, tmp_path):
    for seed, (name, mix) in enumerate(MIXES.items()):
        x, y = draw(mix, 300, seed)
        np.savez(tmp_path / f"{name}.npz", x=x, y=y)
    return base


def accuracy(model, mix):
    x, y = draw(mix, 2000, 9)
    return (model.predict_proba(x).argmax(1) == y).mean()


def stored_format(path):
    with safe_open(path / "model.safetensors", "np") as file:
        return json.loads(file.metadata()["nucfl"])["format"]


def test_each_simulated_site_gains_without_a_copy_of_the_weights(run):
    done = run({**PROMISED, "data.share": {"a": "none"}})
    for name, mix in MIXES.items():
        own = nucfl.load(done.path, site=name)
        assert accuracy(own, mix) > accuracy(nucfl.load(done.path), mix) + 0.1
    assert [path.name for path in done.path.glob("*.safetensors")] == ["model.safetensors"]
    with pytest.raises(InputError, match="no model of a site d"):
        nucfl.load(done.path, site="d")


def test_under_masks_each_site_still_gets_its_own_model(run):
    done = run({**PROMISED, "privacy.secure_aggregation": True})
    own = nucfl.load(done.path, site="b")
    assert accuracy(own, MIXES["b"]) > accuracy(nucfl.load(done.path), MIXES["b"]) + 0.1
    assert sum(own.card.class_mix) == pytest.approx(1)


def test_a_real_site_gets_the_simulated_ones_model_and_sends_nothing_for_it(
    run, real_sites, tmp_path
):
    sites, out = real_sites(), tmp_path / "own"
    sites.start("a", out, share="none")
    real = run(PROMISED, engine=sites)
    simulated = run({**PROMISED, "data.share": {"a": "none"}})
    own, twin = nucfl.load(out), nucfl.load(simulated.path, site="a")
    x, _ = draw(MIXES["a"], 20, 5)
    assert own.predict_proba(x) == pytest.approx(twin.predict_proba(x), abs=1e-6)
    assert own.card.set_threshold == twin.card.set_threshold is not None
    assert ", for a</h1>" in (out / "report.html").read_text()
    assert stored_format(out) == 2  # an older nucfl would ignore the correction
    replies = [r for _, m, r in sites.exchanged if m.metadata.message_type == DELIVER]
    assert [size_of(reply.content) for reply in replies] == [0, 0, 0]
    assert not (real.path / "sites.json").exists()


def test_a_site_that_was_away_gets_its_model_alone_and_nothing_else_changes(
    run, real_sites, tmp_path
):
    sites, changes = real_sites(), {"strategy.timeout": 0.2, "strategy.name": "ccvr"}
    sites.start("b", share="samples")

    def leave(record):
        if record["round"] == 2:
            sites.offline.add("c")

    sites.start("a", tmp_path / "on-time")
    first = run(changes, engine=sites, on_round=leave)
    assert first.summary["undelivered"] == ["c"]
    before = (first.path / "model.safetensors").read_bytes()

    sites.offline = {"a", "b"}
    sites.start("c", tmp_path / "late")
    again = run({**changes, "strategy.timeout": 5}, first.path, sites, resume=True)
    assert again.summary == first.summary | {"undelivered": []}
    assert (first.path / "model.safetensors").read_bytes() == before
    late, federation = nucfl.load(tmp_path / "late"), nucfl.load(first.path)
    assert accuracy(late, MIXES["c"]) > accuracy(federation, MIXES["c"]) + 0.05
    for name, tensor in federation.module.state_dict().items():
        assert (late.module.state_dict()[name] == tensor).all()
