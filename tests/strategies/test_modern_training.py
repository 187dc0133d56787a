"""AdamW, the cosine schedule, and the default rates."""

import numpy as np
import pytest
import torch
import toys

from nucfl import InputError
from nucfl.models.backbones.chosen import choose_backbone
from nucfl.models.network import Network
from nucfl.runtime.seeds import derive_seed
from nucfl.study.config import load_config, resolve_values

OVERFITS = {
    "rounds": 6,
    "model.name": "mlp",
    "training": {"lr": 0.05, "epochs": 3, "keep": "best"},
    "posthoc.method": "none",
    "decision.coverage": 0.5,
    "data.holdout": 0.4,
}


@pytest.mark.parametrize("name, kind", [("adamw", torch.optim.AdamW), ("sgd", torch.optim.SGD)])
def test_one_site_equals_torchs_optimiser_under_its_cosine_scheduler(run, base, name, kind):
    path = base["data"]["sites"][0]
    training = {"optimizer": name, "schedule": "cosine", "batch_size": 1000, "weight_decay": 0.1}
    data = {"sites": [path], "holdout": 0, "test": 0}
    ours = run({"training": training, "data": data, "calibration.loss": "none"}).weights

    x, y = (torch.tensor(np.load(path)[key]) for key in "xy")
    x = (x - x.mean(0)) / x.std(0, correction=0)
    torch.manual_seed(derive_seed(0, "model"))
    model = toys.small((4,), 3)
    momentum = {"momentum": 0.9} if name == "sgd" else {}
    optimiser = kind(model.parameters(), lr=0.05, weight_decay=0.1, **momentum)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 3)
    for _ in range(3):
        optimiser.state.clear()
        for _ in range(2):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimiser.step()
        schedule.step()
    for key, expected in model.state_dict().items():
        assert ours[key] == pytest.approx(expected.numpy(), abs=1e-5)


@pytest.mark.parametrize("name", ["scaffold", "fednova"])
def test_an_algorithm_that_needs_sgd_says_so(run, name):
    with pytest.raises(InputError, match=rf"{name} .* SGD"):
        run({"strategy.name": name, "training.optimizer": "adamw"})


@pytest.mark.slow
@pytest.mark.parametrize("training", [{"optimizer": "adamw", "lr": 0.003}, {"schedule": "cosine"}])
def test_they_resume_exactly(run, tmp_path, training):
    def stop(line):
        if line["round"] == 5:
            raise KeyboardInterrupt

    settings = {**OVERFITS, "training": {**OVERFITS["training"], **training}}
    with pytest.raises(KeyboardInterrupt):
        run(settings, tmp_path / "broken", on_round=stop)
    resumed, unbroken = run(settings, tmp_path / "broken", resume=True), run(settings)
    assert np.array_equal(resumed.vector, unbroken.vector) and resumed.summary == unbroken.summary


def test_a_resume_cannot_lengthen_a_cosine_schedule(run):
    first = {"training.schedule": "cosine"}
    with pytest.raises(InputError, match="rounds was 3"):
        run({**first, "rounds": 5}, run(first).path, resume=True)


TUNED = {"model.backbone": "any", "model.finetune": True}


@pytest.mark.parametrize(
    "values, rate, delicate_rate",
    [
        ({}, 0.01, 0.01),
        ({"training.optimizer": "adamw"}, 0.001, 0.001),
        ({"model.backbone": "any", "training.optimizer": "sgd"}, 0.003, 0.003),
        (TUNED, 0.01, 0.001),
        (TUNED | {"training.optimizer": "adamw"}, 0.001, 0.00003),
        (TUNED | {"training.optimizer": "adamw", "data.text": "note"}, 0.00003, 0.00003),
        (TUNED | {"training.optimizer": "adamw", "training.lr": 0.02}, 0.02, 0.02),
    ],
)
def test_the_default_rate_suits_the_optimiser_and_the_backbone(values, rate, delicate_rate):
    config = load_config(values)
    for training in (config.training, load_config(resolve_values(config)).training):
        assert (training.rate_in(1, 1), training.rate_in(1, 1, True)) == (rate, delicate_rate)


@pytest.mark.parametrize("rate", [0, -1, "fast", True, float("nan")])
def test_a_rate_is_a_positive_number(rate):
    with pytest.raises(InputError, match=r"^training\.lr = "):
        load_config({"training.lr": rate})


@pytest.mark.parametrize("fixture, is_delicate", [("resnet", False), ("bert", True)])
def test_a_backbone_without_batch_normalisation_is_delicate(request, fixture, is_delicate):
    config = load_config(TUNED | {"model.backbone": str(request.getfixturevalue(fixture))})
    backbone = choose_backbone(config)
    shape, cpu = backbone.load().input_shape, torch.device("cpu")
    assert Network("linear", shape, 2, cpu, backbone=backbone).is_delicate == is_delicate
