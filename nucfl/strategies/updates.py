"""One round's updates: laying a model out as a vector, checking each reply, and adding it."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord

from nucfl.core import Answer
from nucfl.errors import InputError, listing
from nucfl.protocol import records
from nucfl.protocol.answers import Sum
from nucfl.protocol.faults import ReplyError, read_error
from nucfl.protocol.records import Arrays, from_record, records_of
from nucfl.protocol.requests import BETA, LOSS, LocalTraining
from nucfl.strategies.algorithm import Algorithm, Sums, Update, Vector

_BATCH_NORM = ("running_mean", "running_var", "num_batches_tracked")


class ParameterLayout:
    def __init__(self, arrays: Arrays, buffers: Collection[str] | None) -> None:
        if buffers is None:
            buffers = [name for name in arrays if name.endswith(_BATCH_NORM)]
        if unknown := set(buffers) - set(arrays):
            raise InputError(f"buffers names arrays that the model lacks: {listing(unknown)}.")
        self.arrays = arrays
        floats = [n for n, a in arrays.items() if n not in buffers and a.dtype.kind == "f"]
        # An array that holds infinity, such as an attention mask, has no change to measure.
        self.parameters = [n for n in floats if len(floats) == 1 or np.isfinite(arrays[n]).all()]
        self.buffers = [name for name in arrays if name not in self.parameters]
        if not self.parameters:
            raise InputError("The model has no floating-point arrays to train.")
        self.sizes = [arrays[name].size for name in self.parameters]

    @cached_property
    def weights(self) -> Vector:
        return self.flatten(self.arrays)

    def flatten(self, arrays: Arrays) -> Vector:
        # A vector stays the same object, so a simulated block does not carry it twice.
        parts = [a if (a := arrays[name]).ndim == 1 else a.reshape(-1) for name in self.parameters]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def unflatten(self, vector: Vector, dtype: type | None = None) -> Arrays:
        parts = np.split(vector, np.cumsum(self.sizes)[:-1])
        likes = (self.arrays[name] for name in self.parameters)
        return {
            name: part.reshape(like.shape).astype(dtype or like.dtype, copy=False)
            for name, part, like in zip(self.parameters, parts, likes, strict=True)
        }

    def assemble(self, vector: Vector, buffers: Arrays) -> Arrays:
        """All arrays in their first order and dtypes."""
        with np.errstate(over="ignore"):  # the caller checks for infinity
            arrays = {**buffers, **self.unflatten(vector)}
        return {name: np.asarray(arrays[name], like.dtype) for name, like in self.arrays.items()}

    def add_buffers(self, sums: Sums, arrays: Arrays, examples: int) -> None:
        for name in self.buffers:
            if self.arrays[name].dtype.kind == "f":
                sums.add(f"buffer {name}", arrays[name], examples)
            else:
                sums.counters.setdefault(name, arrays[name].copy())

    def mean_buffers(self, sums: Sums) -> Arrays:
        """The plain mean, since extrapolating can make a variance negative."""
        averaged = (name for name in self.buffers if name not in sums.counters)
        return {name: sums.mean(f"buffer {name}") for name in averaged} | sums.counters


def has_overflowed(array: Vector, sent: Vector) -> bool:
    """A buffer such as an attention mask may hold infinity, where it was sent so."""
    finite = np.isfinite(array)
    return not (finite.all() or (finite | (array == sent) | np.isnan(sent)).all())


# No classifier that is still learning has such a loss, although its weights may be finite.
DIVERGED_LOSS = 1e6


@dataclass(frozen=True)
class Participant:
    """What the server knows of a site that it has sampled."""

    slot: int  # its place among those sampled
    start: Vector | None = None  # the weights that it was sent, unless all were sent the same
    examples: int | None = None  # the rows that it joined with, to which it is held
    has_state: bool = False


class UpdateSum(Sum):
    """Replies are folded one at a time, so the server's memory does not grow with the sites."""

    def __init__(
        self,
        algorithm: Algorithm,
        layout: ParameterLayout,
        cohort: Mapping[str, Participant],
        attempt: str,
    ) -> None:
        super().__init__(LocalTraining(), list(cohort))
        self.algorithm, self.layout, self.cohort = algorithm, layout, cohort
        self.attempt = attempt  # the name of the sites' new state, which an aggregator may replace
        self.states: Mapping[str, str | None] = {}  # the names of all sites' state, sampled or not
        self.sums = Sums()
        self.metrics: dict[str, Mapping[str, float]] = {}  # of each site that counted
        self.mean_beta: float | None = None  # where each site's own is hidden

    @property
    def lost_state(self) -> list[str]:
        lost = (site for site, failure in self.failures.items() if failure.code == "state-lost")
        return [site for site in lost if self.cohort[site].has_state]

    @property
    def must_restart(self) -> bool:
        return bool(self.lost_state)

    def add(self, site: str, reply: Message | Answer) -> None:
        algorithm, layout, own = self.algorithm, self.layout, self.cohort[site]
        metrics = self.read_metrics(site, reply)
        examples, sent = int(metrics[records.EXAMPLES]), _read_records(reply)
        arrays, extras = _find_model(sent, layout), _find_extras(sent, layout)
        steps = metrics.get(records.EFFECTIVE_STEPS, math.nan)
        lacks_steps = (algorithm.needs_sgd or algorithm.keeps_site_state) and not (
            0 < steps < math.inf
        )
        if lacks_steps or set(algorithm.extras) - extras.keys():
            raise ValueError("its reply lacks the algorithm's part (nucfl.client.Correction)")
        start = layout.weights if own.start is None else own.start
        weights, change = split_update(start, layout.flatten(arrays), records.CHANGE in sent)
        update = Update(own.slot, examples, steps, weights, change, extras)
        fold_update(self.sums, algorithm, update, layout, arrays)
        self.count(site, metrics | {records.UPDATE_NORM: math.sqrt(np.vdot(change, change))})

    def read_metrics(self, site: str, reply: Message | Answer) -> dict[str, float]:
        metrics, joined = read_metrics(reply), self.cohort[site].examples
        if joined not in (None, examples := int(metrics[records.EXAMPLES])):
            raise ValueError(f"it reports {examples} rows, having joined with {joined}")
        return metrics

    def count(self, site: str, metrics: Mapping[str, float]) -> None:
        self.counted.append(site)
        self.metrics[site] = metrics

    def among(self, sites: Sequence[str]) -> Self:
        """An empty sum for some of the sites, which can be filled elsewhere and then merged."""
        cohort = {site: self.cohort[site] for site in sites}
        return type(self)(self.algorithm, self.layout, cohort, self.attempt)

    def tokens(self) -> dict[str, str | None]:
        """The saved state that each counted site is to start from next."""
        keeping = {site: own.get(records.KEEPS_STATE) for site, own in self.metrics.items()}
        return {site: self.attempt if keeps else None for site, keeps in keeping.items()}


