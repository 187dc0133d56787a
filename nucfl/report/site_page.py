"""The report.html of a site's own model."""

from itertools import zip_longest
from pathlib import Path

from nucfl.report.drawing import Gallery
from nucfl.report.html import write_html
from nucfl.report.model_sections import describe_model
from nucfl.report.site_gain import state_coverage_range, state_gain
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import load_model
from nucfl.runs.site_models import read_site_summary
from nucfl.tasks import task_of

_MOST_CLASSES = 12


def write_site_page(out: Path) -> Path:
    summary, (_, card) = read_site_summary(out), load_model(RunFolder(out).model_path)
    task, classes, metrics = task_of(summary), summary.classes, None
    if summary.own and summary.federation:
        stages = {"raw": summary.federation.raw, "calibrated": summary.own.raw}
        metrics = summary.own.model_copy(update=stages)
    with Gallery(out / "plots") as gallery:
        model = describe_model(gallery, task, metrics, card, "the site's correction")
    positive = None if card.positive is None else classes[card.positive]
    shares = zip_longest(classes, summary.class_mix, card.class_mix or ())
    return write_html(
        out / "report.html",
        "site.html",
        title=f"{task.title(positive, card.reading.label)}, for {summary.site}",
        summary=summary,
        card=card,
        model=model,
        gain=state_gain(summary),
        coverage_range=state_coverage_range(card),
        comparison=task.compare_models([summary]),
        mix=sorted(shares, key=lambda row: -row[1])[:_MOST_CLASSES],
    )
