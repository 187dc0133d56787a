"""A site's own model: the federation's, corrected for the site's rows and with its own thresholds.

It is fitted from the finished model alone, so nothing leaves the site for it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from nucfl.calibration import site_correction
from nucfl.calibration.blocks import identify_people
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats, Labels, Mask, bin_sums, compute_metrics, softmax
from nucfl.calibration.query import Pool, Predictions, StoredPredictions, take_rows
from nucfl.config.sections import BY_SITE
from nucfl.core import Split
from nucfl.evaluation.evaluator import Evaluator, Metrics
from nucfl.evaluation.intervals import Z
from nucfl.evaluation.monitoring import first_of_each_group, output_histograms, pack_histograms
from nucfl.evaluation.reference import Reference
from nucfl.evaluation.thresholds import Thresholds
from nucfl.evaluation.thresholds.fallback import Offer, fit_site_thresholds
from nucfl.evaluation.thresholds.rule import HELD_IN
from nucfl.runtime.seeds import derive_rng
from nucfl.tasks.classification.decisions import find_unprotected
from nucfl.tasks.classification.evaluation import evaluate_rows
from nucfl.tasks.classification.site_regression import compare_with_own_regression

if TYPE_CHECKING:
    from nucfl.runs.model import Card, SiteSummary

_BINS = 20
_FEWEST_FOR_INTERVAL = 30
_HOLDOUT: tuple[Split, ...] = ("calibration", "conformal")


def fit_own_model(
    name: str,
    card: Card,
    splits: Mapping[Split, Predictions],
    in_detail: bool = True,
    basis: Literal["member", "labelled"] = "member",
    *,
    with_regression: bool = False,
    folds: int | str | None = None,
) -> tuple[Card, SiteSummary]:
    """Training and calibration rows fit the correction, and conformal rows the thresholds.

    `card` says which guarantees are wanted, and has the thresholds to fall back on. Without
    `in_detail`, metrics have no intervals.
    """
    from nucfl.runs.model import SiteSummary  # late, because it imports PyTorch

    rows, classes = _Rows(card, splits), card.data_schema.classes
    correction = rows.fit(np.ones(len(splits["calibration"].labels), bool))
    labels = np.concatenate([each.labels for each in splits.values()])
    summary = SiteSummary(
        site=name,
        classes=classes,
        basis=basis,
        is_corrected=correction is not None,
        rows={split: len(each.labels) for split, each in splits.items()},
        class_mix=(np.bincount(labels, minlength=len(classes)) / len(labels)).tolist(),
    )
    own = card.model_copy(update={"site": name, "correction": correction, "scope": {}})
    pool = Pool(splits.__getitem__, len(classes), summary.notes.append, name)
    advice = "Raise data.holdout" if basis == "member" else "Give more labelled rows"
    firsts = {split: first_of_each_group(splits[split]) for split in _HOLDOUT}
    held_out = np.concatenate([rows.probs[split][own] for split, own in firsts.items()])
    outcomes = np.concatenate([splits[split].labels[own] for split, own in firsts.items()])
    # Another site's model holds the federation's thresholds only where it fell back on them.
    kinds = [kind for kind in HELD_IN if card.site is None or card.borrows(kind)]
    offer = Offer(card, kinds, basis == "member" and not card.needs_site, held_out, outcomes)
    thresholds = fit_site_thresholds(pool, own.calibrator, offer, classes, advice)
    summary.lacks_guarantee = thresholds.lacks_guarantee
    summary.borrowed = thresholds.fallback.kinds if thresholds.fallback else []
    _measure(summary, rows, correction, thresholds, in_detail, with_regression, folds)
    thresholds.unprotected = find_unprotected(thresholds, summary.own, classes)

    if not len(held_out):
        # Test rows stand in. Under folds, only training rows have the final model's outputs.
        unseen: Split = "train" if folds else "test"
        held_out = rows.probs[unseen][first_of_each_group(splits[unseen])]
    outputs = pack_histograms(output_histograms(held_out)) if len(held_out) else None
    changes = {**thresholds.thresholds(), "held_out": outputs, "held_out_low": None}
    changes["reference"] = Reference.of(summary.own)
    return own.model_copy(update=changes), summary


def fit_to_unseen_rows(
    name: str, card: Card, rows: Predictions, in_detail: bool = True
) -> tuple[Card, SiteSummary]:
    """If guarantees are wanted, half of the groups become the conformal split."""
    # A file may be sorted by class or by date.
    order = derive_rng(0, "unseen rows").permutation(len(rows.labels))
    ids = order if rows.groups is None else rows.groups[order]
    _, firsts, numbers = np.unique(ids, return_index=True, return_inverse=True)
    is_conformal = (np.argsort(np.argsort(firsts)) % 2 == 1) & card.wanted
    places: dict[Split, Labels] = {
        "train": order[:0],
        "calibration": order[~is_conformal[numbers]],
        "conformal": order[firsts[is_conformal]],
        "test": order[:0],
    }
    splits = {split: take_rows(rows, own) for split, own in places.items()}
    return fit_own_model(name, card, splits, in_detail, "labelled")


def fit_to_unlabelled_rows(name: str, card: Card, logits: Floats) -> tuple[Card, SiteSummary]:
    """Only the class mix can be fitted without labels. The card must hold the federation's."""
    from nucfl.runs.model import SiteSummary

    probs, source = card.federation_calibrator(logits), np.array(card.class_mix)
    mix = site_correction.estimate_class_mix(probs, source)
    notes = [
        f"No labels were found (data.label: {card.reading.label}), so only the class mix was "
        "fitted, and this model gives no guarantee. If these rows differ in another way, such as "
        "their device or population, it can be worse than the federation's."
    ]
    correction: site_correction.SiteCorrection | None = None
    if site_correction.mix_differs(probs, source, mix, card.class_mix_rows):
        bias = site_correction.class_mix_bias(source, mix).tolist()
        correction = site_correction.SiteCorrection(scale=1, bias=bias)
    else:
        mix = source
        notes.append("The mix does not measurably differ, so the probabilities are unchanged.")
    changes = {
        **card.without_guarantees().thresholds(),
        "site": name,
        "correction": correction,
        "held_out": pack_histograms(output_histograms(probs)),
        "held_out_low": None,
        "reference": Reference(),
        "scope": {},
    }
    summary = SiteSummary(
        site=name,
        classes=card.data_schema.classes,
        basis="unlabelled",
        is_corrected=correction is not None,
        rows={"calibration": len(probs)},
        class_mix=mix.tolist(),
        notes=notes,
    )
    return card.model_copy(update=changes), summary