def split_update(start: Vector, sent: Vector, is_change: bool) -> tuple[Vector, Vector]:
    """A site's weights and their change, from whichever of the two it sent."""
    return (start - sent, sent) if is_change else (sent, start - sent)


def fold_update(
    sums: Sums, algorithm: Algorithm, update: Update, layout: ParameterLayout, arrays: Arrays
) -> None:
    """Add one site's update, and the buffers among its `arrays`."""
    sums.add("change", update.change, update.examples)
    algorithm.fold(sums, update)
    layout.add_buffers(sums, arrays, update.examples)


def read_metrics(reply: Message | Answer, examples_key: str = records.EXAMPLES) -> dict[str, float]:
    """Like the readers below, it raises ValueError with the reason to leave the update out."""
    sent: Iterable[Mapping[str, object]]
    if isinstance(reply, Answer):
        sent = [reply.details]
    elif reply.has_error():
        raise read_error(reply.error)
    else:
        sent = records_of(reply.content, MetricRecord).values()
    metrics = {k: v for record in sent for k, v in record.items() if isinstance(v, int | float)}
    examples = metrics.get(examples_key)
    if examples is None or not 1 <= examples < 2**53 or examples != int(examples):
        raise ValueError(f"its {examples_key} is {examples}, not a whole number from 1 up")
    if not math.isfinite(loss := metrics.get(LOSS, 0.0)) or loss > DIVERGED_LOSS:
        size = "NaN" if math.isnan(loss) else f"{loss:.3g}"
        raise ReplyError(f"its loss is {size}, so its training diverged", "diverged")
    if not 0 <= metrics.get(BETA, 0.0) < math.inf:
        raise ValueError(f"its beta is {metrics[BETA]}")
    return metrics


def read_model(reply: Message, layout: ParameterLayout) -> Arrays:
    return _find_model(_read_records(reply), layout)


def _read_records(reply: Message | Answer) -> Mapping[str, Arrays]:
    if isinstance(reply, Answer):
        return reply.records
    return {name: from_record(own) for name, own in records_of(reply.content, ArrayRecord).items()}


def _find_model(sent: Mapping[str, Arrays], layout: ParameterLayout) -> Arrays:
    models = [arrays for name, arrays in sent.items() if not name.startswith(records.EXTRA)]
    if len(models) != 1:
        raise ValueError(f"its reply holds {len(models)} models, not one")
    return _check_arrays(models[0], layout.arrays)


def _find_extras(sent: Mapping[str, Arrays], layout: ParameterLayout) -> Arrays:
    like = {name: layout.arrays[name] for name in layout.parameters}
    return {
        name.removeprefix(records.EXTRA): layout.flatten(_check_arrays(arrays, like))
        for name, arrays in sent.items()
        if name.startswith(records.EXTRA)
    }


def _check_arrays(arrays: Arrays, like: Arrays) -> Arrays:
    if arrays.keys() != like.keys():
        raise ValueError("its arrays have other names than the model's")
    for name, array in arrays.items():
        if array.shape != like[name].shape:
            raise ValueError(f"its array {name} has shape {array.shape}, not {like[name].shape}")
        if has_overflowed(array, like[name]):
            text = "its update holds NaN or infinity, so its training diverged"
            raise ReplyError(text, "diverged")
    return arrays
