"""A stock Flower app as its PyTorch tutorial teaches: FedAvg, a DataLoader, one array a tensor.

To be fair to it, each worker keeps its data in memory, and nothing is evaluated.
"""

import itertools
import time

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import Compose, Normalize, ToTensor
from workloads import BATCH, LR, MOMENTUM, WEIGHT_DECAY, make_model, site_rows


class Images(Dataset):
    def __init__(self, images, labels):
        self.images, self.labels = images, labels
        self.transform = Compose([ToTensor(), Normalize((0.286,), (0.353,))])

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def train(workload, message, context):
    model = make_model(workload.model)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    rows = Images(*site_rows(workload, context.node_config["partition-id"]))
    optimizer = torch.optim.SGD(model.parameters(), LR, MOMENTUM, weight_decay=WEIGHT_DECAY)
    for _ in range(workload.epochs):
        for x, y in DataLoader(rows, BATCH, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    content = {"arrays": ArrayRecord(model.state_dict())}
    content["metrics"] = MetricRecord({"num-examples": len(rows)})
    return Message(RecordDict(content), reply_to=message)


def round_seconds(workload):
    from flwr.simulation import run_simulation

    client, server, ends = ClientApp(), ServerApp(), []
    client.train()(lambda message, context: train(workload, message, context))

    @server.main()
    def _(grid, context):
        nodes = workload.sites
        FedAvg(min_train_nodes=nodes, min_available_nodes=nodes, fraction_evaluate=0).start(
            grid,
            ArrayRecord(make_model(workload.model).state_dict()),
            workload.rounds + 1,
            evaluate_fn=lambda number, arrays: ends.append(time.monotonic()),
        )

    resources = {"client_resources": {"num_cpus": 1, "num_gpus": 0}}
    run_simulation(server, client, workload.sites, backend_config=resources)
    return [end - start for start, end in itertools.pairwise(ends)][1:]
