"""A site's own model: the federation's, corrected for the site's rows and with its own thresholds.

It is fitted from the finished model alone, so nothing leaves the site for it.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats, Labels, bin_sums, compute_metrics, softmax
from nucfl.calibration.pool import Pool, StoredPredictions
from nucfl.calibration.query import Predictions
from nucfl.calibration.site_correction import SiteCorrection, fit_correction, log_probabilities
from nucfl.core.request import Split
from nucfl.data.schema.names import in_order
from nucfl.evaluation.drift import first_of_each_group, output_histograms, pack_histograms
from nucfl.evaluation.evaluator import Evaluator, Metrics
from nucfl.evaluation.intervals import Z
from nucfl.evaluation.thresholds import Thresholds, fit_thresholds
from nucfl.runs.model import Card
from nucfl.runs.site_models import SiteSummary
from nucfl.runtime.seeds import derive_rng

_FOLDS = 5
_BINS = 20
_FEWEST_FOR_INTERVAL = 30
_HOLDOUT: tuple[Split, ...] = ("calibration", "conformal")


def fit_own_model(
    name: str, card: Card, parts: Mapping[Split, Predictions], in_detail: bool = True
) -> tuple[Card, SiteSummary]:
    """The training and fit rows fit the correction, and the reserved rows only the thresholds.

    `card` says which promises are wanted. Without `in_detail`, figures have no intervals.
    """
    rows, classes = _Rows(card, parts), card.data_schema.classes
    correction = rows.fit(np.ones(len(parts["calibration"].labels), bool))
    labels = np.concatenate([each.labels for each in parts.values()])
    summary = SiteSummary(
        site=name,
        classes=classes,
        basis="member",
        rows={part: len(each.labels) for part, each in parts.items()},
        class_mix=(np.bincount(labels, minlength=len(classes)) / len(labels)).tolist(),
    )
    own = card.model_copy(update={"site": name, "correction": correction, "scope": {}})
    pool = Pool(parts.__getitem__, len(classes), summary.notes.append, name)
    thresholds = fit_thresholds(pool, own.calibrator, card, classes)
    summary.lacks_promise = bool(summary.notes)  # the thresholds leave notes for nothing else
    _measure(summary, rows, correction, thresholds, in_detail)

    held_out = np.concatenate(
        [rows.probs[part][first_of_each_group(parts[part])] for part in _HOLDOUT]
    )
    outputs = pack_histograms(output_histograms(held_out)) if len(held_out) else None
    return own.model_copy(update={**thresholds.thresholds(), "held_out": outputs}), summary


def fit_to_unseen_rows(
    name: str, card: Card, rows: Predictions, in_detail: bool = True
) -> tuple[Card, SiteSummary]:
    """For a site that did not train. If promises are wanted, half of its groups are reserved."""
    # A file may be sorted by class or by date.
    order = derive_rng(0, "unseen rows").permutation(len(rows.labels))
    ids = order if rows.groups is None else rows.groups[order]
    _, firsts, numbers = np.unique(ids, return_index=True, return_inverse=True)
    is_reserved = (np.argsort(np.argsort(firsts)) % 2 == 1) & card.wanted
    places: dict[Split, Labels] = {
        "train": order[:0],
        "calibration": order[~is_reserved[numbers]],
        "conformal": order[firsts[is_reserved]],
        "test": order[:0],
    }
    parts = {
        part: StoredPredictions(
            rows.logits[own],
            rows.labels[own],
            None if rows.groups is None else rows.groups[own],
            {column: values[own] for column, values in rows.side_columns.items()},
        )
        for part, own in places.items()
    }
    card, summary = fit_own_model(name, card, parts, in_detail)
    summary.basis = "labelled"
    summary.notes = [
        note.replace(" or decision.", " or raise decision.").replace(
            "Raise data.holdout", "Give more labelled rows"
        )
        for note in summary.notes
    ]
    return card, summary


class _Rows:
    """A site's rows, with the probabilities that the federation's model gives them."""

    def __init__(self, card: Card, parts: Mapping[Split, Predictions]) -> None:
        self.parts, self.source = parts, np.array(card.class_mix) if card.class_mix else None
        empty = np.zeros((0, len(card.data_schema.classes)))
        self.probs = {
            part: card.federation_calibrator(each.logits) if len(each.labels) else empty
            for part, each in parts.items()
        }

    def fit(self, kept: NDArray[np.bool_]) -> SiteCorrection:
        """To the training rows, and those of the fit rows that are `kept`."""
        probs = np.concatenate([self.probs["train"], self.probs["calibration"][kept]])
        labels = np.concatenate(
            [self.parts["train"].labels, self.parts["calibration"].labels[kept]]
        )
        return fit_correction(probs, labels, len(self.probs["train"]), self.source)

    def cross_validate(self) -> Floats:
        """The fit rows' probabilities, each from a correction that saw none of the row's group."""
        probs, groups = self.probs["calibration"].copy(), self.parts["calibration"].groups
        # Where training rows are the greater part, little is lost by leaving all the others out.
        count = 1 if len(self.probs["train"]) >= len(probs) else _FOLDS
        folds = (np.arange(len(probs)) if groups is None else groups) % count
        for fold in np.unique(folds):
            probs[folds == fold] = self.fit(folds != fold)(probs[folds == fold])
        return probs

    def join(self, names: tuple[Split, ...]) -> StoredPredictions:
        """These parts as one, with the federation's calibration folded into the logits."""
        parts = [self.parts[name] for name in names]
        groups = [each.groups for each in parts if each.groups is not None]
        return StoredPredictions(
            log_probabilities(np.concatenate([self.probs[name] for name in names])),
            np.concatenate([each.labels for each in parts]),
            np.concatenate(groups) if groups else None,
            {
                column: np.concatenate([each.side_columns[column] for each in parts])
                for column in parts[0].side_columns
            },
        )


