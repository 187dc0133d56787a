import numpy as np
import pytest
import torch
import toys

from nucfl.calibration.losses import LOSSES
from nucfl.calibration.penalties import PENALTIES
from nucfl.calibration.similarity import Similarity
from nucfl.runtime.seeds import derive_seed
from nucfl.strategies.algorithms import ALGORITHMS

PLAIN = {"calibration.loss": "none"}


def same(first, second, tolerance=1e-6):
    return np.allclose(first.vector, second.vector, atol=tolerance, rtol=0)


@pytest.fixture
def equal(rows):
    return {"data.sites": [rows(name, 60, seed) for seed, name in enumerate("xyz")]}


@pytest.mark.slow
@pytest.mark.parametrize("name, expected", [("fedavg", 2.667), ("scaffold", 3), ("feddyn", 3)])
def test_the_quadratic_pair_through_the_whole_product(run, tmp_path, name, expected):
    for label in (0, 1):
        np.savez(tmp_path / f"q{label}.npz", x=np.ones((4, 1), "f4"), y=np.full(4, label))
    settings = {
        "rounds": 40,
        "data": {"sites": [str(tmp_path / f"q{k}.npz") for k in (0, 1)], "holdout": 0, "test": 0},
        "model.name": "toys:OneWeight",
        "calibration.loss": "toys:quadratic_pair",
        "training": {"epochs": 10, "lr": 0.05, "momentum": 0, "weight_decay": 0},
        "strategy": {"name": name} | ({"alpha": 1} if name == "feddyn" else {}),
    }
    assert run(settings).weights["w"].item() == pytest.approx(expected, abs=1e-3)


def by_hand(paths, steps, start=None, **sgd):
    """Full-batch training on the pooled rows with torch's own optimiser."""
    x, y = (np.concatenate([np.load(path)[key] for path in paths]) for key in "xy")
    x = torch.tensor((x - x.mean(0)) / x.std(0))
    torch.manual_seed(derive_seed(0, "model"))
    model = toys.small((4,), 3)
    if start is not None:
        in_order = [parameter for _, parameter in sorted(model.named_parameters())]
        torch.nn.utils.vector_to_parameters(torch.tensor(start), in_order)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, weight_decay=1e-4, **sgd)
    for _ in range(steps):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(x), torch.tensor(y)).backward()
        optimiser.step()
    return np.concatenate([v.numpy().ravel() for _, v in sorted(model.state_dict().items())])


FULL_BATCH = {**PLAIN, "training.batch_size": 1000, "data.holdout": 0, "data.test": 0}


def test_rounds_of_one_full_batch_step_are_gradient_descent_on_the_pooled_rows(run, base):
    federated = run({**FULL_BATCH, "training.epochs": 1})
    assert federated.vector == pytest.approx(by_hand(base["data"]["sites"], 3), abs=1e-5)


def test_centralised_training_equals_torchs_sgd_with_momentum(run, base):
    pooled = run({**FULL_BATCH, "rounds": 1, "training.epochs": 6, "strategy.name": "centralised"})
    assert list(pooled.history[0]["clients"]) == ["pooled"]
    assert pooled.vector == pytest.approx(by_hand(base["data"]["sites"], 6, momentum=0.9), abs=1e-5)


@pytest.mark.parametrize(
    "neutral, active",
    [
        ({"name": "fedprox", "mu": 0}, {"name": "fedprox"}),
        ({"name": "fedsam", "radius": 0}, {"name": "fedsam"}),
        ({"name": "fedlc", "tau": 0}, {"name": "fedlc"}),
        ({"name": "toys:Damped", "step": 1}, {"name": "toys:Damped"}),
    ],
)
def test_an_algorithm_at_its_neutral_setting_is_fedavg_buffers_included(run, neutral, active):
    model = {"model.name": "toys:normed"}
    fedavg = run(model)
    assert same(run({**model, "strategy": neutral}), fedavg, 1e-5)
    assert not same(run({**model, "strategy": active}), fedavg, 1e-4)


