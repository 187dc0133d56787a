import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from nucfl.errors import InputError
from nucfl.models.building import build_module
from nucfl.models.network import PARAMETERS, Network, infer

CPU, SHAPE = torch.device("cpu"), (2, 6, 6)
IMAGES = torch.randn(8, *SHAPE, generator=torch.Generator().manual_seed(0))


def normalised(shape, classes):
    layers = nn.Conv2d(shape[0], 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(48, classes))


@pytest.fixture
def own(monkeypatch):
    """Makes a function importable as a user's model, and returns its name."""

    def register(build):
        monkeypatch.setitem(sys.modules, "own_models", types.SimpleNamespace(build=build))
        return "own_models:build"

    return register


def test_the_seed_alone_decides_the_first_weights():
    state = torch.get_rng_state()
    first, again, other = (Network("mlp", SHAPE, 3, CPU, seed).weights for seed in (1, 1, 2))
    assert first.equal(again)
    assert not first.equal(other)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_a_step_on_the_flat_tensor_is_a_step_on_the_plain_model(name):
    network, plain = Network(name, SHAPE, 3, CPU), build_module(name, SHAPE, 3)
    for module in (network.module, plain):
        module(IMAGES).square().sum().backward()
    network.weights -= 0.1 * network.gradient
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    torch.testing.assert_close(network.state_dict(), dict(plain.state_dict()))
    assert sum(network.layer_sizes) == len(network.weights)


def test_batchnorm_buffers_travel_apart_and_keep_their_types(own):
    name = own(normalised)
    sender, receiver = Network(name, SHAPE, 3, CPU, 1), Network(name, SHAPE, 3, CPU, 2)
    sender.module.train()(IMAGES)
    arrays = sender.arrays()
    assert arrays[PARAMETERS].size == sum(p.numel() for p in sender.module.parameters())
    receiver.load(arrays)
    state = receiver.state_dict()
    torch.testing.assert_close(state, sender.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(state["1.num_batches_tracked"], torch.tensor(1))
    normalised(SHAPE, 3).load_state_dict(state, strict=True)


def test_arrays_are_copies():
    network = Network("mlp", SHAPE, 3, CPU)
    arrays = network.arrays()
    network.weights.zero_()
    assert arrays[PARAMETERS].any()


def test_inference_ignores_dropout_and_takes_no_rows(own):
    module = build_module(own(normalised), SHAPE, 3)
    first, second = (infer(module.train(), nn.Identity(), IMAGES) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert infer(module, nn.Identity(), IMAGES[:0]).shape == (0, 3)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda shape, classes: normalised(shape, classes).bfloat16(), "float32"),
        (lambda shape, classes: normalised(shape, classes + 1), "one logit for each of 3"),
        (lambda shape, classes: normalised(shape, classes).requires_grad_(False), "no trainable"),
        (lambda shape, classes: nn.Linear(5, classes), "RuntimeError"),
        (lambda: None, "TypeError"),
    ],
)
def test_an_unfit_model_is_refused_at_the_start(own, build, cause):
    with pytest.raises(InputError, match=cause):
        build_module(own(build), SHAPE, 3)


@pytest.mark.parametrize(("name", "cause"), [("cnn", "Use mlp"), ("mpl", "Did you mean mlp")])
def test_a_wrong_built_in_model_names_the_mend(name, cause):
    with pytest.raises(InputError, match=cause):
        build_module(name, (13,), 2)


def test_the_last_linear_layer_must_make_the_logits():
    network = Network("mlp", (4,), 3, torch.device("cpu"))
    assert network.last_linear() is network.module[-1]
    del network.module[-1]
    with pytest.raises(InputError, match="Linear"):
        network.last_linear()


def test_inference_keeps_no_batchs_output():
    layer, outputs, alive = nn.Linear(20_000, 2), [], []

    def watch(module, inputs, output):
        outputs.append(StorageWeakRef(output.untyped_storage()))
        alive.append(sum(not each.expired() for each in outputs))

    rows = torch.randn(100, 20_000)
    with layer.register_forward_hook(watch):
        logits = infer(layer, nn.Identity(), rows)
    assert len(outputs) > 5 and max(alive) <= 2
    assert logits == pytest.approx(layer(rows).detach().numpy(), abs=1e-4)
