"""The stock Flower app that deployed.py times, written as Flower's PyTorch quickstart would be."""

import json
import os
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FOLDER = Path(os.environ["BENCHMARK_FOLDER"])

server = ServerApp()
client = ClientApp()


def build_model():
    layers = nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
    return nn.Sequential(nn.Flatten(), *layers)


@server.main()
def main(grid, context):
    ends = []
    FedAvg(fraction_evaluate=0.0, min_train_nodes=3, min_available_nodes=3).start(
        grid,
        ArrayRecord(build_model().state_dict()),
        num_rounds=context.run_config["rounds"],
        evaluate_fn=lambda *_: ends.append(time.monotonic()),
    )
    seconds = [later - earlier for earlier, later in pairwise(ends)]
    (FOLDER / "stock.json").write_text(json.dumps(seconds))


@client.train()
def train(message, context):
    site = context.node_config["site"]
    data = np.load(FOLDER / f"{site}.npz")
    rows = TensorDataset(torch.from_numpy(data["x"]) / 255, torch.from_numpy(data["y"]))
    model = build_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)
    for _ in range(context.run_config["epochs"]):
        for inputs, labels in DataLoader(rows, batch_size=64, shuffle=True):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimiser.step()
    with (FOLDER / "stock.trained").open("a") as trained:
        trained.write(f"{site}\n")
    reply = {
        "arrays": ArrayRecord(model.state_dict()),
        "metrics": MetricRecord({"num-examples": len(rows)}),
    }
    return Message(RecordDict(reply), reply_to=message)
