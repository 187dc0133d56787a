"""The report.html of a finished run, and of a site's own model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import tomli_w

from nucfl.calibration.posthoc import posthoc_method
from nucfl.evaluation.evaluator import Measurement, beyond_noise
from nucfl.report.cohort import describe_cohort
from nucfl.report.drawing import Gallery
from nucfl.report.given import describe_given
from nucfl.report.html import write_html
from nucfl.report.joining import tabulate_joining
from nucfl.report.methods import describe_methods
from nucfl.report.model_card import describe_run_model, describe_site_model
from nucfl.report.overview import list_inputs, list_steps
from nucfl.report.plots import beta_by_site, by_round, describe_model, sites_calibration
from nucfl.report.regression import describe_regression
from nucfl.report.validation import describe_validation
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import SiteSummary, read_simulated_sites, read_site_summary
from nucfl.runs.records import RoundRecord, Scope, SiteResult
from nucfl.tasks import Task, task_of
from nucfl.tasks.identity import open_model
from nucfl.tasks.wording import TextTable, state_coverage_range, state_gain

_MOST_CLASSES = 12
_MASKED = (
    "There are no metrics by site here: under secure aggregation the server sees only the sites' "
    "total, so it cannot check for outlying updates either. Each site has its own metrics in the "
    "report that it writes."
)


def write_run_page(run: Path) -> Path:
    folder = RunFolder(run)
    summary, config = folder.summary(), folder.config_values()
    history = folder.history()[: summary.rounds]  # a resume may have gone further
    task = task_of(summary)
    method = posthoc_method(summary.posthoc.method).title if summary.posthoc else ""
    # The results stand without the model's file, which may have been moved to where it is used.
    card = open_model(folder.model_path)[1] if folder.model_path.exists() else None
    is_named = "positive" in config["evaluation"]
    positive = summary.clinical.positive if summary.clinical else summary.risk_of
    stage, sites = _ranked_sites(summary.sites)
    is_risk = bool(summary.metrics and summary.metrics.is_risk)
    marks_worst = len(sites) > 1 and not is_risk and _is_beyond_noise(sites[0][1]) is not False
    is_masked = summary.privacy and summary.privacy.secure_aggregation is True

    with Gallery(run / "plots") as gallery:
        model = describe_model(
            gallery, task, summary.metrics, summary.decision, method, summary=summary
        )
        courses = {"accuracy": "Accuracy", "confidence": "Mean confidence"}
        figures = {
            "accuracy-by-round": by_round(history, courses, "Percent"),
            "ece-by-round": by_round(history, {"ece": "ECE"}, "ECE (%)"),
            "beta": beta_by_site(history),
            "sites": sites_calibration(sites, stage == "calibrated", marks_worst),
        }
        after = summary.metrics if summary.posthoc else None
        as_given = summary.given.metrics if summary.given else None
        given = describe_given(gallery, task, as_given, after, _members(run))
        cohort = describe_cohort(gallery, summary.cohort)
        regression = describe_regression(gallery, summary, card)
        validation = describe_validation(gallery, summary)
        plots = {name: gallery.add(name, figure) for name, figure in figures.items()}

    return write_html(
        run / "report.html",
        "run.html",
        saves_tables=True,
        title=task.title(positive if is_named else None, str(config["data"]["label"])),
        names=task.names,
        has_classes=task.has_classes,
        run_name=run.resolve().name,
        summary=summary,
        method=method,
        model=model,
        is_risk=is_risk,
        identity=card.identity if card else summary.identity,
        model_card=card and describe_run_model(card, summary, config, model["verdict"]),
        methods=card and describe_methods(summary, card, config),
        inputs=card and list_inputs(card),
        steps=card and list_steps(run, card, model["verdict"], next(iter(_members(run)), None)),
        comparison=compare_simulated_sites(task, run),
        joining=compare_with_regressions(run),
        cohort=cohort,
        regression=regression,
        given=given,
        validation=validation,
        scopes=_word_scopes(summary.scope),
        no_sites=_MASKED if is_masked else "No site shared metrics that can be shown.",
        marks_worst=marks_worst,
        plots=plots,
        site_stage=stage,
        sites=[_site_row(name, metrics, summary.sites[name]) for name, metrics in sites],
        left_out=_left_out(history),
        seconds=sum(line.seconds for line in history),
        bytes_sent=sum(line.bytes_sent for line in history),
        bytes_received=sum(line.bytes_received for line in history),
        config=config,
        config_text=tomli_w.dumps(config),
    )


def _ranked_sites(sites: Mapping[str, SiteResult]) -> tuple[str, list[tuple[str, Measurement]]]:
    """Find the stage that all measured sites have metrics for, and rank those, worst first."""
    measured = {name: site for name, site in sites.items() if site.raw}
    stage = "calibrated" if all(site.calibrated for site in measured.values()) else "raw"
    ranked = [(name, getattr(site, stage)) for name, site in measured.items()]
    return stage, sorted(
        ranked, key=lambda pair: (not _is_beyond_noise(pair[1]), -pair[1]["ece"], pair[0])
    )


def _is_beyond_noise(metrics: Measurement) -> bool | None:
    """Return None where there were too many sites for their noise to be measured."""
    return beyond_noise(metrics) if "noise_ceiling" in metrics else None


def _word_scopes(scopes: Mapping[str, Scope]) -> list[tuple[str, list[str]]]:
    """The start of a sentence for the metrics and the guarantees, and the sites that end it."""
    metrics, guarantees = (scopes.get(key) for key in ("evaluation", "decision"))
    if metrics and metrics == guarantees:
        return [("The metrics and guarantees rest on", metrics.sites)]
    named = {"The metrics rest on": metrics, "The guarantees rest on": guarantees}
    return [(words, scope.sites) for words, scope in named.items() if scope]


def _site_row(name: str, metrics: Measurement, site: SiteResult) -> dict[str, Any]:
    return {
        "name": name,
        "examples": site.examples,
        "rows": site.rows,
        "metrics": metrics,
        "ece_before": site.raw and site.raw["ece"],
        "beyond_noise": _is_beyond_noise(metrics),
    }


def _left_out(history: Sequence[RoundRecord]) -> list[tuple[str, int, int, str]]:
    """List each site that was left out, how often, and when and why it last was."""
    events = defaultdict(list)
    for line in history:
        for name, reason in line.left_out.items():
            events[name].append((line.round, reason))
    return [(name, len(each), *each[-1]) for name, each in sorted(events.items())]


def write_site_page(out: Path, shown_as: Path) -> Path:
    summary, (_, card) = read_site_summary(out), open_model(RunFolder(out).model_path)
    task, classes, metrics = task_of(summary), summary.classes, None
    if summary.own and summary.federation:
        corrected = summary.own.raw if summary.is_corrected else None
        stages = {"raw": summary.federation.raw, "calibrated": corrected}
        metrics = summary.own.model_copy(update=stages)
    with Gallery(out / "plots") as gallery:
        model = describe_model(gallery, task, metrics, card, "the site's correction")
        is_changed = card.correction or card.calibrator_method != "none"
        given = describe_given(gallery, task, summary.given, metrics if is_changed else None)
        cohort = describe_cohort(gallery, summary.cohort)
    positive = None if card.positive is None else classes[card.positive]
    shares = zip_longest(classes, summary.class_mix, card.class_mix or ())
    return write_html(
        out / "report.html",
        "site.html",
        saves_tables=True,
        title=f"{task.title(positive, card.reading.label)}, for {summary.site}",
        summary=summary,
        card=card,
        cohort=cohort,
        identity=card.identity,
        model_card=describe_site_model(card, summary, model["verdict"]),
        inputs=list_inputs(card),
        steps=list_steps(shown_as, card, model["verdict"]),
        model=model,
        gain=state_gain(summary),
        given=given,
        coverage_range=state_coverage_range(card),
        comparison=task.compare_models([summary]),
        joining=tabulate_joining([summary]),
        mix=sorted(shares, key=lambda row: -(row[1] or 0))[:_MOST_CLASSES],
    )


def compare_simulated_sites(task: Task, run: Path) -> TextTable | None:
    return task.compare_models(list(_members(run).values()))


def compare_with_regressions(run: Path) -> TextTable | None:
    return tabulate_joining(list(_members(run).values()))


def _members(run: Path) -> dict[str, SiteSummary]:
    """The simulated sites that trained. No figure but its own may include an external site."""
    sites = read_simulated_sites(run)
    return {name: own.summary for name, own in sites.items() if own.summary.basis == "member"}
