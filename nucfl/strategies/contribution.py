"""A site's contribution to a round: named vectors that the server adds with known weights."""

from dataclasses import dataclass, field

import numpy as np

from nucfl.protocol.records import Arrays
from nucfl.strategies.algorithm import Algorithm, Sums, Update, Vector
from nucfl.strategies.layout import Layout


@dataclass(frozen=True)
class Term:
    total: str  # the sum that it goes into
    vector: str
    weight: float


@dataclass
class Contribution(Sums):
    """Sums that are not yet taken. A vector that enters several of them is held once."""

    vectors: Arrays = field(default_factory=dict)
    terms: list[Term] = field(default_factory=list)

    def add(self, name: str, value: Vector | float, weight: float = 1.0) -> None:
        value = np.asarray(value)
        held = (key for key, vector in self.vectors.items() if vector is value)
        key = next(held, f"{len(self.vectors)}.{name}")
        self.vectors[key] = value
        self.terms.append(Term(name, key, weight))

    @property
    def arrays(self) -> Arrays:
        """What travels. The weights do not: the server works them out for itself."""
        return self.vectors | self.counters

    def add_to(self, sums: Sums, arrays: Arrays) -> None:
        """Add a site's `arrays` as these terms say."""
        for term in self.terms:
            sums.add(term.total, arrays[term.vector], term.weight)
        for name in self.counters:
            sums.counters.setdefault(name, arrays[name].copy())


def merge_sums(sums: Sums, other: Sums) -> None:
    for name, total in other.totals.items():
        sums.totals[name] = sums.totals.get(name, 0.0) + total
        sums.weights[name] = sums.weights.get(name, 0.0) + other.weights[name]
    sums.counters = other.counters | sums.counters


def is_additive(algorithm: Algorithm) -> bool:
    # Not inherited, because a subclass may look at single updates in its own hooks.
    return vars(type(algorithm)).get("additive") is True


def fold_update(
    sums: Sums, algorithm: Algorithm, update: Update, layout: Layout, arrays: Arrays
) -> None:
    """Add one site's update, and the buffers among its `arrays`."""
    sums.add("change", update.change, update.examples)
    algorithm.fold(sums, update)
    layout.add_buffers(sums, arrays, update.examples)


def expect_contribution(
    algorithm: Algorithm, layout: Layout, slot: int, examples: int, steps: float
) -> Contribution:
    """The terms and shapes that a site's contribution must have. The sent model stands in."""
    weights = layout.weights
    extras = {name: weights.view() for name in algorithm.extras}
    update = Update(slot, examples, steps, weights.view(), weights.view(), extras)
    fold_update(expected := Contribution(), algorithm, update, layout, layout.arrays)
    return expected
