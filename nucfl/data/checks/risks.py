"""Whether the column of model.risk_column is the risk of the study's outcome, at each site."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nucfl.data.checks import ParsedSource
from nucfl.data.findings import Finding, Remedy, Stop, data_error
from nucfl.data.schema.naming import match_classes
from nucfl.errors import listing

# The chance of a false stop at a site whose risks are no better than a coin. Others have less.
_FALSE_STOPS = 1e-4
# A percent is 100 times a risk. Populations differ too, but by far less than this.
_OTHER_SCALE = 25


def check_risks(source: ParsedSource) -> Iterator[Finding]:
    rows, options = source.dataset, source.options
    if not options.risk_column:
        return
    if not (column := source.risks):
        problem = f"model.risk_column names a table's column, and {rows.origin} is no table."
        yield data_error("bad-setting", problem, "model.risk_column").stop
        return
    from nucfl.data.tables.risks import check_range

    heading, name, risks = column.cells.heading, column.cells.name, column.risks
    yield from column.findings
    places: list[tuple[str, tuple[str, ...], NDArray[np.bool_]]] = []
    for number, site in enumerate(rows.site_names):
        places.append(
            (f" at {site}", ("site_map", site, name), np.asarray(rows.site_ids == number))
        )
    whole = ("", ("map", name), np.ones(len(rows), bool))

    def find(where: str, path: tuple[str, ...], own: NDArray[np.bool_]) -> list[Stop]:
        if stops := list(check_range(risks[own], heading, path, where)):
            return stops
        if (events := _find_events(source)) is None:
            return []
        stops = list(_check_meaning(source, risks[own], events[own], heading + where, path))
        return [replace(stop, subject=heading) for stop in stops]

    # What holds at nearly every site is the whole column's, and one line settles it.
    by_site = [find(*place) for place in places]
    is_shared = all(
        stops or own.sum() < 100 for stops, (*_, own) in zip(by_site, places, strict=True)
    )
    overall = find(*whole)
    is_local = any(by_site) and not (overall and is_shared and sum(map(bool, by_site)) > 1)
    yield from (stop for stops in by_site for stop in stops) if is_local else overall
    if source.label and len(rows.classes) > 2:
        yield _too_many_classes(source, heading)


def _find_positive(source: ParsedSource) -> int:
    """-1 if the file does not show which class the risk is of."""
    classes, options = source.dataset.classes, source.options
    named = options.risk_of or (options.classes[1] if len(options.classes) == 2 else None)
    return int(match_classes([named], classes)[0]) if named else 1 if len(classes) == 2 else -1


def _find_events(source: ParsedSource) -> NDArray[np.bool_] | None:
    if not source.label or len(source.dataset.classes) > 2 or (place := _find_positive(source)) < 0:
        return None
    return np.asarray(source.dataset.y == place)


def _too_many_classes(source: ParsedSource, heading: str) -> Stop:
    classes, place = source.dataset.classes, _find_positive(source)
    others = {name: "other" for name in classes if name != classes[place]}
    return Stop(
        f"{heading} is the risk of one outcome, but {source.options.label} has {len(classes):,} "
        f"classes ({listing(classes)}). Merge them into two with data.label_map, and name the "
        "outcome in evaluation.positive.",
        "bad-labels",
        "data.label_map",
        remedies=[Remedy("label_map", others)] if place >= 0 and len(classes) <= 20 else [],
    )


def _check_meaning(
    source: ParsedSource,
    risks: NDArray[np.float64],
    events: NDArray[np.bool_],
    subject: str,
    path: tuple[str, ...],
) -> Iterator[Stop]:
    """A model that is merely poor, or made for another population, passes all of these."""
    from scipy.stats import binom, mannwhitneyu

    classes, place = source.dataset.classes, _find_positive(source)
    outcome, cases, count = classes[place], int(events.sum()), len(risks)
    if np.isin(risks, (0, 1)).all() and count >= 20:
        yield Stop(
            f"{subject} holds only 0 and 1, which is a class and not a risk. Name the column of "
            "probabilities in model.risk_column.",
            "bad-values",
            "model.risk_column",
        )
        return
    if 0 < cases < count:
        test = mannwhitneyu(risks[events], risks[~events], alternative="less", method="asymptotic")
        if test.pvalue < _FALSE_STOPS:
            other = classes[1 - place]
            remedy = Remedy(path, {"factor": -1.0, "offset": 1.0})
            yield Stop(
                f"{subject} is lower where {source.options.label} is {outcome} (AUROC "
                f"{test.statistic / cases / (count - cases):.2f}), so it seems to be the chance "
                f'of {other}. If that is the outcome, set evaluation.positive = "{other}". If '
                f"the outcome is {outcome}, take the column from 1, or mend swapped labels.",
                "bad-values",
                "data.map",
                remedies=[remedy],
                study_remedy=remedy if path[0] == "map" else None,
            )
            return
    mean = float(risks.mean())
    is_high = binom.cdf(cases, count, mean / _OTHER_SCALE * 2) < 0.5 and mean * count > 25 * cases
    is_high = is_high and binom.cdf(cases, count, mean) < _FALSE_STOPS**5
    is_low = risks.max() <= 0.01 and binom.sf(cases - 1, count, mean * _OTHER_SCALE) < 0.01
    if is_high or (is_low and cases >= 5):
        advice = "If they are percents under 1, give them a factor of 0.01."
        yield Stop(
            f"{subject} averages {mean:.2g}, but the share of {outcome} is {cases / count:.2g}. "
            + (
                advice if is_high else "If a factor in data.map is not meant for it, set that to 1."
            ),
            "bad-values",
            "data.map",
            remedies=[Remedy((*path, "factor"), 0.01 if is_high else 1.0)],
        )
