"""nucfl client --max-steps: a slow device does less, and the algorithms allow for it."""

import numpy as np
import pytest

from nucfl.errors import InputError
from nucfl.protocol.records import ARRAYS, EFFECTIVE_STEPS, METRICS, from_record

ALL_ROWS = {"data.holdout": 0, "data.test": 0, "training.keep": "last", "posthoc.method": "none"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fedavg", "fedprox", "fednova", "scaffold", "feddyn"])
def test_a_cap_of_one_epochs_steps_is_one_epoch(run, real_sites, name):
    settings = {**ALL_ROWS, "strategy.name": name}
    capped = real_sites()
    for site, rows in {"a": 60, "b": 90, "c": 40}.items():
        capped.start(site, max_steps=-(-rows // 16))
    short = run(settings | {"training.epochs": 1}, engine=real_sites())
    assert np.array_equal(
        run(settings | {"training.epochs": 4}, engine=capped).vector, short.vector
    )


def test_fednova_gives_a_slow_site_its_whole_weight(run, real_sites):
    sites = real_sites()
    sites.start("b", max_steps=2)
    settings = {**ALL_ROWS, "strategy.name": "fednova", "training.momentum": 0, "rounds": 2}
    run(settings, engine=sites)
    rows, steps, direction = {"a": 60, "b": 90, "c": 40}, {"a": 8, "b": 2, "c": 6}, 0
    for site in rows:
        (message, reply), (later, _) = sites.asked(site, "update")
        start, trained = (from_record(m.content[ARRAYS])["parameters"] for m in (message, reply))
        assert reply.content[METRICS][EFFECTIVE_STEPS] == steps[site]
        direction += rows[site] / 190 * (start - trained) / steps[site]
    mean_steps = sum(rows[site] * steps[site] for site in rows) / 190
    after = from_record(later.content[ARRAYS])["parameters"]
    np.testing.assert_allclose(after, start - mean_steps * direction, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [32, 8])
def test_a_slow_site_joins_a_masked_sum(run, real_sites, bits):
    def train(masks):
        sites = real_sites()
        sites.start("b", max_steps=2)
        settings = {"strategy.name": "fednova", "training.update_bits": bits, "rounds": 1}
        return run({**ALL_ROWS, **settings, "privacy.secure_aggregation": masks}, engine=sites)

    np.testing.assert_allclose(train("updates").vector, train(False).vector, atol=1e-6)


def test_a_cap_may_not_make_an_update_about_a_handful_of_people(run, real_sites):
    sites = real_sites()
    sites.start("b", max_steps=1, min_rows=5)
    with pytest.raises(InputError, match=r"b: a setting is past a limit .*training\.batch_size"):
        run({"training.batch_size": 8}, engine=sites)
    assert run({"training.batch_size": 10}, engine=sites).history[0]["clients"].keys() == {*"abc"}
