"""Whether a model's risks can be believed, in words for a clinician."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from scipy.special import ndtr

from nucfl.calibration.clinical.agreement import Agreement
from nucfl.calibration.clinical.figures import ClinicalFigures, RiskFigures
from nucfl.calibration.proportions import Z
from nucfl.report.names import quote

# A gap is stated as a fact below the first of these, once its p-value allows for the other tests
# of its kind. Below the second, and under 0.05 by itself, it is stated as a doubt.
_CERTAIN, _DOUBTFUL = 0.05, 0.25
_OVERALL_TESTS = 3  # the mean, the slope and the curve
# With fewer events or non-events than this, finding no gap says little.
_FEWEST_OUTCOMES = 20
_ADVISED_OUTCOMES = 100


@dataclass(frozen=True)
class Finding:
    p_value: float  # allowing for the other tests of its kind
    sentence: str

    @property
    def certain(self) -> bool:
        return self.p_value < _CERTAIN


def _format_risks(figures: Agreement) -> tuple[str, str]:
    """Predicted and observed, with as few digits as show the gap and the size."""
    pair = figures.mean_risk, figures.prevalence
    digits = 0 if abs(pair[0] - pair[1]) >= 0.03 else 1 if max(pair) >= 0.01 else 2
    return f"{pair[0]:.{digits}%}", f"{pair[1]:.{digits}%}"


def name_risk(clinical: ClinicalFigures) -> str:
    return f"{'risk' if clinical.named else 'probability'} of {quote(clinical.positive)}"


def find_gaps(clinical: ClinicalFigures, external: Mapping[str, RiskFigures]) -> list[Finding]:
    """Wherever risks and outcomes differ by more than chance, the clearest first."""
    risk = name_risk(clinical)
    levels = {
        f"Where {quote(column)} is {quote(level)}, the": figures
        for column, by_level in clinical.subgroups.items()
        for level, figures in by_level.items()
        if figures
    }
    sites = clinical.sites
    bands, worst = len(clinical.curve), min(clinical.curve, key=lambda band: band.p_value)
    overall = [
        *_mean_gaps({"The": clinical}, risk, _OVERALL_TESTS),
        *_slope_gaps(clinical, risk),
        *_mean_gaps({"In part of its range, the": worst}, risk, _OVERALL_TESTS * bands),
    ]
    findings = [
        # These are three views of the same rows, so the plainest that is certain speaks for all.
        *sorted(overall, key=lambda finding: not finding.certain)[:1],
        *_mean_gaps({f"At {quote(name)}, the": each for name, each in sites.items()}, risk),
        *_mean_gaps(
            {f"At {quote(name)}, a new site, the": each for name, each in external.items()}, risk
        ),
        *_mean_gaps(levels, risk),
    ]
    return sorted(findings, key=lambda finding: finding.p_value)


def _mean_gaps(places: Mapping[str, Agreement], risk: str, tests: int = 0) -> Iterable[Finding]:
    for place, each in places.items():
        direction = "low" if each.prevalence > each.mean_risk else "high"
        predicted, observed = _format_risks(each)
        yield from _judge(
            each.p_value,
            tests or len(places),
            f"{place} predicted {risk}",
            f"too {direction}: {predicted} on average, against {observed} observed in "
            f"{each.rows:,} rows",
        )


def _slope_gaps(figures: RiskFigures, risk: str) -> Iterable[Finding]:
    if figures.slope is None or figures.slope_interval is None:
        return []
    error = (figures.slope_interval[1] - figures.slope) / Z
    fault = "too extreme: high risks are overstated, and low ones understated"
    if figures.slope > 1:
        fault = "too timid: high risks are understated, and low ones overstated"
    p_value = float(2 * ndtr(-abs(figures.slope - 1) / error))
    return _judge(p_value, _OVERALL_TESTS, f"The predicted {risk}", fault)


def _judge(p_value: float, tests: int, subject: str, fault: str) -> list[Finding]:
    if p_value >= _CERTAIN or p_value * tests >= _DOUBTFUL:
        return []
    verb = "is" if p_value * tests < _CERTAIN else "may be"
    return [Finding(p_value * tests, f"{subject} {verb} {fault}.")]


def state_no_gap(clinical: ClinicalFigures) -> str:
    """The headline where `find_gaps` finds none."""
    risk = name_risk(clinical)
    if min(clinical.observed, clinical.rows - clinical.observed) >= _FEWEST_OUTCOMES:
        return f"The predicted {risk} matches what happened, as far as these rows can tell."
    predicted, observed = _format_risks(clinical)
    return (
        f"The predicted {risk} averages {predicted}, against {observed} observed. It takes more "
        "rows to confirm the risks."
    )


def describe_risks(clinical: ClinicalFigures) -> list[str]:
    positive, (predicted, observed) = quote(clinical.positive), _format_risks(clinical)
    sentences = [
        f"Of {clinical.rows:,} test rows, {clinical.observed:,} ({observed}) were {positive}; the "
        f"model expected {clinical.expected:,.0f} ({predicted})."
    ]
    if clinical.auroc is not None:
        sentences.append(
            f"Given one row that is {positive} and one that is not, it ranks them rightly "
            f"{clinical.auroc:.0%} of the time (AUROC {clinical.auroc:.2f}; a coin gives 0.50)."
        )
    if clinical.auroc_interval and clinical.auroc_interval[0] <= 0.5:
        sentences.append("These rows do not show that it ranks better than a coin.")
    if min(clinical.observed, clinical.rows - clinical.observed) < _ADVISED_OUTCOMES:
        sentences.append(
            f"The figures are rough: a firm check takes about {_ADVISED_OUTCOMES} rows of each "
            "outcome."
        )
    return sentences
