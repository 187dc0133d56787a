"""How closely one site's update shows a patient's row, under settings near the limits.

Each figure is the largest |cosine| between a unit's change in the first layer and any of 100 rows
of 30 inputs, after one epoch in batches of 5 (the losses: in one batch).
A figure of 1 is a row in the clear.
Run: python benchmarks/limits.py [FIRST_SEED]
"""

import sys
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from nucfl.calibration.losses import cross_entropy, focal, mbls
from nucfl.models.architectures import linear, mlp
from nucfl.privacy.limits import HIGHEST_LOSS

ROWS, INPUTS, TRIALS = 100, 30, 30
_ONE_STEP = {"model": lambda shape, n: torch.nn.Linear(*shape, n), "size": ROWS, "lr": 0.3}
_MBLS = partial(mbls, margin=2)
SETTINGS = {
    "linear": {},
    "linear, lr x decay 0.1": {"decay": 10},
    "linear, lr x decay 1": {"decay": 100},
    "linear, lr x decay 1, batches of 1": {"decay": 100, "size": 1},
    "linear, a last batch of 1": {"size": ROWS - 1},
    **{f"focal, gamma {g}": {**_ONE_STEP, "loss": partial(focal, gamma=g)} for g in (5, 50)},
    **{f"mbls, {c}": {**_ONE_STEP, "loss": partial(_MBLS, coefficient=c)} for c in (5, 1e4)},
    **{f"mlp, lr {lr}": {"model": mlp, "lr": lr} for lr in (0.01, 0.3, 1, 3)},
}


def measure(seed, model=linear, lr=0.01, decay=0, size=5, loss=cross_entropy):
    """The cosine, and the mean training loss."""
    torch.manual_seed(seed)
    x = torch.randn(ROWS, INPUTS)
    y = (x[:, 0] + 1.7 * torch.randn(ROWS) > 0).long()
    network = model((INPUTS,), 2)
    first = next(network.parameters())
    start, losses = first.detach().clone(), []
    for rows in torch.randperm(ROWS).split(size):
        network.zero_grad()
        (value := loss(network(x[rows]), y[rows])).backward()
        losses.append(value.item())
        for weights in network.parameters():
            weights.data -= lr * (weights.grad + decay * weights.data)
    change = (first.detach() - start).double().nan_to_num()
    cosines = F.normalize(change, eps=1e-300) @ F.normalize(x.double()).T
    return cosines.abs().max().item(), np.mean(losses)


def main():
    first = int(sys.argv[1]) if len(sys.argv) > 1 else 100
    print(f"{'':36}median  largest  updates under the highest loss, and their largest")
    for name, settings in SETTINGS.items():
        cosines, losses = np.array([measure(first + n, **settings) for n in range(TRIALS)]).T
        sent = cosines[losses <= HIGHEST_LOSS]
        figures = f"{np.median(cosines):<8.2f}{cosines.max():<9.2f}{len(sent):<4}"
        print(f"{name:36}{figures}{sent.max(initial=0):.2f}")


if __name__ == "__main__":
    main()
