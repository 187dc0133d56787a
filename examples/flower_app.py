"""An ordinary Flower app with NUCFL, federated ECE and the federated temperature added.

The added lines are marked `# nucfl`. Run it with: python examples/flower_app.py
"""

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAdam
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from nucfl.client import Penalty, answer  # nucfl
from nucfl.strategies import NUCFL, calibrate  # nucfl

NODES = 4
client, server = ClientApp(), ServerApp()


def make_model(message=None):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    if message:
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model


def own_rows(context):
    """This node's training, holdout and test rows."""
    x, y = load_digits(return_X_y=True)
    mine = slice(context.node_config["partition-id"], None, NODES)
    rows = TensorDataset(torch.tensor(x[mine] / 16).float(), torch.tensor(y[mine]))
    return random_split(rows, [0.6, 0.2, 0.2], torch.Generator().manual_seed(0))


@client.train()
def train(message, context):
    model, (rows, _, _) = make_model(message), own_rows(context)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    penalty = Penalty(message, model)  # nucfl
    for _ in range(3):
        penalty.start_epoch()  # nucfl
        for x, y in DataLoader(rows, batch_size=32, shuffle=True):
            logits = model(x)
            loss = nn.functional.cross_entropy(logits, y) + penalty(logits, y)  # nucfl
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    metrics = MetricRecord({"num-examples": len(rows), "beta": penalty.beta})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@client.query("calibrate")  # nucfl
def report(message, context):  # nucfl
    model, (_, holdout, test) = make_model(message).eval(), own_rows(context)  # nucfl
    return answer(message, *((model(x), y) for x, y in (holdout[:], test[:])))  # nucfl


@server.main()
def main(grid, context):
    inner = FedAdam(min_train_nodes=NODES, min_available_nodes=NODES, fraction_evaluate=0)
    strategy = NUCFL(inner)  # nucfl
    result = strategy.start(grid, ArrayRecord(make_model().state_dict()), num_rounds=8)
    measured = calibrate(grid, result.arrays)  # nucfl
    print(f"beta {result.train_metrics_clientapp[8]['beta']:.2f}, T {measured['temperature']:.2f}")
    for stage in ("raw", "calibrated"):
        print(
            f"{stage}: accuracy {measured[stage]['accuracy']:.3f}, ECE {measured[stage]['ece']:.3f}"
        )


if __name__ == "__main__":
    import os

    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps Ray on loopback
    from flwr.simulation import run_simulation

    run_simulation(server, client, NODES, backend_config={"client_resources": {"num_cpus": 1}})
