"""Histograms of the conformal split's scores, from which thresholds are chosen."""

import numpy as np

from nucfl.calibration.blocks import Blocks, Neighbours, count_people, total_people
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.merging import choose_withheld
from nucfl.calibration.metrics import Floats, Labels, Mask
from nucfl.calibration.query import Predictions, Query
from nucfl.core import Arrays, Shapes, are_counts

# Lower edges of the histograms. Even steps in log-odds stay fine near both 0 and 1.
EDGES = np.concatenate([[0.0], 1 / (1 + np.exp(-np.linspace(-16, 16, 641)))])


def at_or_above(counts: Floats) -> Floats:
    """For each edge, the count in its cell and all higher ones."""
    return np.cumsum(counts[..., ::-1], axis=-1)[..., ::-1]


def count_by_confidence(
    confidence: Floats, wrong: Mask, labels: Labels | None = None, classes: int = 1
) -> Floats:
    """Count the rows and the errors in each cell. With `labels`, count them for each class."""
    cells = np.searchsorted(EDGES, confidence, side="right") - 1
    cells, size = (cells, 1) if labels is None else (cells + labels * len(EDGES), classes)
    counts = [np.bincount(own, minlength=size * len(EDGES)) for own in (cells, cells[wrong])]
    tables = np.array(counts, np.float64).reshape(2, size, -1).swapaxes(0, 1).copy()
    return np.asarray(tables[0]) if labels is None else tables


def histograms(probs: Floats, labels: Labels, per_class: bool = False) -> Floats:
    """Count rows by confidence, errors by confidence, and rows by the true class's probability.

    With `per_class`, the same three are counted for the rows of each true class.
    """
    scores = probs[np.arange(len(labels)), labels]
    wrong = probs.argmax(1) != labels
    return _tabulate(probs.max(1), scores, wrong, labels if per_class else None, probs.shape[1])


def _tabulate(
    confidence: Floats, scores: Floats, wrong: Mask, labels: Labels | None, classes: int
) -> Floats:
    by_confidence, by_score = (
        count_by_confidence(own, wrong, labels, classes) for own in (confidence, scores)
    )
    return np.concatenate([by_confidence, by_score[..., :1, :]], axis=-2)


class ConformalScores(Query):
    """`counts` are the `histograms`, with each block in the cell of its worst member.

    `straddling` counts, for each edge, the rows and the errors of the blocks that lie across it.
    Those errors count as accepted there and the correct rows do not, so a guarantee from blocks
    holds for the rows themselves.
    """

    name = "scores"
    wording = "histograms of the conformal holdout"
    split = "conformal"
    floored = "cells"
    blurred = None  # it holds only counts, and a guarantee must be about the model itself

    calibrator: Calibrator
    per_class: bool = False
    with_classes: bool = False  # the totals that show whether a guarantee gives up on a class

    def compute(self, predictions: Predictions) -> Arrays:
        probs, labels = self.calibrator(predictions.logits), predictions.labels
        neighbours, rows = Neighbours(predictions), np.arange(len(labels))
        blocks = neighbours.by_confidence
        lowest, highest = blocks.lowest(probs.max(1)), blocks.highest(probs.max(1))
        if probs.shape[1] == 2:
            scores = np.column_stack([blocks.lowest(own) for own in probs.T])[rows, labels]
        else:
            # A correct row's score is its confidence, and must show no more than its block does.
            scores = np.minimum(probs[rows, labels], lowest)
            scores = Blocks.along(scores, predictions.floor, neighbours.people).lowest(scores)
        wrong, classes = probs.argmax(1) != labels, probs.shape[1]
        if self.per_class and classes == 2:
            wrong = _blame_both(wrong, labels, blocks)
        counts, tops = (
            _tabulate(own, scores, wrong, labels if self.per_class else None, classes)
            for own in (lowest, highest)
        )
        straddling = np.ascontiguousarray(at_or_above((tops - counts)[..., :2, :]))
        sums = {"counts": counts, "straddling": straddling, "people": total_people(predictions)}
        return sums | ({"classes": _count_classes(probs, neighbours)} if self.with_classes else {})

    def shapes(self, classes: int) -> Shapes:
        tables, edges = (classes,) if self.per_class else (), len(EDGES)
        shapes: Shapes = {"counts": (*tables, 3, edges), "straddling": (*tables, 2, edges)}
        return shapes | {"people": ()} | ({"classes": (3, classes)} if self.with_classes else {})

    def is_possible(self, answer: Arrays) -> bool:
        return all(map(are_counts, answer.values()))


def _blame_both(wrong: Mask, labels: Labels, blocks: Blocks) -> Mask:
    """Where a block predicts both classes, each class takes all its errors, as far as it has rows.

    Errors by class would otherwise show how the block divides, and the labels of its smaller part.
    """
    if blocks.index is None:
        return wrong
    predicted, blamed = (labels ^ wrong).astype(np.float64), wrong.copy()
    for block in np.unique(blocks.index[blocks.lowest(predicted) != blocks.highest(predicted)]):
        inside = blocks.index == block
        for own in (np.flatnonzero(inside & (labels == label)) for label in (0, 1)):
            blamed[own] = np.arange(len(own)) < wrong[inside].sum()
    return blamed


def _count_classes(probs: Floats, neighbours: Neighbours) -> Floats:
    """Each class's rows and correct rows, if it has people enough, and its expected rows."""
    labels, classes = neighbours.predictions.labels, probs.shape[1]
    correct = neighbours.blur(probs, bins=1).predicted == labels
    counts = np.array([np.bincount(labels, own, classes) for own in (None, correct)], np.float64)
    people = count_people(neighbours.people, labels, classes)
    counts[:, choose_withheld(people[:, None], neighbours.predictions.floor)] = 0
    return np.vstack([counts, probs.sum(0).round()])
