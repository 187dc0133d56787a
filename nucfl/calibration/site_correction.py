"""A site's correction of the federation's probabilities p: softmax(scale * log p + bias).

This is bias-corrected temperature scaling (Alexandari et al. 2020), pulled toward no change. How
hard to pull is not a setting: several priors are tried, and each counts as far as it explains the
site's labels. So a site like the federation keeps almost the federation's model, and one that
lacks a class all but drops it. A correction that cross-validation does not favour is not used.
"""

from typing import TYPE_CHECKING

import numpy as np

from nucfl.calibration.metrics import Floats, Labels, log_losses, softmax
from nucfl.config.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

# A probability is raised to this before its log is taken. Float32, as in ONNX, can hold it.
_FLOOR = 1e-30
# The standard deviations of the bias's normal priors, in log-odds.
_BIAS_SPREADS = (0.1, 0.3, 1.0, 3.0)
# The strengths of the priors on the site's class mix, in rows for each class.
_MIX_PRIOR_ROWS = (1, 10, 100)
# The log of the scale has a narrow prior and, with a small weight, a wide one: a few dozen rows
# fit a scale badly, so it moves only on strong evidence.
_SCALE_PRIORS = ((0.95, 0.02), (0.05, 0.4))  # weight, standard deviation
_LOG_SCALES = np.linspace(-2, 2, 201)
_NEWTON_STEPS = 50
_LONGEST_STEP = 4.0
# With more classes only the Hessian's diagonal is used, so that time grows in step with them.
_MOST_CLASSES_FOR_HESSIAN = 100
_TURNS = 5  # The scale and the bias are fitted in turn, this many times at most.
FOLDS = 5
# Fitting a parameter flatters the summed log loss by about 1. So much for each is no accident.
_CLEAR_GAIN = 10
_EM_TOLERANCE, _MOST_EM_STEPS = 1e-8, 5000


class SiteCorrection(Settings):
    scale: float
    bias: list[float]

    def __call__(self, probs: Floats) -> Floats:
        return softmax(self.scale * log_probabilities(probs) + self.bias)

    def inverse(self) -> "SiteCorrection":
        return SiteCorrection(scale=1 / self.scale, bias=[-b / self.scale for b in self.bias])

    def check(self, classes: int) -> None:
        """Raise ValueError unless this has one finite bias for each class, and a finite scale."""
        if len(self.bias) != classes:
            raise ValueError(
                f"the site correction has {len(self.bias)} biases for {classes} classes"
            )
        if not np.isfinite([self.scale, *self.bias]).all():
            raise ValueError("the site correction holds NaN or infinity")

    def apply(self, probs: "Tensor") -> "Tensor":
        """Apply the correction in PyTorch, which can be traced for ONNX."""
        return (self.scale * probs.clamp_min(_FLOOR).log() + probs.new_tensor(self.bias)).softmax(1)


def class_mix_bias(source: Floats, target: Floats) -> Floats:
    """Apply Bayes' rule for a population that differs from `source` in its class mix alone."""
    shift = np.log(target / source)
    return np.asarray(shift - shift.mean())


def log_probabilities(probs: Floats) -> Floats:
    return np.log(np.maximum(probs, _FLOOR))


def choose_correction(
    probs: Floats,
    labels: Labels,
    trained_on: int = 0,
    source: Floats | None = None,
    groups: Labels | None = None,
) -> SiteCorrection | None:
    """The fit of `fit_correction`, or None unless it lowers the cross-validated log loss."""
    places = np.arange(len(labels))
    people = places if groups is None else np.unique_inverse(groups)[1]
    is_trained = places < trained_on

    def gain(fit: SiteCorrection, rows: Labels) -> float:
        # Training rows would always favour a sharper scale, so they judge the bias alone.
        scores, own = log_probabilities(probs[rows]), labels[rows]
        before = np.where(is_trained[rows, None], fit.scale, 1) * scores
        return float(
            (log_losses(before, own) - log_losses(fit.scale * scores + fit.bias, own)).sum()
        )

    correction = fit_correction(probs, labels, trained_on, source)
    rows_each = np.bincount(people)[people].mean() if len(people) else 1
    if gain(correction, places) > _CLEAR_GAIN * probs.shape[1] * rows_each:
        return correction
    total = 0.0
    for fold in np.unique(people % FOLDS):
        kept = people % FOLDS != fold
        fit = fit_correction(probs[kept], labels[kept], int(is_trained[kept].sum()), source)
        total += gain(fit, places[~kept])
    return correction if total > 0 else None


def fit_correction(
    probs: Floats, labels: Labels, trained_on: int = 0, source: Floats | None = None
) -> SiteCorrection:
    """Fit to rows of which the model was trained on the first `trained_on`.

    All rows fit the bias. Only the others fit the scale, since a model is too often right on its
    training rows. `source` is the federation's class mix, where that is known.
    """
    scores, classes = log_probabilities(probs), probs.shape[1]
    centres = [np.zeros(classes)]
    if source is not None:
        # A model that has memorised its training rows shows no error there for a bias to correct,
        # though the site's class mix may be far from the federation's.
        centres.append(class_mix_bias(source, _class_mix(labels, source)))
    scale, bias = 1.0, _average_bias(scores, labels, centres)
    for _ in range(_TURNS):
        better = _fit_scale(scores[trained_on:] + bias / scale, labels[trained_on:])
        if abs(better / scale - 1) < 0.01:
            break
        scale, bias = better, _average_bias(better * scores, labels, centres)
    return SiteCorrection(scale=scale, bias=bias.tolist())


