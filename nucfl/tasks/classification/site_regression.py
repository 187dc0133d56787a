"""What a site could have had without joining: a ridge logistic regression on its own rows alone."""

import warnings
from collections.abc import Sequence

import numpy as np

from nucfl.calibration.blocks import identify_people
from nucfl.calibration.metrics import Floats, Labels
from nucfl.calibration.query import Predictions
from nucfl.evaluation.intervals import Z
from nucfl.runs.records import SiteRegression
from nucfl.tasks.inputs import table_of

# The variances of the coefficients' prior, which scikit-learn calls C, from the strongest penalty.
_VARIANCES = (0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0)
_FOLDS = 4
_ENOUGH_TO_CHOOSE = 500  # rows that are left out, after which no more folds are fitted
# In a site's own standard deviations. One wild value would make this an unfairly weak rival.
_REACH = 5
_FEWEST_FOR_INTERVAL = 30
# Rows x inputs x classes. A larger fit could take longer than the server waits for a site.
_MOST_WORK = 2 * 10**8


def compare_with_own_regression(
    train: Predictions, measured: Sequence[Predictions] | None, own_losses: Floats
) -> SiteRegression | None:
    """`own_losses` are the log losses of the site's own model on the `measured` splits, in turn.

    With no such splits they are of the training rows, on which the regression is cross-validated.
    """
    if not len(train.labels) or (table := table_of(train)) is None:
        return None
    classes = len(table.schema.classes)
    if len(train.labels) * table.schema.encoded_shape[0] * classes > _MOST_WORK:
        return None
    x = np.concatenate(list(train.inputs()))
    # The least spread is that of an even flag, so that a rare one is penalised no less.
    centre, spread = x.mean(0), np.maximum(x.std(0), 0.5)
    x, people = ((x - centre) / spread).clip(-_REACH, _REACH), identify_people(train)
    variance = _choose_variance(x, train.labels, people, classes)
    if measured is None:
        # These parts differ from those that chose the penalty.
        losses, parts, y = np.zeros(len(x)), people % (_FOLDS + 1), train.labels
        for out in (parts == part for part in np.unique(parts)):
            losses[out] = _fit_and_measure(x[~out], y[~out], classes, variance, x[out], y[out])
    else:
        measured = [split for split in measured if len(split.labels)]
        new = np.concatenate([batch for split in measured for batch in split.inputs()])
        new = ((new - centre) / spread).clip(-_REACH, _REACH)
        labels = np.concatenate([split.labels for split in measured])
        losses = _fit_and_measure(x, train.labels, classes, variance, new, labels)
        ids = [split.groups for split in measured if split.groups is not None]
        people = np.unique_inverse(np.concatenate(ids))[1] if ids else np.arange(len(labels))
    return SiteRegression(nll=losses.mean(), gain_interval=_interval(losses - own_losses, people))


def _choose_variance(x: Floats, labels: Labels, people: Labels, classes: int) -> float:
    """Weaken the penalty until two in a row do no better on the people who are left out."""
    if people.max() < _FOLDS:
        return _VARIANCES[0]
    folds = people % _FOLDS
    enough = np.searchsorted(np.bincount(folds).cumsum(), _ENOUGH_TO_CHOOSE) + 1
    left_out, losses = [folds == fold for fold in range(_FOLDS)[:enough]], list[float]()
    for variance in _VARIANCES:
        fits = (
            _fit_and_measure(x[~out], labels[~out], classes, variance, x[out], labels[out])
            for out in left_out
        )
        losses.append(sum(each.sum() for each in fits))
        if np.argmin(losses) < len(losses) - 2:
            break
    return _VARIANCES[np.argmin(losses)]


def _fit_and_measure(
    x: Floats, labels: Labels, classes: int, variance: float, new: Floats, new_labels: Labels
) -> Floats:
    """Each new row's log loss. Half a typical row of each class keeps an absent one possible."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    weights = np.append(np.ones(len(x)), np.full(classes, 0.5))
    x, labels = np.pad(x, ((0, classes), (0, 0))), np.append(labels, np.arange(classes))
    with warnings.catch_warnings():
        # A fit that stops short is still a model, and it is measured as it stands.
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes is greater")
        fitted = LogisticRegression(C=variance, max_iter=200).fit(x, labels, weights)
    probs = fitted.predict_proba(new)[np.arange(len(new)), new_labels]
    return np.asarray(-np.log(np.maximum(probs, 1e-30)))


def _interval(gains: Floats, people: Labels) -> tuple[float, float] | None:
    """The 95% interval of the rows' mean, where one person's rows may be alike."""
    if (count := people.max() + 1) < _FEWEST_FOR_INTERVAL:
        return None
    sums = np.bincount(people, gains - gains.mean())
    margin = Z * np.sqrt(count / (count - 1) * np.square(sums).sum()) / len(gains)
    return float(gains.mean() - margin), float(gains.mean() + margin)
