"""The two halves of a federated algorithm, on one flat vector of trainable parameters.

The defaults are FedAvg (McMahan et al. 2017). This module and the algorithms import nothing
heavy until they run, so that a config can be checked at once.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from nucfl.calibration.query import Query
from nucfl.config.settings import Settings

if TYPE_CHECKING:
    from numpy.random import Generator
    from numpy.typing import NDArray
    from torch import Tensor

    from nucfl.core import Federation
    from nucfl.models.network import Network

    Vector = NDArray[Any]
else:
    Vector = Any

State = dict[str, Vector]
_CHUNK = 1 << 15
# A hook, and what is assumed of a class that replaces it without saying.
_UNDECLARED = (
    ("fold", "additive", False),
    ("starts", "additive", False),
    ("starts", "sends_one_model", False),
    ("conclude", "keeps_site_state", True),
    ("logit_shift", "needs_class_counts", True),
    ("gradient", "needs_two_gradients", True),
)


@dataclass(frozen=True)
class Round:
    number: int
    sites: int  # all of them, sampled or not
    examples: float  # of all sites
    sampled: int
    layers: Sequence[int]  # sizes of the vector's consecutive layers
    rng: Generator


@dataclass(frozen=True)
class Update:
    slot: int  # the site's place among those sampled
    examples: int
    effective_steps: float
    weights: Vector
    change: Vector  # the weights that it got, minus those that it returned
    extras: Mapping[str, Vector]


@dataclass
class Sums:
    """A round's running totals in float64. `change` is always there, weighted by examples."""

    totals: State = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    kept: dict[int, Vector] = field(default_factory=dict)
    counters: State = field(default_factory=dict)  # integer buffers, from the first site

    def add(self, name: str, value: Vector | float, weight: float = 1.0) -> None:
        import numpy as np

        value = np.asarray(value)
        if name not in self.totals:
            self.totals[name] = np.zeros(value.shape)
        total, flat = self.totals[name].reshape(-1), value.reshape(-1)
        # In pieces, so that the float64 products stay in the cache.
        for start in range(0, len(flat), _CHUNK):
            piece = flat[start : start + _CHUNK].astype(np.float64)
            piece *= weight
            total[start : start + _CHUNK] += piece
        self.weights[name] = self.weights.get(name, 0.0) + weight

    def merge(self, other: Sums) -> None:
        for name, total in other.totals.items():
            self.totals[name] = self.totals.get(name, 0.0) + total
            self.weights[name] = self.weights.get(name, 0.0) + other.weights[name]
        self.counters = other.counters | self.counters

    def mean(self, name: str) -> Vector:
        return self.totals[name] / self.weights[name]


@dataclass(frozen=True)
class Local:
    """What a site knows as its round starts."""

    start: Tensor
    received: Mapping[str, Tensor]
    state: Mapping[str, Tensor]  # empty the first time
    relative_size: float  # its examples over the mean site's
    lr: float


def effective_steps(steps: int, momentum: float) -> float:
    """The total weight that a constant gradient gets in so many steps of SGD with momentum."""
    return (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)


class Algorithm(Settings):
    """Subclass it, and declare your settings as fields: they become keys of [strategy].

    >>> from nucfl.strategies import Algorithm
    >>> class Damped(Algorithm):
    ...     share: float = 0.5
    ...
    ...     def finish(self, state, weights, sums, this):
    ...         return weights - self.share * sums.mean("change"), state
    >>> Damped.additive  # so it runs under masks
    True
    """

    extras: ClassVar[tuple[str, ...]] = ()  # the vectors that `conclude` sends
    queries: ClassVar[tuple[type[Query], ...]] = ()  # what `after_training` asks
    # `fold` only calls `sums.add`, with weights that depend on the examples and steps alone. Masks
    # need this, and so does adding a block of simulated sites at a worker.
    additive: ClassVar[bool] = True
    sends_one_model: ClassVar[bool] = True  # `starts` gives None
    keeps_site_state: ClassVar[bool] = False  # `conclude` returns some
    needs_sgd: ClassVar[bool] = False  # it infers a gradient from the steps that SGD took
    needs_sizes: ClassVar[bool] = False  # it reads `local.relative_size`
    needs_class_counts: ClassVar[bool] = False  # `logit_shift` reads them
    needs_two_gradients: ClassVar[bool] = False  # `gradient` passes over a batch again

    def __init_subclass__(cls, **options: Any) -> None:
        """Declarations are inherited, but none vouches for a hook that is replaced below it."""
        super().__init_subclass__(**options)
        for hook, declaration, cautious in _UNDECLARED:
            nearest = next(vars(c) for c in cls.__mro__ if {hook, declaration} & vars(c).keys())
            if declaration not in nearest:
                setattr(cls, declaration, cautious)

    # The server's half.

    def broadcast(self, state: State, weights: Vector, this: Round) -> State:
        """Vectors that every site gets beside the model."""
        return {}

    def starts(self, state: State, weights: Vector, this: Round) -> Sequence[Vector] | None:
        """A different model for each slot, or None to send `weights` to all."""
        return None

    def fold(self, sums: Sums, update: Update) -> None:
        """Add what `finish` needs from one site."""

    def finish(
        self, state: State, weights: Vector, sums: Sums, this: Round
    ) -> tuple[Vector, State]:
        """The new model and the new state. Leave the arguments unchanged."""
        return weights - sums.mean("change"), state

    def check_model(self, network: Network) -> None:
        """Raise InputError, before round 1, if the algorithm cannot work on this model."""

    def after_training(self, federation: Federation, network: Network, seed: int) -> None:
        """Ask the sites about the trained model, and change it in place."""

    # The site's half.

    def logit_shift(self, class_counts: Tensor) -> Tensor | None:
        """What to add to the logits of the base loss."""
        return None

    def gradient(self, backward: Callable[[], None], weights: Tensor, gradient: Tensor) -> None:
        """Leave a step's gradient in `gradient`, which each call of `backward` overwrites."""
        backward()

    def correction(self, local: Local) -> Callable[[Tensor, Tensor], object] | None:
        """A function of (gradient, weights) that changes the gradient in place at each step."""
        return None

    def pull(self, relative_size: float) -> float:
        """The factor on the weights in `correction`. A real site limits it, as it does decay."""
        return 0.0

    def conclude(
        self, local: Local, weights: Tensor, effective_steps: float
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The state to keep, and the extra vectors to send."""
        return {}, {}
