"""AdamW, the cosine schedule, and keeping the best round."""

from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from sklearn.metrics import log_loss

import nucfl
from nucfl import InputError
from nucfl.config.data import ReadOptions
from nucfl.data import read_site
from nucfl.data.splits import split_holdout, split_site
from nucfl.runtime.seeds import derive_seed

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


def fit_loss(result, base, names="abc"):
    halves = [
        split_holdout(
            split_site(read_site(Path(path), ReadOptions()), name, 0, 0.4, 0.2).holdout, 0
        )[0]
        for name, path in zip("abc", base["data"]["sites"], strict=True)
        if name in names
    ]
    x, y = (np.concatenate([getattr(half, key) for half in halves]) for key in "xy")
    return log_loss(y, nucfl.load(result.path).predict_proba(x))


def test_the_kept_round_has_the_lowest_loss_on_the_rows_that_fit(run, base):
    best = run(OVERFITS)
    each = [run({**OVERFITS, "rounds": number, "training.keep": "last"}) for number in range(1, 7)]
    lowest = int(np.argmin([fit_loss(result, base) for result in each]))
    assert 0 < lowest < 5 and best.summary["kept_round"] == lowest + 1
    assert np.array_equal(best.vector, each[lowest].vector)
    assert best.summary["raw"] == each[lowest].summary["raw"]
    assert best.history[-1]["metrics"] is None


def test_rounds_are_compared_on_the_same_sites(run, real_sites):
    sites, settings = real_sites(), {**OVERFITS, "strategy.timeout": 0.05, "rounds": 3}
    run(settings, engine=sites, on_round=lambda line: line["round"] == 1 and sites.offline.add("c"))
    assert sum("summed log loss" in line for line in sites.logs["a"]) == 3 + 1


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


@pytest.mark.parametrize(
    "first, then, words",
    [
        ({"training.schedule": "cosine"}, {"rounds": 5}, "rounds was 3"),
        ({"training.keep": "best"}, {"decision.coverage": 0.5}, "decision was 'absent'"),
    ],
)
def test_what_a_resume_then_cannot_change(run, first, then, words):
    with pytest.raises(InputError, match=words):
        run({**first, **then}, run(first).path, resume=True)


@pytest.mark.parametrize(
    "data, words", [({"holdout": 0}, "holdout"), ({"share": "none"}, "consents")]
)
def test_keeping_the_best_needs_held_out_rows(run, data, words):
    with pytest.raises(InputError, match=words):
        run({"training.keep": "best", "data": data})
