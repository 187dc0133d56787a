"""What templates/model.html shows of a model. Runs, sites and audits all use it."""

from collections.abc import Mapping, Sequence
from typing import Any

from nucfl.evaluation.evaluator import Metrics
from nucfl.evaluation.thresholds import Thresholds
from nucfl.report import risk_plots
from nucfl.report.calibration_plots import add_calibration_plots
from nucfl.report.class_verdict import find_shortfalls
from nucfl.report.drawing import Gallery
from nucfl.report.names import quote
from nucfl.report.verdict import judge, verdict


def describe_model(
    gallery: Gallery,
    figures: Metrics | None,
    thresholds: Thresholds | None,
    classes: Sequence[str],
    method: str,
    delivered: bool = True,
    external: Mapping[str, Metrics] | None = None,
) -> dict[str, Any]:
    """`method` is the post-hoc step's title. With `delivered`, the reader's model includes it."""
    thresholds, external = thresholds or Thresholds(), external or {}
    raw, calibrated = (figures.raw, figures.calibrated) if figures else (None, None)
    clinical, measured = (figures.clinical, figures.measured) if figures else (None, None)
    decision = {"max_error": thresholds.max_error, "measured": measured and dict(measured)}
    plots = add_calibration_plots(gallery, raw, calibrated, method, decision)

    sites = dict(
        sorted(clinical.sites.items(), key=lambda pair: pair[1].p_value) if clinical else []
    )
    named = clinical if clinical and clinical.named else None
    drawn = {
        "risk-curve": risk_plots.plot_risk_curve(clinical.curve) if clinical else None,
        "risk-by-site": risk_plots.plot_places(sites),
        "thresholds": risk_plots.plot_thresholds(named) if named else None,
        "net-benefit": risk_plots.plot_net_benefit(named) if named else None,
    }
    return {
        "figures": figures,
        "thresholds": thresholds,
        "classes": classes,
        "external": external,
        "verdict": figures and judge(figures, method, delivered, external),
        "confidence": raw and verdict(raw, calibrated, method, delivered),
        "shortfalls": find_shortfalls(thresholds, figures.by_class if figures else []),
        "risk_sites": list(sites.items()),
        "plots": plots | {name: gallery.add(name, figure) for name, figure in drawn.items()},
    }


def name_model(classes: Sequence[str], positive: str | None, label: str = "label") -> str:
    """A page's title. `label` is the column that holds the classes."""
    if positive is not None:
        outcome = "of" if label == "label" else f"that {label} is"
        return f"A model of the risk {outcome} {quote(positive)}"
    if len(classes) == 2:
        return f"A model that tells {quote(classes[0])} from {quote(classes[1])}"
    return f"A model that tells {len(classes):,} classes apart"
