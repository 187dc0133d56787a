import numpy as np
import pytest
import torch


@pytest.mark.slow
@pytest.mark.parametrize("model", ["ZeroesItsGradients", "MovesItsWeights", "Masked"])
@pytest.mark.parametrize("name", ["scaffold", "fedsam", "fedmr"])
def test_a_models_habits_change_nothing(run, model, name):
    weights = run({"model.name": f"toys:{model}", "strategy.name": name}).weights
    for key, expected in run({"strategy.name": name}).weights.items():
        assert np.array_equal(weights[f"net.{key}"], expected)


def test_mixed_precision_stays_near_full_precision(run, monkeypatch):
    def on_the_cpu_too(device, mixed):
        return torch.autocast("cpu", torch.bfloat16, enabled=mixed)

    monkeypatch.setattr("nucfl.client.backward.precision", on_the_cpu_too)
    monkeypatch.setattr("nucfl.client.backward.has_mixed_precision", lambda device: True)
    mixed, full = run({"training.mixed_precision": True}), run()
    assert 1e-5 < np.abs(mixed.vector - full.vector).max() < 0.05
    assert mixed.vector.dtype == np.float32


def test_augmentation_teaches_the_mirror_image(run, tmp_path):
    rng = np.random.default_rng(0)

    def write(name, columns):
        y = np.arange(200) % 2
        x = rng.normal(0, 0.3, (200, 16, 16)).astype("f4")
        x[y == 0, 2:6, columns] += 1
        x[y == 1, 10:14, columns] += 1
        np.savez(tmp_path / name, x=x, y=y)
        return str(tmp_path / name)

    data = {
        "sites": [write("left.npz", slice(1, 5))],
        "test_source": write("right.npz", slice(11, 15)),
    }
    plain, augmented = (
        run({"data": {**data, "augment": augment}, "model.name": "mlp", "training.lr": 0.01})
        for augment in (False, True)
    )
    assert plain.summary["raw"]["accuracy"] < 0.8 and augmented.summary["raw"]["accuracy"] > 0.95