def _measure(
    summary: SiteSummary,
    rows: _Rows,
    correction: SiteCorrection,
    thresholds: Thresholds,
    in_detail: bool,
) -> None:
    """Compare the two models, on rows that did not fit the correction that judges them."""
    no_promise = Thresholds(positive=thresholds.positive, grouped=thresholds.grouped)
    if len((before := rows.join(("test",))).labels):
        summary.measured_on, own = "test", correction(rows.probs["test"])
    elif len((before := rows.join(_HOLDOUT)).labels):
        own = np.concatenate([rows.cross_validate(), correction(rows.probs["conformal"])])
        # The reserved rows chose the thresholds, so they cannot also check them.
        summary.measured_on, thresholds = "holdout", no_promise
    else:
        return

    def evaluate(each: StoredPredictions, promised: Thresholds) -> Metrics:
        if not in_detail:
            return Metrics(raw=compute_metrics(bin_sums(softmax(each.logits), each.labels, _BINS)))
        pool = Pool(lambda _: each, len(summary.classes), summary.notes.append)
        levels = {column: in_order(set(own)) for column, own in each.side_columns.items()}
        return Evaluator(Calibrator(), promised, summary.classes, _BINS, levels).evaluate(pool)

    after = replace(before, logits=log_probabilities(own))
    summary.federation, summary.own = evaluate(before, no_promise), evaluate(after, thresholds)
    gains = (after.logits - before.logits)[np.arange(len(own)), before.labels]
    summary.gain_interval = _mean_interval(gains[first_of_each_group(before)])


def _mean_interval(values: Floats) -> tuple[float, float] | None:
    """None for a few rows, which may well lack the rare, large losses that offset small gains."""
    if len(values) < _FEWEST_FOR_INTERVAL:
        return None
    margin = Z * values.std(ddof=1) / np.sqrt(len(values))
    return float(values.mean() - margin), float(values.mean() + margin)
