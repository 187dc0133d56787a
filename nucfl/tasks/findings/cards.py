"""Dividing a model's card and summaries by finding, and joining them again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from nucfl.evaluation.reference import Reference
from nucfl.evaluation.thresholds import Guarantees
from nucfl.tasks.findings.results import join_metrics

if TYPE_CHECKING:
    from nucfl.runs.model import Card, SiteSummary
    from nucfl.runs.records import Summary


def key_of(output: int) -> str:
    """What the keys of a finding's measures begin with. They name files, which its name cannot."""
    return f"finding-{output + 1}-"


def split(card: Card, names: Sequence[str]) -> list[Card]:
    """The card of each finding alone. It asks for the guarantees that the whole does."""
    asked = Guarantees(**{name: getattr(card, name) for name in Guarantees.model_fields})
    fitted = (dict(card.findings[name]) if card.findings else {} for name in names)
    # A site is told once, for all findings, whether the guarantees cover it.
    whole = {"findings": {}, "needs_site": card.needs_site}
    return [card.model_copy(update=own | whole).asking(asked) for own in fitted]


def join(parts: Mapping[str, Card]) -> Card:
    """The whole keeps what was asked, and all the findings' references for `nucfl monitor`."""
    from nucfl.runs.model import Fitted  # late, because it imports PyTorch

    first, kept = (
        next(iter(parts.values())),
        Fitted.model_fields.keys() - {"held_out", "held_out_low"},
    )
    findings = {
        name: Fitted(**{key: getattr(own, key) for key in kept}) for name, own in parts.items()
    }
    asked = Fitted(**{name: getattr(first, name) for name in Guarantees.model_fields})
    asked.reference = Reference(
        rows=max(own.reference.rows for own in findings.values()),
        is_mix=first.reference.is_mix,
        measures={
            key_of(output) + key: value
            for output, own in enumerate(findings.values())
            for key, value in own.reference.measures.items()
        },
    )
    return first.model_copy(update={**dict(asked), "findings": findings})


def join_summaries(parts: Mapping[str, Summary]) -> Summary:
    """A result's scope has the sites that are behind any finding's."""
    from nucfl.runs.records import DecisionResult, Scope, SiteResult

    first, by_finding = next(iter(parts.values())), {}
    for name, own in parts.items():
        by_finding[name] = own.metrics and own.metrics.model_copy(update={"notes": own.notes})
    withheld = {site for own in parts.values() for site, each in own.sites.items() if each.withheld}
    sites = {
        name: SiteResult(examples=own.examples, withheld=name in withheld)
        for name, own in first.sites.items()
    }
    whole = first.model_copy(update={"sites": sites, "scope": {}, "temperature": None, "raw": None})
    whole.evaluated_on = next(
        (own.evaluated_on for own in parts.values() if own.evaluated_on), None
    )
    if fits := [own.posthoc for own in parts.values() if own.posthoc]:
        whole.posthoc = max(fits, key=lambda fit: fit.rows).model_copy(update={"intercept": None})
    if first.decision:
        whole.decision = DecisionResult(
            **first.decision.model_dump(include={*Guarantees.model_fields})
        )
    if metrics := join_metrics(by_finding):
        whole.record(metrics)
    for key in dict.fromkeys(key for own in parts.values() for key in own.scope):
        behind = {
            site for own in parts.values() if key in own.scope for site in own.scope[key].sites
        }
        whole.scope[key] = Scope(sites=sorted(behind), missing=sorted(sites.keys() - behind))
    external = dict.fromkeys(site for own in parts.values() for site in own.external)
    joined = {
        s: join_metrics({n: own.external.get(s) for n, own in parts.items()}) for s in external
    }
    whole.external = {site: own for site, own in joined.items() if own}
    return whole


def join_site_summaries(whole: SiteSummary, parts: Mapping[str, SiteSummary]) -> SiteSummary:
    for own in parts.values():
        whole.measured_on = whole.measured_on or own.measured_on
        whole.is_corrected |= own.is_corrected
        whole.lacks_guarantee |= own.lacks_guarantee
        whole.borrowed = sorted({*whole.borrowed, *own.borrowed})
        if own.own:
            own.own.notes = own.notes
    # The findings' gains may move together, so their intervals' ends are averaged.
    if gains := [own.gain_interval for own in parts.values() if own.gain_interval]:
        low, high = (sum(ends) / len(parts) for ends in zip(*gains, strict=True))
        whole.gain_interval = low, high
    whole.own = join_metrics({name: own.own for name, own in parts.items()})
    if before := join_metrics({name: own.federation for name, own in parts.items()}):
        whole.federation = before.model_copy(update={"findings": {}})
    return whole