class _Rows:
    """A site's rows, with the probabilities that the federation's model gives them."""

    def __init__(self, card: Card, splits: Mapping[Split, Predictions]) -> None:
        self.splits, self.source = splits, np.array(card.class_mix) if card.class_mix else None
        empty = np.zeros((0, len(card.data_schema.classes)))
        self.probs = {
            split: card.federation_calibrator(each.logits) if len(each.labels) else empty
            for split, each in splits.items()
        }

    def fit(self, kept: Mask) -> site_correction.SiteCorrection | None:
        """The correction, if any, that the training rows and `kept` calibration rows favour."""
        train, held = self.splits["train"], take_rows(self.splits["calibration"], kept)
        probs = np.concatenate([self.probs["train"], self.probs["calibration"][kept]])
        labels = np.concatenate([train.labels, held.labels])
        ids = [each.groups for each in (train, held) if each.groups is not None]
        groups = np.concatenate(ids) if ids else None
        return site_correction.choose_correction(
            probs, labels, len(train.labels), self.source, groups
        )

    def cross_validate(self) -> Floats:
        """Correct each calibration row with a fit and a choice that saw none of its group."""
        probs, groups = self.probs["calibration"].copy(), self.splits["calibration"].groups
        # Where training rows are the greater part, little is lost by leaving all the others out.
        count = 1 if len(self.probs["train"]) >= len(probs) else site_correction.FOLDS
        folds = (np.arange(len(probs)) if groups is None else groups) % count
        for fold in np.unique(folds):
            if correction := self.fit(folds != fold):
                probs[folds == fold] = correction(probs[folds == fold])
        return probs

    def correct_out_of_fold(self) -> Floats:
        """Correct each test row as training rows are, by a fit that saw none of its person's."""
        test, probs = self.splits["test"], self.probs["test"]
        parts, corrected = identify_people(test) % site_correction.FOLDS, probs.copy()
        for out in (parts == part for part in np.unique(parts)):
            labels = test.labels[~out]
            fit = site_correction.fit_correction(probs[~out], labels, len(labels), self.source)
            corrected[out] = fit(probs[out])
        return corrected

    def join(self, names: tuple[Split, ...]) -> StoredPredictions:
        """Join these splits, with the federation's calibration folded into the logits."""
        splits = [self.splits[name] for name in names]
        groups = [each.groups for each in splits if each.groups is not None]
        filled = [each for each in splits if len(each.labels)]
        alone = [each.regression_logits for each in filled if each.regression_logits is not None]
        return StoredPredictions(
            site_correction.log_probabilities(np.concatenate([self.probs[name] for name in names])),
            np.concatenate([each.labels for each in splits]),
            np.concatenate(groups) if groups else None,
            {
                column: np.concatenate([each.side_columns[column] for each in splits])
                for column in splits[0].side_columns
            },
            regression_logits=np.concatenate(alone) if alone else None,
        )


