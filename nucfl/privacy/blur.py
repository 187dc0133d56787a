"""Noise of about a row's worth, on whatever could otherwise be solved for single rows.

Exact sums over the same rows under several known models are equations with the rows as unknowns.
A site therefore works out every statistic from blurred logits. Whatever is made of them is then a
possible answer, all views of one model agree, and a curve along a grid stays smooth.

The noise follows from the site's rows and the round, so a repeat or a resume gets the same answer.
A hash of the weights would not do, since their last digits differ between machines. The blur is not
differential privacy, and bounds nothing.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from nucfl.calibration.blocks import identify_people
from nucfl.calibration.metrics import Floats, Labels
from nucfl.calibration.query import Predictions, Query
from nucfl.client.gate import Job, Protection, Trained, TrainingLoop, Work
from nucfl.client.training import Trainer
from nucfl.core import Answer, Disclosure, Request
from nucfl.data.schema.floors import count_holders
from nucfl.models.network import Network
from nucfl.protocol.messages import TRAIN
from nucfl.protocol.records import UPDATE_NORM
from nucfl.protocol.requests import BETA, LOSS, LocalTraining
from nucfl.runtime.seeds import derive_rng

# The noise in a split's summed logits, as a multiple of one row's usual distance from the middle.
ROWS_WORTH = {"fully": 1.0, "lightly": 0.2}
_WORDS = {"fully": "blurred", "lightly": "blurred if the rows are few or have a rare class"}
_CROWD = 30


class Blur(Protection):
    """For a site that has a floor, in a run that is not private."""

    def disclose(self, request: type[Request], so_far: Disclosure, rows: int | None) -> Disclosure:
        if issubclass(request, Query) and request.blurred:
            return replace(so_far, protections=(*so_far.protections, _WORDS[request.blurred]))
        return so_far

    def answer(self, request: Request, job: Job, work: Work) -> Answer:
        is_query = isinstance(request, Query) and request.blurred
        # A run from before there were floors goes on as it began.
        if not (is_query or isinstance(request, LocalTraining)) or job.rows().floor <= 1:
            return work(job)
        if isinstance(request, Query):
            return work(replace(job, blur=partial(_blur_split, job, request)))
        return work(replace(job, train=partial(_train, job)))


def blur_logits(
    logits: Floats,
    labels: Labels,
    people: Labels,
    floor: int,
    strength: str,
    rng: np.random.Generator,
) -> Floats:
    """The classes share the noise equally, so the fewer people hold one, the more each gets.

    A sum that reads the labels would otherwise give the logits of a split's only case.
    """
    from scipy.special import chdtri

    centred, person = logits - logits.mean(1, keepdims=True), np.unique_inverse(people)[1]
    # One number stands for each row, since sorting whole rows is slow among many classes.
    marks = (centred * np.sqrt(np.arange(logits.shape[1]))).sum(1)
    _, distinct, tie = np.unique(marks, return_index=True, return_inverse=True)
    # This is a normal logit's deviation, from medians, so that a wild value drowns no other.
    distances = np.linalg.norm(centred[distinct] - np.median(centred[distinct], 0), axis=1)
    spread = np.median(distances) / math.sqrt(chdtri(logits.shape[1] - 1, 0.5))
    # Logits that enough people share are nobody's own, and noise would part them at a threshold.
    sharers = np.bincount(tie[_pair(person, tie)[0]])[tie]
    rows = np.flatnonzero((sharers < floor) | (strength == "fully"))
    # One person's rows of a class get the same noise, which would otherwise average out.
    firsts, holder = _pair(person[rows], own := labels[rows])
    holders = np.bincount(own[firsts])
    sizes = ROWS_WORTH[strength] * spread / np.sqrt(np.count_nonzero(holders) * holders[own])
    blurred = logits.copy()
    blurred[rows] += sizes[:, None] * rng.standard_normal(logits.shape)[firsts[holder]]
    return blurred


def _pair(person: Labels, values: Labels) -> tuple[Labels, Labels]:
    """The first row of each pair of a person and a value, and each row's pair."""
    pairs = person * (values.max(initial=0) + 1) + values
    return np.unique(pairs, return_index=True, return_inverse=True)[1:]


def _blur_split(job: Job, query: Query, split: Predictions, logits: Floats, part: str) -> Floats:
    """Two strengths never share their noise, or it could be subtracted."""
    assert query.blurred
    rows, labels, people = job.rows(), split.labels, identify_people(split)
    subgroups = split.side_columns.values() if query.split == "test" else ()
    if query.blurred == "lightly" and _is_crowd(labels, people, subgroups, rows.floor):
        return logits
    # A training message brings the model of the round before.
    number = job.instruction.round - (job.message.metadata.message_type == TRAIN)
    part += "" if query.output is None else f" {query.output}"
    rng = derive_rng(0, rows.secret, number, query.split, query.blurred, part)
    return blur_logits(logits, labels, people, rows.floor, query.blurred, rng)


def _is_crowd(labels: Labels, people: Labels, subgroups: Iterable[Any], floor: int) -> bool:
    """One model's sums give no logit away if of many people, with enough in each class."""
    levels = (np.unique_inverse(column).inverse_indices for column in subgroups)
    cells = [labels, *(own * (labels.max() + 1) + labels for own in levels)]
    is_common = all(count_holders(own, people)[1].min() >= floor for own in cells)
    return is_common and len(np.unique(people)) >= _CROWD


def _train(job: Job, loop: TrainingLoop, trainer: Trainer) -> Trained:
    """The update is blurred before an algorithm derives its state or extra vectors from it."""
    rows, network = job.rows(), job.model().network
    start, people = network.weights.clone(), rows.people_in_round
    steps, measured = job.train(loop, trainer)
    change = network.weights - start
    rng = derive_rng(rows.training_seed(job.instruction.round), "blur")
    # A site of one batch has no secret order, so these are exact functions of its rows.
    measured[UPDATE_NORM] = float(change.norm())
    is_beta_measured = isinstance(rows.plan.config.calibration.weight, str)
    for key in (LOSS, UPDATE_NORM, *[BETA] * is_beta_measured):
        ceiling = 1.0 if key == BETA and measured[key] <= 1 else math.inf
        measured[key] = min(measured[key] * math.exp(rng.normal() / people), ceiling)
    _blur_layers(network, change, math.sqrt(min(1, rows.floor / people)), rng)
    return steps, measured


def _blur_layers(
    network: Network, change: torch.Tensor, share: float, rng: np.random.Generator
) -> None:
    """The change in a hidden unit that one person activates is a multiple of that person's row."""
    changes = network.split(change)
    if sum(own.ndim > 1 for own in changes) < 2:  # every row moves all of a linear model
        return
    noise = torch.from_numpy(rng.standard_normal(len(change), np.float32)).to(change)
    for own, drawn in zip(changes, network.split(noise), strict=True):
        drawn.mul_(share * own.square().mean().sqrt())
    network.weights.add_(noise)
