"""What templates/model.html shows of a model. An audit uses it too, so it loads no PyTorch."""

from collections.abc import Mapping
from typing import Any

from nucfl.evaluation.evaluator import Metrics
from nucfl.evaluation.thresholds import Thresholds
from nucfl.report.drawing import Gallery
from nucfl.report.plots import plot_model, plot_places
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
    by_site = metrics.clinical.sites if metrics and metrics.clinical else {}
    sites = sorted(by_site.items(), key=lambda pair: pair[1].p_value)
    figures = plot_model(metrics, method, thresholds.max_error)
    figures["risk-by-site"] = plot_places(dict(sites))
    return {
        "sections": task.report_sections(metrics),
        "metrics": metrics,
        "thresholds": thresholds,
        "classes": task.classes,
        "external": external,
        "verdict": metrics and task.judge(metrics, method, delivered, external),
        "shortfalls": task.state_shortfalls(thresholds, metrics),
        "risk_sites": sites,
        "plots": {name: gallery.add(name, figure) for name, figure in figures.items()},
    }
