"""The verdict on a risk: does it beat the prevalence alone, and does it come true?

Which class is likeliest says nothing here. A good model of a rare outcome never makes it so.
"""

from collections.abc import Mapping

from nucfl.evaluation.baselines import PREVALENCE, Baseline
from nucfl.evaluation.evaluator import Metrics, beyond_noise
from nucfl.evaluation.risk_metrics import ClinicalMetrics
from nucfl.tasks.classification.miscalibration import find_miscalibration, format_risks, name_risk
from nucfl.tasks.wording import Verdict, quote

_MOST_FINDINGS = 3
# With fewer events or non-events than this, finding no miscalibration says little.
_FEWEST_OUTCOMES = 20
_ADVISED_OUTCOMES = 100
# A model is of no use if it can at best save this share of the prevalence's log loss.
_LEAST_USEFUL = 0.01
_RIVAL = "giving everyone the prevalence"
_TOO_FEW = f"There are too few rows to tell whether the model is better than {_RIVAL}"


def judge_risk(
    metrics: Metrics, method: str, delivered: bool, external: Mapping[str, Metrics]
) -> Verdict:
    """A model of no use leads, then risks that are gravely off, and then how it compares."""
    faults, clinical = state_risk_faults(metrics), metrics.clinical
    grave, mild = _state_unshown(metrics, "The"), []
    if clinical:
        elsewhere = {name: each.clinical for name, each in external.items() if each.clinical}
        found = find_miscalibration(clinical, elsewhere, sites_correct=delivered)
        grave += [each.sentence for each in found[:_MOST_FINDINGS] if each.is_grave]
        mild = [each.sentence for each in found[:_MOST_FINDINGS] if not each.is_grave]
        if not (faults or any(each.is_overall for each in found)):
            mild.insert(0, _state_agreement(clinical))
    for name, own in external.items():
        grave += _state_unshown(own, f"At {quote(name)}, a new site, the")
    baseline = metrics.baselines.get(PREVALENCE)
    details = [_state_lead(baseline)] if baseline and not faults else []
    details += _describe_risks(clinical) if clinical else []
    if metrics.calibrated and not delivered:
        details.append(
            f"On {metrics.raw['count']:,} rows, {method} takes the log loss from "
            f"{metrics.raw['nll']:.3f} to {metrics.calibrated['nll']:.3f}."
        )
    new_sites = [_state_new_site(*pair) for pair in list(external.items())[:_MOST_FINDINGS]]
    return Verdict(
        findings=[*grave, *([] if faults else _state_skill(metrics)), *mild, *new_sites],
        details=details,
        warns=bool(faults or grave),
        faults=faults,
        is_unproven=_lead_of(baseline) <= 0 if baseline else not _ranks_well(clinical),
    )


def state_risk_faults(metrics: Metrics) -> list[str]:
    """Say, with the evidence, if the rows show that the model is of no use."""
    if not ((baseline := metrics.baselines.get(PREVALENCE)) and baseline.gain_interval):
        return []
    if _lead_of(baseline) < 0:
        return [f"The model is worse than {_RIVAL}.", _state_lead(baseline)]
    if not _lead_of(baseline) and baseline.gain_interval[1] < _LEAST_USEFUL * baseline.log_loss:
        return [f"{_TOO_FEW}, and any lead is too small to be of use.", _state_lead(baseline)]
    return []


def _lead_of(baseline: Baseline | None) -> int:
    """1 for a lead, -1 for a lag, and 0 where chance could give either."""
    low, high = (baseline and baseline.gain_interval) or (0, 0)
    return (low > 0) - (high < 0)


def _ranks_well(clinical: ClinicalMetrics | None) -> bool:
    """Results that were stored without baselines can show no more than this."""
    return bool(clinical and clinical.auroc_interval and clinical.auroc_interval[0] > 0.5)


def _state_skill(metrics: Metrics) -> list[str]:
    if baseline := metrics.baselines.get(PREVALENCE):
        return [f"The model is better than {_RIVAL}." if _lead_of(baseline) else f"{_TOO_FEW}."]
    if metrics.clinical:  # it was stored by a release that measured no baselines
        return []
    if "privacy_noise" in metrics.raw:
        return [
            f"A private run's noised sums cannot show whether the model is better than {_RIVAL}.",
            "Each site's own report judges the risks on its rows, without noise.",
        ]
    return [f"{_TOO_FEW}."]


def _state_lead(baseline: Baseline) -> str:
    nearest = min(map(abs, (baseline.gain, *(baseline.gain_interval or ()))))
    digits = 3 if nearest >= 0.001 else 4
    losses = (
        f"Its log loss (lower is better) is {baseline.log_loss - baseline.gain:z.{digits}f}, "
        f"against {baseline.log_loss:.{digits}f} for the prevalence alone"
    )
    if not baseline.gain_interval:
        return f"{losses}."
    sign, word = (1, "lead") if baseline.gain >= 0 else (-1, "lag")
    low, high = sorted(sign * end for end in baseline.gain_interval)
    return (
        f"{losses}: a {word} of {abs(baseline.gain):.{digits}f} (95% interval {low:z.{digits}f} "
        f"to {high:z.{digits}f})."
    )


def _state_unshown(metrics: Metrics, place: str) -> list[str]:
    """What is known of risks that are withheld, or that a private run's sites did not send."""
    if metrics.clinical:
        return []
    subject = f"{place} predicted risk of {quote(metrics.risk_of or '')}"
    if metrics.withheld_risk:
        return [f"{subject} is {metrics.withheld_risk}. Its figures are withheld."]
    # Right risks give right confidences, though not the reverse. So only a gap says anything.
    if "privacy_noise" in metrics.raw and beyond_noise(metrics.final):
        return [f"{place} model's probabilities are off by more than chance and noise give."]
    return []


def _state_new_site(name: str, metrics: Metrics) -> str:
    place, clinical = f"At {quote(name)}, which took no part,", metrics.clinical
    if not clinical:
        return f"{place} too few people have one of the outcomes for its risks to be shown."
    predicted, observed = format_risks(clinical)
    auroc = "" if clinical.auroc is None else f", with an AUROC of {clinical.auroc:.2f}"
    sentence = (
        f"{place} it predicted {predicted} on average, against {observed} observed in "
        f"{clinical.rows:,} rows{auroc}."
    )
    if not (baseline := metrics.baselines.get(PREVALENCE)):
        return sentence
    words = {1: "It is better than", -1: "It is worse than"}.get(
        _lead_of(baseline), "There are too few rows to tell it from"
    )
    return f"{sentence} {words} that site's own prevalence."


def _state_agreement(clinical: ClinicalMetrics) -> str:
    risk = name_risk(clinical)
    if min(clinical.observed, clinical.rows - clinical.observed) >= _FEWEST_OUTCOMES:
        return (
            f"Overall, the predicted {risk} matches what happened, as far as these rows can tell."
        )
    predicted, observed = format_risks(clinical)
    return (
        f"The predicted {risk} averages {predicted}, against {observed} observed. It takes more "
        "rows to confirm the risks."
    )


def _describe_risks(clinical: ClinicalMetrics) -> list[str]:
    positive, (predicted, observed) = quote(clinical.positive), format_risks(clinical)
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
