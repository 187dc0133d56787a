"""What the figures mean, in words that claim no more than the rows can show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nucfl.evaluation.evaluator import Metrics
from nucfl.report.class_verdict import state_faults
from nucfl.report.names import quote
from nucfl.report.risk_verdict import describe_risks, find_gaps, name_risk, state_no_gap

StageMetrics = Mapping[str, Any]

# Where chance alone reaches this ECE, finding nothing says little about the model.
_TOO_NOISY = 0.05
_FEWEST_ROWS = 30
_MOST_FINDINGS = 3


@dataclass(frozen=True)
class Verdict:
    headline: str
    sentences: list[str]
    warns: bool = False
    findings: Sequence[str] = ()  # beside the headline's

    @property
    def lines(self) -> list[str]:
        return [self.headline, *self.findings, *self.sentences]


def judge(
    figures: Metrics,
    method: str,
    delivered: bool = True,
    external: Mapping[str, Metrics] | None = None,
) -> Verdict:
    """The gravest finding leads: a class or skill that is missing, then risks, then confidence."""
    external, clinical = external or {}, figures.clinical
    confidence = verdict(figures.raw, figures.calibrated, method, delivered)
    faults = state_faults(figures.by_class, figures.base_rate)
    lead, rest, warns = [confidence.headline], confidence.sentences, confidence.warns
    if clinical:
        elsewhere = {name: each.clinical for name, each in external.items() if each.clinical}
        gaps = find_gaps(clinical, elsewhere)[:_MOST_FINDINGS]
        if clinical.named:
            lead, rest = gaps or [state_no_gap(clinical)], describe_risks(clinical)
            if confidence.warns and not gaps:
                # With two classes, confidence and risk are one number seen two ways.
                doubt = [f"The predicted {name_risk(clinical)} may be off."]
                lead = [*(doubt if len(figures.by_class) == 2 else lead), confidence.headline]
        else:
            lead = (lead + gaps if confidence.warns else gaps) or lead
            # What a delivered post-hoc step did is told further down, beside the diagrams.
            rest = [*(rest[:2] if delivered else rest), *describe_risks(clinical)]
        warns |= bool(gaps)
        if faults and clinical.auroc_interval and clinical.auroc_interval[0] > 0.5:
            advice = "Its risks still rank better than a coin, so they say more than its answers."
            lead = [advice, *lead]
    lead = faults + lead
    new_sites = [_state_new_site(*pair) for pair in list(external.items())[:_MOST_FINDINGS]]
    return Verdict(lead[0], rest, warns or bool(faults), [*lead[1:], *new_sites])


def _state_new_site(name: str, figures: Metrics) -> str:
    final, clinical = figures.final, figures.clinical
    auroc = f" (AUROC {clinical.auroc:.2f})" if clinical and clinical.auroc is not None else ""
    return (
        f"At {quote(name)}, which took no part, it was right on {final['accuracy']:.1%} of "
        f"{final['count']:,} rows{auroc}, and {finding(final)}."
    )


def beyond_noise(metrics: StageMetrics) -> bool:
    return bool(metrics["ece"] > metrics["noise_ceiling"] + 1e-12)


def finding(metrics: StageMetrics) -> str:
    """A phrase to follow "the model is"."""
    if not beyond_noise(metrics):
        return "not measurably miscalibrated"
    gap = metrics["confidence"] - metrics["accuracy"]
    if abs(gap) < metrics["ece"] / 2:
        return f"miscalibrated in both directions, by {_points(metrics['ece'])}"
    return f"{'overconfident' if gap > 0 else 'underconfident'} by {_points(abs(gap))}"


def verdict(
    raw: StageMetrics, calibrated: StageMetrics | None, method: str, delivered: bool = True
) -> Verdict:
    """About the model that the reader has, and then about what the post-hoc `method` does.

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
    return Verdict(headline, sentences, beyond_noise(final))


def _change(raw: StageMetrics, calibrated: StageMetrics) -> str:
    change = f"ECE went from {raw['ece']:.2%} to {calibrated['ece']:.2%}"
    if calibrated["ece_interval"][1] < raw["ece_interval"][0]:
        return f"{change}, a gain larger than noise."
    if calibrated["ece_interval"][0] > raw["ece_interval"][1]:
        return f"{change}: the step made calibration worse, by more than noise."
    return f"{change}; the two intervals overlap, so that change may be noise."


def _points(fraction: float) -> str:
    return f"{100 * fraction:.{1 if fraction >= 0.001 else 2}f} percentage points"
