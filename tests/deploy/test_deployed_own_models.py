"""Real sites on loopback each end with a model and a report."""

import numpy as np
import pytest

import nucfl

pytestmark = pytest.mark.slow
OPTIONS = (("a", ()), ("b", ()), ("c", ("--share", "none")))


def test_three_sites_end_with_their_models_though_one_was_away(deployed):
    settings = "rounds=2", "decision.coverage=0.7", "data.holdout=0.3", "strategy.timeout=15"
    deployed.hold("c", 2)
    sites = {name: deployed.site(name, "--out", f"own-{name}", *more) for name, more in OPTIONS}
    for site in sites.values():
        site.says("Waiting for")
    server = deployed.server(*settings)
    deployed.wait_until_held("c", 2)
    sites["c"].kill()
    for process in (server, sites["a"], sites["b"]):
        process.exits_with(0)
    before = deployed.summary()
    assert before["undelivered"] == ["c"]

    late = [deployed.resume("--set=strategy.timeout=120"), deployed.site("c", "--share", "none")]
    for process in late:
        process.exits_with(0)
    assert deployed.summary() == before | {"undelivered": []}
    federation, x = nucfl.load(deployed.run), np.load(deployed.folder / "a.npz")["x"]
    folders = {"a": "own-a", "b": "own-b", "c": "kits/c/state/model"}
    for name, folder in folders.items():
        own = nucfl.load(deployed.folder / folder)
        assert own.card.site == name and own.card.has_sets
        assert not np.allclose(own.predict_proba(x), federation.predict_proba(x))
        assert f"for {name}</h1>" in (deployed.folder / folder / "report.html").read_text()
