"""Whether a model's risks can be believed, in words for a clinician."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from nucfl.evaluation.clinical.measures import Agreement
from nucfl.evaluation.clinical.metrics import ClinicalMetrics, RiskMetrics
from nucfl.evaluation.intervals import Z
from nucfl.tasks.wording import quote

# Miscalibration is stated as a fact if its p-value is under the first of these after allowing for
# all the tests. It is stated as a doubt if it is under that by itself, and under the second among
# the tests of its kind.
_CERTAIN, _DOUBTFUL = 0.05, 0.25
_OVERALL_TESTS = 3  # the mean, the slope and the curve
# With fewer events or non-events than this, finding no miscalibration says little.
_FEWEST_OUTCOMES = 20
_ADVISED_OUTCOMES = 100


@dataclass(frozen=True)
class _Miscalibration:
    subject: str
    fault: str
    alone: float  # its p-value
    tests: int  # how many there are of its kind

    @property
    def p_value(self) -> float:
        return self.alone * self.tests


def _format_risks(metrics: Agreement) -> tuple[str, str]:
    """Format the predicted and observed risks, with enough digits to show their difference."""
    pair = metrics.mean_risk, metrics.prevalence
    digits = 0 if abs(pair[0] - pair[1]) >= 0.03 else 1 if max(pair) >= 0.01 else 2
    return f"{pair[0]:.{digits}%}", f"{pair[1]:.{digits}%}"


def name_risk(clinical: ClinicalMetrics) -> str:
    return f"{'risk' if clinical.named else 'probability'} of {quote(clinical.positive)}"


def find_miscalibration(
    clinical: ClinicalMetrics, external: Mapping[str, RiskMetrics]
) -> list[str]:
    """Say wherever risks and outcomes differ by more than chance, the clearest first."""
    risk, bands = name_risk(clinical), clinical.curve
    places: list[Mapping[str, Agreement]] = [
        {f"At {quote(name)}, the": each for name, each in clinical.sites.items()},
        {f"At {quote(name)}, a new site, the": each for name, each in external.items()},
        {
            f"Where {quote(column)} is {quote(level)}, the": each
            for column, levels in clinical.subgroups.items()
            for level, each in levels.items()
            if each
        },
    ]
    certain = _CERTAIN / (1 + sum(map(bool, places)))
    overall = [_test_mean("The", clinical, risk, _OVERALL_TESTS), *_test_slope(clinical, risk)]
    in_part = "In part of its range, the"
    overall += [_test_mean(in_part, band, risk, _OVERALL_TESTS * len(bands)) for band in bands]
    # These are views of the same rows, so the plainest that is certain speaks for all.
    plainest = (each for each in overall if each.p_value < certain)
    found = [next(plainest, min(overall, key=lambda each: each.p_value))]
    found += [_test_mean(*pair, risk, len(kind)) for kind in places for pair in kind.items()]
    return [
        f"{each.subject} {'is' if each.p_value < certain else 'may be'} {each.fault}."
        for each in sorted(found, key=lambda each: each.p_value)
        if each.alone < _CERTAIN and each.p_value < _DOUBTFUL
    ]


def _test_mean(place: str, metrics: Agreement, risk: str, tests: int) -> _Miscalibration:
    predicted, observed = _format_risks(metrics)
    fault = (
        f"too {'low' if metrics.prevalence > metrics.mean_risk else 'high'}: {predicted} on "
        f"average, against {observed} observed in {metrics.rows:,} rows"
    )
    return _Miscalibration(f"{place} predicted {risk}", fault, metrics.p_value, tests)


def _test_slope(metrics: RiskMetrics, risk: str) -> list[_Miscalibration]:
    if metrics.slope is None or metrics.slope_interval is None:
        return []
    error = (metrics.slope_interval[1] - metrics.slope) / Z
    fault = "too extreme: high risks are overstated, and low ones understated"
    if metrics.slope > 1:
        fault = "too timid: high risks are understated, and low ones overstated"
    p_value = math.erfc(abs(metrics.slope - 1) / error / math.sqrt(2))
    return [_Miscalibration(f"The predicted {risk}", fault, p_value, _OVERALL_TESTS)]


def state_agreement(clinical: ClinicalMetrics) -> str:
    """The headline where `find_miscalibration` finds none."""
    risk = name_risk(clinical)
    if min(clinical.observed, clinical.rows - clinical.observed) >= _FEWEST_OUTCOMES:
        return f"The predicted {risk} matches what happened, as far as these rows can tell."
    predicted, observed = _format_risks(clinical)
    return (
        f"The predicted {risk} averages {predicted}, against {observed} observed. It takes more "
        "rows to confirm the risks."
    )


def describe_risks(clinical: ClinicalMetrics) -> list[str]:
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
            f"The metrics are rough: a firm check takes about {_ADVISED_OUTCOMES} rows of each "
            "outcome."
        )
    return sentences
