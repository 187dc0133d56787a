"""Wherever predicted risks and outcomes differ by more than chance, and whether that matters."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from nucfl.evaluation.intervals import Z
from nucfl.evaluation.risk_metrics import Agreement, ClinicalMetrics, RiskMetrics
from nucfl.tasks.wording import quote

# Miscalibration is stated as a fact if its p-value is under the first of these after allowing for
# all the tests. It is stated as a doubt if it is under that by itself, and under the second among
# the tests of its kind.
_CERTAIN, _DOUBTFUL = 0.05, 0.25
_OVERALL_TESTS = 3  # the mean, the slope and the curve
# Enough rows prove any gap. One that matters is at least this, in log-odds or in the slope's log.
_MATERIAL = 0.2


@dataclass(frozen=True)
class Miscalibration:
    sentence: str
    is_overall: bool
    is_grave: bool  # it is certain and large, and no model that was delivered corrects it


@dataclass(frozen=True)
class _Test:
    subject: str
    fault: str
    size: float
    alone: float  # its p-value
    tests: int  # how many there are of its kind

    @property
    def p_value(self) -> float:
        return self.alone * self.tests


def format_risks(metrics: Agreement) -> tuple[str, str]:
    """Format the predicted and observed risks, with enough digits to show their difference."""
    pair = metrics.mean_risk, metrics.prevalence
    digits = 0 if abs(pair[0] - pair[1]) >= 0.03 else 1 if max(pair) >= 0.01 else 2
    return f"{pair[0]:.{digits}%}", f"{pair[1]:.{digits}%}"


def name_risk(clinical: ClinicalMetrics) -> str:
    return f"{'risk' if clinical.named else 'probability'} of {quote(clinical.positive)}"


def find_miscalibration(
    clinical: ClinicalMetrics, external: Mapping[str, RiskMetrics], sites_correct: bool
) -> list[Miscalibration]:
    """The grave findings come first, and then the clearest.

    With `sites_correct`, each site has its own model, which is the cure for a gap at that site.
    """
    risk, bands = name_risk(clinical), clinical.curve
    sites = {f"At {quote(name)}, the": own for name, own in clinical.sites.items() if own}
    new = {f"At {quote(name)}, a new site, the": own for name, own in external.items()}
    subgroups = {
        f"Where {quote(column)} is {quote(level)}, the": own
        for column, levels in clinical.subgroups.items()
        for level, own in levels.items()
        if own
    }
    certain = _CERTAIN / (1 + sum(map(bool, (sites, new, subgroups))))

    def choose(views: list[_Test]) -> _Test:
        """These are views of the same rows, so the plainest that is gravest speaks for all."""
        sure = [each for each in views if each.p_value < certain]
        large = [each for each in sure if each.size >= _MATERIAL]
        return (large or sure or [min(views, key=lambda each: each.p_value)])[0]

    views = _test_mean_and_slope("The", clinical, risk, _OVERALL_TESTS)
    in_part = "In part of its range, the"
    views += [_test_mean(in_part, band, risk, _OVERALL_TESTS * len(bands)) for band in bands]
    overall = choose(views)
    of_sites = [_test_mean(*pair, risk, len(sites)) for pair in sites.items()]
    uncured = [overall, *(_test_mean(*pair, risk, len(subgroups)) for pair in subgroups.items())]
    uncured += [choose(_test_mean_and_slope(*pair, risk, 2 * len(new))) for pair in new.items()]
    marked = [(each, True) for each in uncured] + [(each, not sites_correct) for each in of_sites]
    found = [
        Miscalibration(
            f"{test.subject} {'is' if test.p_value < certain else 'may be'} "
            f"{'slightly ' * (test.size < _MATERIAL)}{test.fault}.",
            is_overall=test is overall,
            is_grave=is_uncured and test.p_value < certain and test.size >= _MATERIAL,
        )
        for test, is_uncured in sorted(marked, key=lambda pair: pair[0].p_value)
        if test.alone < _CERTAIN and test.p_value < _DOUBTFUL
    ]
    return sorted(found, key=lambda each: (not each.is_grave, not each.is_overall))


def _test_mean(place: str, metrics: Agreement, risk: str, tests: int) -> _Test:
    predicted, observed = format_risks(metrics)
    fault = (
        f"too {'low' if metrics.prevalence > metrics.mean_risk else 'high'}: {predicted} on "
        f"average, against {observed} observed in {metrics.rows:,} rows"
    )
    size = abs(_log_odds(metrics.prevalence) - _log_odds(metrics.mean_risk))
    return _Test(f"{place} predicted {risk}", fault, size, metrics.p_value, tests)


def _test_mean_and_slope(place: str, metrics: RiskMetrics, risk: str, tests: int) -> list[_Test]:
    mean = _test_mean(place, metrics, risk, tests)
    if metrics.slope is None or metrics.slope_interval is None:
        return [mean]
    error = (metrics.slope_interval[1] - metrics.slope) / Z
    fault = "too extreme: high risks are overstated, and low ones understated"
    if metrics.slope > 1:
        fault = "too timid: high risks are understated, and low ones overstated"
    p_value = math.erfc(abs(metrics.slope - 1) / error / math.sqrt(2))
    size = abs(math.log(metrics.slope)) if metrics.slope > 0 else math.inf
    return [mean, _Test(mean.subject, fault, size, p_value, tests)]


def _log_odds(share: float) -> float:
    return math.log(max(share, 1e-9) / max(1 - share, 1e-9))
