"""A stock Flower app, built from the public names, reaches the product's weights."""

import numpy as np
import pytest
import torch
import toys
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from nucfl import strategies
from nucfl.client import Correction, Penalty
from nucfl.engines.grid import InlineGrid
from nucfl.runtime.seeds import derive_seed


def stock_weights(paths, strategy, make_model):
    files = [np.load(path) for path in paths]
    pooled = np.concatenate([file["x"] for file in files])
    app = ClientApp()

    @app.train()
    def train(message, context):
        file = files[context.node_config["partition-id"]]
        x, y = torch.tensor((file["x"] - pooled.mean(0)) / pooled.std(0)), torch.tensor(file["y"])
        model = make_model((4,), 3)
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
        penalty, correction = (
            Penalty(message, model),
            Correction(message, context, model, optimizer, len(y)),
        )
        for _ in range(4):
            penalty.start_epoch()
            optimizer.zero_grad()
            logits = model(x)
            (torch.nn.functional.cross_entropy(logits, y) + penalty(logits, y)).backward()
            correction.step()
            optimizer.step()
        content = RecordDict({"arrays": ArrayRecord(model.state_dict())})
        content["metrics"] = MetricRecord({"num-examples": len(y)})
        correction.finish(content)
        return Message(content, reply_to=message)

    torch.manual_seed(derive_seed(0, "model"))
    start = ArrayRecord(make_model((4,), 3).state_dict())
    return strategy.start(InlineGrid(app, range(2, 2 + len(paths))), start, 3).arrays


FULL_BATCH = {"training": {"batch_size": 1000, "epochs": 4}, "data": {"holdout": 0, "test": 0}}


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [{}, {"loss": "mdca", "weight": "cosine", "scale": 3}], ids=str)
@pytest.mark.parametrize("name", ["FedAvg", "FedProx", "FedNova", "Scaffold", "FedDyn"])
def test_the_product_equals_a_stock_app(run, base, name, penalty):
    settings = {"strategy.name": name.lower(), "calibration": penalty, "model.name": "toys:normed"}
    product = run({**FULL_BATCH, **settings})
    strategy = strategies.NUCFL(getattr(strategies, name)(fraction_evaluate=0), **penalty)
    for key, array in stock_weights(base["data"]["sites"], strategy, toys.normed).items():
        assert array.numpy() == pytest.approx(product.weights[key], abs=1e-5), key
    assert product.summary["mean_beta"] > 0.1