def test_fedprox_with_one_local_step_is_fedavg(run):
    one_step = {"training.epochs": 1, "training.batch_size": 1000}
    assert same(run({**one_step, "strategy.name": "fedprox"}), run(one_step))


@pytest.mark.slow
def test_fednova_with_equal_steps_is_fedavg(run, equal):
    assert same(run({**equal, "strategy.name": "fednova"}), run(equal))
    assert not same(run({"strategy.name": "fednova"}), run())


def test_scaffolds_first_round_is_fedavg(run):
    assert same(run({"rounds": 1, "strategy.name": "scaffold"}), run({"rounds": 1}))
    assert not same(run({"strategy.name": "scaffold"}), run())


@pytest.mark.slow
def test_fedspeed_without_a_radius_is_feddyn_on_equal_sites(run, equal):
    feddyn = run({**equal, "strategy.name": "feddyn"})
    assert same(run({**equal, "strategy": {"name": "fedspeed", "radius": 0}}), feddyn, 1e-5)
    assert same(run({**equal, "strategy": {"name": "fedspeed", "blend": 0}}), feddyn, 1e-5)
    assert not same(run({**equal, "strategy.name": "fedspeed"}), feddyn, 1e-4)


def test_ccvr_never_unlearns_a_class_that_it_could_not_see(run, base):
    own = np.load(path := base["data"]["sites"][0])
    np.savez(path, x=own["x"], y=own["y"] % 2)
    ccvr = run({"strategy.name": "ccvr", "data.share": {"a": "samples"}})
    assert np.array_equal(ccvr.vector, run().vector)
    assert "only 2 of the 3" in " ".join(ccvr.summary["notes"])


def test_ccvr_changes_the_last_layer_alone(run):
    ccvr, fedavg = run({"strategy.name": "ccvr", "data.share": "samples"}).weights, run().weights
    changed = {name for name in ccvr if not np.array_equal(ccvr[name], fedavg[name])}
    assert changed == {"2.weight", "2.bias"}


@pytest.mark.slow
@pytest.mark.parametrize("zero", [{"weight": 0}, {"scale": 0}, {"loss": "global-dca", "scale": 0}])
def test_a_zero_weight_is_the_plain_algorithm(run, zero):
    assert same(run({"calibration": zero}), run(PLAIN), 0)
    assert not same(run(), run(PLAIN))


def test_beta_is_the_cosine_of_the_first_step_with_the_previous_update(run, base):
    lone = {
        **FULL_BATCH,
        "calibration": {"weight": "cosine"},
        "data.sites": base["data"]["sites"][:1],
    }
    del lone["calibration.loss"]
    start, after_one = (by_hand(lone["data.sites"], steps, momentum=0.9) for steps in (0, 2))
    first_step = after_one - by_hand(lone["data.sites"], 1, start=after_one)
    previous = start - after_one
    cosine = first_step @ previous / np.linalg.norm(first_step) / np.linalg.norm(previous)
    beta = run({**lone, "rounds": 2}).history[1]["clients"]["a"]["beta"]
    assert beta == pytest.approx(cosine / 2, abs=1e-4) and cosine < 0.9999


