import numpy as np
import pytest
from flwr.serverapp import strategy as flower
from rig import configure, record, reply, values

from nucfl.strategies.algorithms import ALGORITHMS
from nucfl.strategies.base import AlgorithmStrategy

ADAPTIVE = {"beta_1": 0.8, "beta_2": 0.9, "tau": 0.01}
PAIRS = {
    "fedavgm": (
        {"server_lr": 0.7},
        lambda: flower.FedAvgM(server_learning_rate=0.7, server_momentum=0.9),
    ),
    "fedadam": ({"server_lr": 0.05, **ADAPTIVE}, lambda: flower.FedAdam(eta=0.05, **ADAPTIVE)),
    "fedyogi": ({"server_lr": 0.05, **ADAPTIVE}, lambda: flower.FedYogi(eta=0.05, **ADAPTIVE)),
}


def six_rounds(strategy):
    arrays = record(w=np.linspace(-1, 1, 30))
    for number in range(1, 7):
        start, replies = values(arrays)["w"], []
        for message in configure(strategy, arrays, 3, number):
            node = message.metadata.dst_node_id
            noise = np.random.default_rng([number, node]).normal(0, 0.3 / number, 30)
            replies.append(reply(message, 10 * node, w=0.9 * start + noise))
        arrays, _ = strategy.aggregate_train(number, replies)
    return values(arrays)["w"]


@pytest.mark.parametrize("name", PAIRS)
def test_it_equals_flowers_own(name):
    settings, theirs = PAIRS[name]
    ours = six_rounds(AlgorithmStrategy(ALGORITHMS[name](**settings)))
    assert ours == pytest.approx(six_rounds(theirs()), abs=1e-9)
