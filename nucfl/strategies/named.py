"""The five algorithms as Flower strategies.

Each also takes fraction_train, fraction_evaluate, min_available_nodes, seed and buffers.
"""

from collections.abc import Collection
from typing import TypedDict, Unpack

from nucfl.config.settings import validate
from nucfl.strategies import algorithms
from nucfl.strategies.algorithm import Algorithm
from nucfl.strategies.base import AlgorithmStrategy


class Options(TypedDict, total=False):
    fraction_train: float
    fraction_evaluate: float
    min_available_nodes: int
    seed: int
    buffers: Collection[str] | None


class FedAvg(AlgorithmStrategy):
    """The mean of the nodes' models, weighted by their rows.

    >>> from nucfl.strategies import FedAvg
    >>> strategy = FedAvg(fraction_train=0.5, seed=1)
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__(Algorithm(), **options)


class FedProx(AlgorithmStrategy):
    """FedAvg with a pull of `mu` toward the sent model. Nodes need `nucfl.client.Correction`.

    >>> from nucfl.strategies import FedProx
    >>> strategy = FedProx(mu=0.1)
    """

    def __init__(self, mu: float = 1.0, **options: Unpack[Options]) -> None:
        super().__init__(validate(algorithms.FedProx, {"mu": mu}), **options)
        self._config = {"proximal-mu": float(mu)}  # clients of Flower's own FedProx look here


class FedNova(AlgorithmStrategy):
    """It divides each update by the steps behind it. Nodes need `nucfl.client.Correction`.

    >>> from nucfl.strategies import FedNova
    >>> strategy = FedNova()
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__(algorithms.FedNova(), **options)


class Scaffold(AlgorithmStrategy):
    """Control variates undo each node's drift. Nodes need `nucfl.client.Correction`.

    >>> from nucfl.strategies import Scaffold
    >>> strategy = Scaffold(server_lr=1.0)
    """

    def __init__(self, server_lr: float = 1.0, **options: Unpack[Options]) -> None:
        super().__init__(validate(algorithms.Scaffold, {"server_lr": server_lr}), **options)


class FedDyn(AlgorithmStrategy):
    """Each node's loss is tilted by its past drift. Nodes need `nucfl.client.Correction`.

    >>> from nucfl.strategies import FedDyn
    >>> strategy = FedDyn(alpha=0.01)
    """

    def __init__(self, alpha: float = 0.1, **options: Unpack[Options]) -> None:
        super().__init__(validate(algorithms.FedDyn, {"alpha": alpha}), **options)
