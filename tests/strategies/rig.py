"""Strategies driven as a Flower user would, by scripted replies or by small torch clients."""

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from nucfl.calibration.posthoc.temperature import Temperature
from nucfl.calibration.query import Pool
from nucfl.client import Correction
from nucfl.config.sections import Config
from nucfl.engines.grid import InlineGrid


def record(**arrays):
    return ArrayRecord({name: Array(np.asarray(value)) for name, value in arrays.items()})


def values(arrays):
    return {name: array.numpy() for name, array in arrays.items()}


def configure(strategy, arrays, sites, number=1):
    grid = InlineGrid(ClientApp(), range(2, 2 + sites))
    return list(strategy.configure_train(number, arrays, ConfigRecord(), grid))


def reply(message, examples, steps=1.0, **arrays):
    metrics = MetricRecord({"num-examples": examples, "effective-steps": steps})
    return Message(RecordDict({"arrays": record(**arrays), "metrics": metrics}), reply_to=message)


def quadratic_grid(sites, steps=10, lr=0.05, momentum=0.0, seen=None):
    """Each site is (curvature, optimum, examples). `seen` collects what was sent and returned."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        curvature, optimum, examples = sites[context.node_config["partition-id"]]
        model = torch.nn.ParameterDict({"w": torch.zeros(1, dtype=torch.float64)})
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=momentum)
        correction = Correction(message, context, model, optimizer, examples)
        for _ in range(steps):
            optimizer.zero_grad()
            (curvature / 2 * (model["w"] - optimum) ** 2).sum().backward()
            correction.step()
            optimizer.step()
        content = RecordDict({"arrays": ArrayRecord(model.state_dict())})
        content["metrics"] = MetricRecord({"num-examples": examples})
        correction.finish(content)
        if seen is not None:
            seen.append((message, content, dict(context.state)))
        return Message(content, reply_to=message)

    return InlineGrid(app, range(2, 2 + len(sites)))


def final_weight(strategy, grid, rounds):
    return values(strategy.start(grid, record(w=[0.0]), rounds).arrays)["w"].item()


def run_temperature(logits, labels):
    """The one that a run with default settings fits to these rows, all in one place."""
    return Temperature().fit(Pool.of(logits, labels, print), Config()).values["temperature"].item()
