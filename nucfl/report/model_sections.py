"""What templates/model.html shows of a model. Runs, sites and audits all use it."""

from collections.abc import Mapping
from typing import Any

from nucfl.evaluation.evaluator import Metrics
from nucfl.evaluation.thresholds import Thresholds
from nucfl.report import risk_plots
from nucfl.report.calibration_plots import add_calibration_plots
from nucfl.report.drawing import Gallery
from nucfl.tasks import Task


def describe_model(
    gallery: Gallery,
    task: Task,
    metrics: Metrics | None,
    thresholds: Thresholds | None,
    method: str,
    delivered: bool = True,
    external: Mapping[str, Metrics] | None = None,
) -> dict[str, Any]:
    """`method` is the post-hoc step's title. With `delivered`, the reader's model includes it."""
    thresholds, external = thresholds or Thresholds(), external or {}
    raw, calibrated = (metrics.raw, metrics.calibrated) if metrics else (None, None)
    clinical, measured = (metrics.clinical, metrics.measured) if metrics else (None, None)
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
        "sections": task.report_sections(metrics),
        "metrics": metrics,
        "thresholds": thresholds,
        "classes": task.classes,
        "external": external,
        "verdict": metrics and task.judge(metrics, method, delivered, external),
        "shortfalls": task.state_shortfalls(thresholds, metrics),
        "risk_sites": list(sites.items()),
        "plots": plots | {name: gallery.add(name, figure) for name, figure in drawn.items()},
    }
