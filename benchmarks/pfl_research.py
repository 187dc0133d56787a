"""The workloads in pfl-research: one process a core under torchrun, on resident tensors.

It writes no checkpoint, and its evaluation is off after the first round.
"""

import itertools
import json
import os
import subprocess
import sys
import time
from dataclasses import astuple

from workloads import BATCH, LR, MOMENTUM, WEIGHT_DECAY, Workload, make_model, site_tensors


def round_seconds(workload, processes):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PFL_PYTORCH_DEVICE": "cpu"}
    environment |= {"PYTHONWARNINGS": "ignore", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    printed = subprocess.check_output(
        [*command, __file__, json.dumps(astuple(workload))], env=environment, text=True
    )
    return json.loads(printed.splitlines()[-1])


def _train(workload):
    import torch
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.aggregate.weighting import WeightByDatapoints
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data import FederatedDataset
    from pfl.data.dataset import Dataset
    from pfl.data.sampling import get_user_sampler
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics, Weighted
    from pfl.model.pytorch import PyTorchModel

    ends = []

    class Clock(TrainingProcessCallback):
        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            ends.append(time.monotonic())
            return False, Metrics()

    torch.manual_seed(0)
    module = make_model(workload.model)
    module.loss = lambda x, y: torch.nn.functional.cross_entropy(module(x), y)
    module.metrics = lambda x, y: {"rows": Weighted(len(y), 1)}
    model = PyTorchModel(
        module,
        lambda weights, lr: torch.optim.SGD(weights, lr, MOMENTUM, weight_decay=WEIGHT_DECAY),
        torch.optim.SGD(module.parameters(), lr=1.0),
    )
    sites = [site_tensors(workload, site) for site in range(workload.sites)]
    sampler = get_user_sampler("minimize_reuse", list(range(workload.sites)))
    data = FederatedDataset(lambda site: Dataset(sites[site]), sampler)
    FederatedAveraging().run(
        NNAlgorithmParams(workload.rounds + 1, 10**9, workload.sites, 0),
        SimulatedBackend(data, data, [WeightByDatapoints()]),
        model,
        NNTrainHyperParams(
            local_num_epochs=workload.epochs, local_learning_rate=LR, local_batch_size=BATCH
        ),
        NNEvalHyperParams(local_batch_size=None),
        [Clock()],
        send_metrics_to_platform=False,
    )
    if os.environ["RANK"] == "0":
        print(json.dumps([end - start for start, end in itertools.pairwise(ends)]))


if __name__ == "__main__":
    _train(Workload(*json.loads(sys.argv[1])))