def _measure(
    summary: SiteSummary,
    rows: _Rows,
    correction: site_correction.SiteCorrection | None,
    thresholds: Thresholds,
    in_detail: bool,
    with_regression: bool,
    folds: int | str | None,
) -> None:
    """Compare the two models, on rows that did not fit the correction that judges them."""
    no_guarantee = thresholds.without_guarantees()
    if folds:
        before, is_left_out = rows.join(("test",)), folds == BY_SITE
        summary.measured_on = "sites" if is_left_out else "folds"
        # A fit without this site may need a correction that the final one, which had it, does not.
        own = rows.correct_out_of_fold() if correction or is_left_out else None
    elif len((before := rows.join(("test",))).labels):
        summary.measured_on = "test"
        own = correction(rows.probs["test"]) if correction else None
    elif len((before := rows.join(_HOLDOUT)).labels):
        own = (
            np.concatenate([rows.cross_validate(), correction(rows.probs["conformal"])])
            if correction
            else None
        )
        # The conformal rows chose the thresholds, so they cannot also check them.
        summary.measured_on, thresholds = "holdout", no_guarantee
    else:
        return

    def evaluate(each: StoredPredictions, guaranteed: Thresholds) -> Metrics:
        if not in_detail:
            return Metrics(raw=compute_metrics(bin_sums(softmax(each.logits), each.labels, _BINS)))
        evaluator = Evaluator(Calibrator(), guaranteed, summary.classes, _BINS)
        return evaluate_rows(evaluator, each, summary.notes.append)

    after = (
        before if own is None else replace(before, logits=site_correction.log_probabilities(own))
    )
    summary.federation, summary.own = evaluate(before, no_guarantee), evaluate(after, thresholds)
    if with_regression:
        names: tuple[Split, ...] = _HOLDOUT if summary.measured_on == "holdout" else ("test",)
        losses = -after.logits[np.arange(len(before.labels)), after.labels]
        measured = None if folds else [rows.splits[name] for name in names]
        summary.alone = compare_with_own_regression(rows.splits["train"], measured, losses)
    gains = (after.logits - before.logits)[np.arange(len(before.labels)), before.labels]
    gains = gains[first_of_each_group(before)]
    # A few rows may lack the rare, large losses that offset the gains, so they get no interval.
    if own is not None and len(gains) >= _FEWEST_FOR_INTERVAL:
        margin = Z * gains.std(ddof=1) / np.sqrt(len(gains))
        summary.gain_interval = float(gains.mean() - margin), float(gains.mean() + margin)