@pytest.mark.parametrize("reverse, later", [(False, 0.25), (True, 4.0)])
def test_the_logged_beta_is_the_mean_over_steps_before_scale(run, monkeypatch, reverse, later):
    monkeypatch.setattr(Similarity, "__call__", lambda self, update: 0.25)
    first, second, _ = run({"calibration.scale": 3, "calibration.reverse": reverse}).history
    assert {site["beta"] for site in first["clients"].values()} == {0}
    for site in second["clients"].values():
        steps = 2 * -(-site["examples"] // 16)
        assert site["beta"] == pytest.approx(later * (steps - 1) / steps)


def test_a_lone_site_taking_small_steps_resembles_its_previous_update(run, base):
    lone = {"data.sites": base["data"]["sites"][:1], "calibration.weight": "cosine"}
    small_steps = {"batch_size": 1000, "lr": 1e-3, "epochs": 4}
    beta = run({**lone, "training": small_steps}).history[1]["clients"]["a"]["beta"]
    assert beta == pytest.approx(3 / 4, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cosine", "linear-cka", "rbf-cka"])
def test_half_precision_moves_beta_by_under_a_hundredth(run, monkeypatch, kind):
    settings = {"model.name": "mlp", "calibration.weight": kind, "training.lr": 1e-5}

    def betas():
        return [site["beta"] for line in run(settings).history for site in line["clients"].values()]

    halved = betas()
    monkeypatch.setattr("nucfl.strategies.nucfl.half_precision", lambda update: update)
    monkeypatch.setattr("nucfl.strategies.nucfl.np.float16", np.float32)
    assert halved == pytest.approx(betas(), abs=0.01) and max(halved) > 0.05


def test_the_broadcast_update_costs_half_the_model(run):
    wide = {"model.name": "mlp", "rounds": 2}
    nucfl, plain = run(wide), run({**wide, **PLAIN})
    extra = nucfl.history[1]["bytes_sent"] - plain.history[1]["bytes_sent"]
    assert 0.5 <= extra / (3 * nucfl.vector.nbytes) <= 0.51
    assert nucfl.history[0]["bytes_received"] == pytest.approx(3 * nucfl.vector.nbytes, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("loss", list(PENALTIES))
@pytest.mark.parametrize("name", sorted(set(ALGORITHMS) - {"centralized"}))
def test_every_algorithm_lowers_the_loss_with_every_penalty_and_batch_norm(run, name, loss):
    choice = {"strategy.name": name, "calibration.loss": loss, "data.share": "samples"}
    if name in ("fedadam", "fedyogi"):  # at their default rate, four rounds move a weight by 0.04
        choice["strategy.server_lr"] = 0.1
    result = run({**choice, "model.name": "toys:normed", "rounds": 4})
    plain = run({**choice, **PLAIN, "model.name": "toys:normed", "rounds": 4})
    assert result.summary["raw"]["nll"] < 0.9 * np.log(3) and not same(result, plain, 1e-4)
    assert result.summary["raw"]["accuracy"] > plain.summary["raw"]["accuracy"] - 0.1
    assert 0 < result.summary["mean_beta"] <= 1
    counter = result.weights["1.num_batches_tracked"]
    assert (counter.shape, counter.dtype) == ((), np.int64)
    state = {key: torch.tensor(value) for key, value in result.weights.items()}
    toys.normed((4,), 3).load_state_dict(state, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("loss", sorted(set(LOSSES) - {"none"}))
def test_other_losses_train_with_no_beta_and_no_broadcast(run, loss):
    result = run({"calibration.loss": loss, "evaluation.every": 0, "training.keep": "last"})
    assert result.summary["raw"]["accuracy"] > 0.5 and result.summary["mean_beta"] == 0
    assert result.history[0]["bytes_sent"] == result.history[2]["bytes_sent"]


def test_a_users_loss_takes_its_keys_from_the_config(run):
    no_decay = {"training.weight_decay": 0}
    doubled = run({**no_decay, "calibration": {"loss": "toys:scaled", "factor": 2}})
    assert same(doubled, run({**no_decay, **PLAIN, "training.lr": 0.1}), 1e-5)


@pytest.mark.parametrize("count", [1, 5, 17])
def test_a_tiny_site_takes_a_step_on_its_last_rows(run, rows, base, count):
    sites = [base["data"]["sites"][0], rows("tiny", count)]
    split = {"data": {"sites": sites, "holdout": 0, "test": 0}, "model.name": "toys:normed"}
    assert (
        run({**split, "strategy.name": "scaffold"}).history[-1]["clients"]["tiny"]["examples"]
        == count
    )


def test_scaffold_stays_finite_on_sites_of_20_and_2000_rows(run, rows):
    sites = [rows("few", 20), rows("many", 2000)]
    result = run(
        {"data.sites": sites, "strategy.name": "scaffold", "rounds": 6, "training.lr": 0.01}
    )
    assert result.summary["raw"]["accuracy"] > 0.65
