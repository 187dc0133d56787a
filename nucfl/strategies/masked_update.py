"""A contribution as the arrays that a site masks, and their total as a round's sums.

Buffers travel as changes, like the parameters. The terms' weights, beta and whether the site keeps
state are added under the masks too, so that a reply holds nothing of the site's own.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from nucfl.errors import RunError
from nucfl.privacy.masking import encoding
from nucfl.privacy.masking.encoding import Kind, Section
from nucfl.privacy.masking.values import RefusedError
from nucfl.protocol.records import KEEPS_STATE, Arrays
from nucfl.strategies.algorithm import Algorithm, Sums, Vector
from nucfl.strategies.contribution import Contribution, expect_contribution
from nucfl.strategies.layout import Layout
from nucfl.strategies.replies import DIVERGED_LOSS

WEIGHTS, BETA = "weights", "beta"
# Training magnifies a difference in a weight's last bit, so only long words repeat a plain run.
# Above this size, sending half as much matters more.
_MOST_EXACT_ENTRIES = 2**22


def to_maskable(
    contribution: Contribution, metrics: Mapping[str, float], sent: Arrays
) -> tuple[Arrays, dict[str, float]]:
    """The site's arrays, and the weights of those that have one."""
    if not metrics.get("loss", 0.0) <= DIVERGED_LOSS:  # the server can no longer see this
        raise RefusedError("out-of-range")
    arrays: Arrays = {
        WEIGHTS: np.array([term.weight for term in contribution.terms], np.float64),
        BETA: np.array(float(metrics.get(BETA, 0.0))),
        KEEPS_STATE: np.array(float(metrics[KEEPS_STATE])),
    }
    weights = {}
    for index, term in enumerate(contribution.terms):
        name, vector = f"{index} {term.total}", contribution.vectors[term.vector]
        start = _sent_buffer(term.total, sent)
        arrays[name] = vector if start is None else _subtract(vector, start)
        weights[name] = term.weight
    for name, counter in contribution.counters.items():
        arrays[f"counter {name}"] = _subtract(counter, sent[name])
        weights[f"counter {name}"] = 1.0
    return arrays, weights


class MaskedUpdate:
    """The server's view of one round's contributions."""

    def __init__(self, algorithm: Algorithm, layout: Layout, most_steps: float) -> None:
        self._algorithm, self._layout, self._most_steps = algorithm, layout, most_steps
        self._expected = self._expect(1, 1)

    def sections(self, examples: Sequence[int]) -> encoding.Layout:
        """For sites with these rows. A weight may depend on the steps, which are not yet known."""
        terms, vectors = self._expected.terms, self._expected.vectors
        # By the fewest and the most steps, then by site, then by term.
        weights = np.abs(
            [
                [[term.weight for term in self._expect(rows, steps).terms] for rows in examples]
                for steps in (1, self._most_steps)
            ]
        )
        sections = [
            Section(name=WEIGHTS, shape=(len(terms),), kind="statistic"),
            Section(name=BETA, shape=(), kind="statistic"),
            Section(name=KEEPS_STATE, shape=(), kind="statistic"),
        ]
        for index, term in enumerate(terms):
            own = weights[:, :, index]
            name, vector = f"{index} {term.total}", vectors[term.vector]
            # A change has a narrow range, but its few bits need a tight bound on the weights.
            is_change = term.vector == terms[0].vector and np.array_equal(*own)
            kind: Kind = "change" if is_change else "vector"
            if vector.size > _MOST_EXACT_ENTRIES:
                kind = "short-change" if is_change else "short-vector"
            # Dividing by a power of two loses no digits.
            bound = 2.0 ** math.ceil(math.log2(own.max(0).sum() or 1))
            sections.append(Section(name=name, shape=vector.shape, kind=kind, total_weight=bound))
        for name, counter in self._expected.counters.items():
            sections.append(
                Section(
                    name=f"counter {name}",
                    shape=counter.shape,
                    kind="vector",
                    total_weight=len(examples),
                )
            )
        return encoding.Layout(sections=tuple(sections))

    def to_sums(self, total: Arrays, sections: encoding.Layout, sites: int) -> Sums:
        sums, sent = Sums(), self._layout.arrays
        bounds = {section.name: section.total_weight for section in sections.sections}
        for index, term in enumerate(self._expected.terms):
            name, weight = f"{index} {term.total}", float(total[WEIGHTS][index])
            if abs(weight) > 1.5 * bounds[name]:  # at twice the bound, a sum could wrap around
                raise RunError(f"The sites' weights for {term.total} are too large to be masked.")
            vector = total[name]
            if (start := _sent_buffer(term.total, sent)) is not None:
                vector = vector + weight * start.astype(np.float64)
            earlier = sums.totals.get(term.total)
            sums.totals[term.total] = vector if earlier is None else earlier + vector
            sums.weights[term.total] = sums.weights.get(term.total, 0.0) + weight
        # Without masks these are the largest site's. No one site's can be had here.
        for name in self._expected.counters:
            change = np.rint(total[f"counter {name}"] / sites).astype(np.int64)
            sums.counters[name] = np.asarray(sent[name] + change, sent[name].dtype)
        return sums

    def _expect(self, examples: int, steps: float) -> Contribution:
        return expect_contribution(self._algorithm, self._layout, 0, examples, steps)


def _sent_buffer(total: str, sent: Arrays) -> Vector | None:
    return sent.get(total.removeprefix("buffer ")) if total.startswith("buffer ") else None


def _subtract(buffer: Vector, sent: Vector) -> Vector:
    """A buffer such as an attention mask may hold infinity or NaN, where it was sent so."""
    with np.errstate(invalid="ignore"):
        change = buffer.astype(np.float64) - sent
    return np.where((buffer == sent) | np.isnan(sent), 0.0, change)
