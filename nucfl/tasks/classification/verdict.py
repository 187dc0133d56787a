"""What the metrics mean, in words that claim no more than the rows can show.

A risk has a verdict of its own. This one is for a choice among many classes.
"""

from collections.abc import Mapping
from dataclasses import replace

from nucfl.errors import listing
from nucfl.evaluation.evaluator import Measurement, Metrics, beyond_noise
from nucfl.tasks.classification.risk_verdict import judge_risk, state_risk_faults
from nucfl.tasks.wording import Verdict, quote

# Where chance alone reaches this ECE, finding nothing says little about the model.
_TOO_NOISY = 0.05
# On fewer rows than this, finding nothing is no news.
_FEWEST_ROWS = 30
_MOST_NAMED = 3


def judge(
    metrics: Metrics,
    method: str,
    delivered: bool = True,
    external: Mapping[str, Metrics] | None = None,
) -> Verdict:
    """The gravest finding leads: a class or skill that is missing, and then confidence."""
    external = external or {}
    if metrics.is_risk:
        return judge_risk(metrics, method, delivered, external)
    base = judge_confidence(metrics.raw, metrics.calibrated, method, delivered)
    faults = state_faults(metrics)
    new_sites = [_state_new_site(*pair) for pair in list(external.items())[:_MOST_NAMED]]
    findings = [*base.findings, *new_sites]
    return replace(base, findings=findings, warns=base.warns or bool(faults), faults=faults)


def _state_new_site(name: str, metrics: Metrics) -> str:
    final = metrics.final
    return (
        f"At {quote(name)}, which took no part, it was right on {final['accuracy']:.1%} of "
        f"{final['count']:,} rows, and {finding(final)}."
    )


def finding(metrics: Measurement) -> str:
    """A phrase to follow "the model is"."""
    if not beyond_noise(metrics):
        return "not measurably miscalibrated"
    gap = metrics["confidence"] - metrics["accuracy"]
    if abs(gap) < metrics["ece"] / 2:
        return f"miscalibrated in both directions, by {_points(metrics['ece'])}"
    return f"{'overconfident' if gap > 0 else 'underconfident'} by {_points(abs(gap))}"


def judge_confidence(
    raw: Measurement, calibrated: Measurement | None, method: str, delivered: bool = True
) -> Verdict:
    """Judge the model that the reader has, and then say what the post-hoc `method` does.

    With `delivered`, that model includes the method.
    """
    final = calibrated if calibrated and delivered else raw
    model = f"After {method}, the model" if calibrated and delivered else "The model"
    if beyond_noise(final):
        headline = f"{model} is {finding(final)}."
    elif final["noise_floor"] > _TOO_NOISY or final["count"] < _FEWEST_ROWS:
        headline = "There are too few rows to tell how well the model is calibrated."
    else:
        headline = f"{model}'s confidence matches its accuracy, as far as these rows can tell."
    sentences = [
        f"On {final['count']:,} rows it was {final['confidence']:.1%} sure on average, and right "
        f"{final['accuracy']:.1%} of the time.",
        f"Its confidence is typically off by {_points(final['ece'])} (ECE); a perfectly calibrated "
        f"model would seem off by about {100 * final['noise_floor']:.1f} on this many rows.",
    ]
    if calibrated and delivered:
        sentences += [f"Before {method} it was {finding(raw)}.", _change(raw, calibrated)]
    elif calibrated:
        sentences += [f"With {method} it is {finding(calibrated)}.", _change(raw, calibrated)]
    return Verdict([headline], sentences, warns=beyond_noise(final))


def _change(raw: Measurement, calibrated: Measurement) -> str:
    change = f"ECE went from {raw['ece']:.2%} to {calibrated['ece']:.2%}"
    if calibrated["ece_interval"][1] < raw["ece_interval"][0]:
        return f"{change}, a gain larger than noise."
    if calibrated["ece_interval"][0] > raw["ece_interval"][1]:
        return f"{change}: the step made calibration worse, by more than noise."
    return f"{change}; the two intervals overlap, so that change may be noise."


def _points(fraction: float) -> str:
    return f"{100 * fraction:.{1 if fraction >= 0.001 else 2}f} percentage points"


def state_faults(metrics: Metrics | None) -> list[str]:
    """Say, with the evidence, if a class is never predicted or the base rate is not beaten."""
    if metrics and metrics.is_risk:
        return state_risk_faults(metrics)
    if metrics is None or metrics.base_rate is None:  # the rows were not counted by class
        return []
    by_class, base = metrics.by_class, metrics.base_rate
    present = sorted((each for each in by_class if each.rows), key=lambda each: -each.rows)
    rows, faults, evidence = metrics.final["count"], [], []
    if missed := [each for each in present if each.predicted == 0]:
        names = listing((quote(each.name) for each in missed), most=_MOST_NAMED)
        faults.append(f"never predicts {names}")
        lost = sum(each.rows for each in missed)
        evidence.append(f"It misses every such row: {lost:,} among the {rows:,} tested.")
    accuracy = metrics.final["accuracy"]
    is_behind = accuracy <= base.accuracy + 1e-12
    # Where the rows hold one class only, no model could beat the base rate.
    if base.accuracy < 1 and (is_behind or (base.p_value >= 0.05 and rows >= _FEWEST_ROWS)):
        faults.append(f"{'is' if is_behind else 'may be'} no better than the base rate")
        evidence.append(
            f"It is right {accuracy:.1%} of the time; always answering {quote(base.name)} is right "
            f"{base.accuracy:.1%} of the time."
        )
    return [f"The model {', and '.join(faults)}.", " ".join(evidence)] if faults else []