def fit_bias(probs: Floats, labels: Labels, centre: Floats, spread: float) -> tuple[Floats, float]:
    """The likeliest bias under a normal prior, and Laplace's log evidence for that prior.

    The evidence is relative to that of no bias at all.
    """
    counts = np.bincount(labels, minlength=len(centre))
    squares = np.square(probs) if len(centre) > _MOST_CLASSES_FOR_HESSIAN else None

    def loss(bias: Floats) -> float:
        # Reweighting the probabilities is far quicker than a new softmax of every row.
        top = bias.max()
        nll = np.log(probs @ np.exp(bias - top)).sum() - counts @ (bias - top)
        return float(nll + np.square((bias - centre) / spread).sum() / 2)

    bias, least = centre, loss(centre)
    for _ in range(_NEWTON_STEPS):
        weights = np.exp(bias - bias.max())
        norms = probs @ weights
        expected = weights * (probs.T @ (1 / norms))
        gradient = expected - counts + (bias - centre) / spread**2
        if squares is None:
            shifted = probs * weights / norms[:, None]
            hessian = np.diag(expected + 1 / spread**2) - shifted.T @ shifted
            step, log_det = np.linalg.solve(hessian, gradient), np.linalg.slogdet(hessian)[1]
        else:
            diagonal = expected + 1 / spread**2 - weights**2 * (squares.T @ norms**-2)
            step, log_det = gradient / diagonal, np.log(diagonal).sum()
        if gradient @ step < (1e-9 if squares is None else 1e-2):
            break
        step *= min(1, _LONGEST_STEP / np.abs(step).max())
        while (trial := loss(bias - step)) > least:
            step /= 2
        if trial == least:
            break
        bias, least = bias - step, trial
    return bias, float(-least - log_det / 2 - len(centre) * np.log(spread))


def _class_mix(labels: Labels, source: Floats) -> Floats:
    """The posterior mean of the labels' mix, under Dirichlet priors around `source`."""
    from scipy.special import gammaln

    counts = np.bincount(labels, minlength=len(source))
    before = np.outer(_MIX_PRIOR_ROWS, len(source) * source)
    after = before + counts
    evidence = (gammaln(after) - gammaln(before)).sum(1)
    evidence -= gammaln(after.sum(1)) - gammaln(before.sum(1))
    return np.asarray(softmax(evidence) @ (after / after.sum(1, keepdims=True)))


def _average_bias(scores: Floats, labels: Labels, centres: list[Floats]) -> Floats:
    probs = softmax(scores)
    fits = [
        fit_bias(probs, labels, centre, spread) for centre in centres for spread in _BIAS_SPREADS
    ]
    biases, evidence = zip(*fits, strict=True)
    return np.asarray(softmax(np.array(evidence)) @ np.array(biases))


def _fit_scale(scores: Floats, labels: Labels) -> float:
    """The posterior mean of the scale's log, on a grid."""
    from scipy.interpolate import CubicSpline

    prior = sum(
        weight / spread * np.exp(-np.square(_LOG_SCALES / spread) / 2)
        for weight, spread in _SCALE_PRIORS
    )
    knots = _LOG_SCALES[::10]  # the loss is smooth, so a few passes over the rows give it all
    losses = [log_losses(np.exp(knot) * scores, labels).sum() for knot in knots]
    posterior = softmax(np.log(prior) - CubicSpline(knots, losses)(_LOG_SCALES))
    return float(np.exp(posterior @ _LOG_SCALES))


def estimate_class_mix(probs: Floats, source: Floats, prior_rows: float | None = None) -> Floats:
    """The class mix of unlabelled rows, by expectation-maximisation (Saerens et al. 2002).

    It assumes that each class looks as it did in the federation, and that only the mix differs.
    The estimate is pulled toward `source` by `prior_rows` rows (by default, one for each class).
    `source` is the mean of the same model's probabilities on the federation's holdout. Label
    frequencies in its place would turn any bias of the model into a false shift.
    """
    pull = probs.shape[1] if prior_rows is None else prior_rows
    ratios = probs / source
    mix = source
    for _ in range(_MOST_EM_STEPS):
        expected_rows = mix * (ratios.T @ (1 / (ratios @ mix)))
        mix, before = (expected_rows + pull * source) / (len(probs) + pull), mix
        if np.abs(mix - before).max() < _EM_TOLERANCE:
            break
    return mix


def mix_differs(probs: Floats, source: Floats, mix: Floats, source_rows: float) -> bool:
    """Whether `mix` explains the rows better than `source` by more than chance would, at 5%.

    This is the likelihood-ratio test, widened because `source` is itself from `source_rows` rows.
    """
    from scipy.special import chdtri

    log_ratio = np.log(probs @ (mix / source)).sum()
    return bool(2 * log_ratio / (1 + len(probs) / source_rows) > chdtri(len(source) - 1, 0.05))
