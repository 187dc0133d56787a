"""The floor: the same steps in a tuned PyTorch loop on every core, with no federation at all."""

import multiprocessing
import time

import torch
from workloads import BATCH, LR, MOMENTUM, WEIGHT_DECAY, site_tensors

from nucfl.models.architectures import ARCHITECTURES
from nucfl.runtime import usable_cpus


def _share_of_rounds(workload, worker, workers):
    torch.set_num_threads(1)
    model = ARCHITECTURES[workload.model]((1, 28, 28), 10).to(memory_format=torch.channels_last)
    sgd = torch.optim.SGD(model.parameters(), LR, MOMENTUM, weight_decay=WEIGHT_DECAY, fused=True)
    sites = [site_tensors(workload, site) for site in range(worker, workload.sites, workers)]
    seconds = []
    for number in range(workload.rounds + 1):
        started = time.monotonic()
        for x, y in sites * workload.epochs if number else sites[:1]:
            for rows in torch.randperm(len(y)).split(BATCH):
                sgd.zero_grad()
                torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
                sgd.step()
        seconds.append(time.monotonic() - started)
    return seconds[1:]


def round_seconds(workload):
    workers = usable_cpus()
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        shares = pool.starmap(_share_of_rounds, [(workload, k, workers) for k in range(workers)])
    return [max(round_) for round_ in zip(*shares, strict=True)]
