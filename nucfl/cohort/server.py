"""The server's half: it asks for no cell that it could not publish."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nucfl.cohort import figures
from nucfl.cohort.hiding import Complements, choose_complements, hide_overall
from nucfl.cohort.layout import STAGES, VIEWS, Layout, Mask
from nucfl.cohort.requests import CohortBounds, CohortColumn, CohortOffer, CohortTotal
from nucfl.config.sections import Config
from nucfl.core import Arrays, Request, Total, UnansweredError
from nucfl.data.dataset import Limited
from nucfl.errors import RunError, listing
from nucfl.runs.cohort import Cohort, CohortGroup, Count
from nucfl.runs.records import Summary
from nucfl.server.federation import SiteFederation
from nucfl.server.roster import Roster

_GUARDED = (
    "A real site's rows leave out anyone whom its guard on differences sets aside, and it does not "
    "say how many its file holds. Its own report has both numbers."
)


@dataclass(frozen=True)
class CohortTable:
    config: Config  # as the sites get it
    limited: Limited  # what data.limit left out of one source, before it was cut into sites

    def __call__(
        self, federation: SiteFederation, external: Mapping[str, Roster], summary: Summary
    ) -> Cohort:
        """The model is finished by now, so a failure costs only the table."""
        federation = replace(federation, model=None, needs_quorum=False)
        layout = Layout(federation.schema, self.config, federation.floor)
        cohort = figures.start_table(layout, self.config)
        is_guarded = layout.floor > 1 and not federation.roster.transport.is_simulated
        try:
            self._describe_members(cohort, _Exchange(federation, layout), summary)
        except (UnansweredError, RunError) as cause:
            cohort.notes.append(f"There is no table, because {str(cause).rstrip('.')}.")
        steps = figures.list_steps(self.config, False, only_tests=True)
        for name, roster in external.items():
            alone = _Exchange(replace(federation, roster=roster, state=roster.state), layout)
            column = alone.ask_columns(alone.present(CohortColumn), Complements()).get(name)
            cohort.external[name] = column and figures.read_column(layout, column, steps)
        groups = [cohort.overall, *cohort.sites.values(), *cohort.external.values()]
        if is_guarded and any(groups):
            cohort.notes.append(_GUARDED)
            for group in filter(None, groups if self.config.data.limit else ()):
                figures.set_read(group, Count(rows=None, people=None))
        if cohort.overall and self.limited.rows:
            for group in filter(None, groups):
                figures.set_read(group, None)
            figures.set_read(cohort.overall, figures.count_limited(self.limited, layout.floor))
        return cohort

    def _describe_members(self, cohort: Cohort, exchange: "_Exchange", summary: Summary) -> None:
        federation, layout = exchange.federation, exchange.layout
        is_by_site = bool(federation.roster.consenting(CohortColumn))
        sites = exchange.present(CohortColumn if is_by_site else CohortTotal)
        if len(sites) < federation.aggregator.min_cohort:
            raise UnansweredError(_explain_silence(federation.roster))
        is_masked = bool(federation.roster.consenting(CohortTotal))
        # A sum over one site cannot be masked, so that site's own column stands for all.
        is_only_site = federation.roster.transport.is_simulated and len(federation.state.sites) == 1
        is_pooled = is_only_site or (
            len(sites) > 1 and (is_masked or federation.roster.transport.is_simulated)
        )
        totals, complements = list[figures.Column](), Complements()
        if is_pooled:
            totals, complements, sites = exchange.pool(sites, is_by_site)
        columns = {}
        if is_by_site:
            _follow_metrics(complements, layout, summary, self.config)
            columns = exchange.ask_columns(sites, complements)
        if not totals:
            if not columns:
                raise UnansweredError(f"no site sent a column of {layout.floor} people or more")
            totals, sites = [figures.add_columns(layout, list(columns.values()))], list(columns)

        # A model that was given trains on no rows.
        only_tests = not federation.schema.rows
        steps = figures.list_steps(self.config, layout.schema.is_grouped, only_tests)
        values, shown = totals[0]
        cohort.overall = figures.read_column(layout, totals[0], steps)
        for name, column in zip(layout.outcomes, totals[1:], strict=False):
            if column[1][0] and column[0][0, 0]:
                group = cohort.by_outcome[name] = figures.read_column(layout, column)
                group.outcome = {}
        is_empty = shown & (values[:, 0] == 0)  # what nobody has, no site needs to withhold
        for name in sites if is_by_site else ():
            own: CohortGroup | None = None
            if name in columns:
                own = figures.read_column(
                    layout, (columns[name][0], columns[name][1] | is_empty), steps
                )
            cohort.sites[name] = own
        cohort.missing_sites = sorted(federation.state.sites.keys() - set(sites))
        if cohort.missing_sites:
            cohort.notes.append(
                f"No figure includes {listing(cohort.missing_sites)}, which sent no part of the "
                "table."
            )
        if not is_by_site:
            cohort.notes.append("Every sum is masked, so each site's column is in its own report.")


@dataclass(frozen=True)
class _Exchange:
    federation: SiteFederation
    layout: Layout

    @property
    def _sizes(self) -> dict[str, Any]:
        return {"floor": self.layout.floor, "groups": self.layout.groups, "cells": self.layout.size}

    def present(self, request: type[Request]) -> list[str]:
        """The table is not worth waiting for a site that has gone."""
        roster = self.federation.roster
        online = roster.transport.online()
        return [name for name in roster.consenting(request) if roster.nodes[name] in online]

    def pool(
        self, sites: Sequence[str], is_by_site: bool
    ) -> tuple[list[figures.Column], Complements, list[str]]:
        """Each group's overall column, what the sites must then withhold, and who is in it.

        A resume must reach the same complements, so there is no table unless every step is whole.
        """
        layout, complements = self.layout, Complements()
        hidden, held = np.zeros((layout.groups, layout.size), bool), np.zeros((layout.groups, 0))
        if layout.floor > 1:
            summed = self.federation.ask(CohortBounds(**self._sizes), sites)
            bounds, sites = summed.sums, summed.sites
            hidden, held = hide_overall(layout, bounds), bounds["held"][..., 0]
            if hidden[0].all():
                raise UnansweredError(f"too few people are sure to make {layout.floor} in all")
            if is_by_site:
                complements = self._choose_complements(summed, hidden[0])
        cells: dict[str, Any] = {"hidden": _list(hidden[0]), "hidden_by_outcome": _list(hidden[-1])}
        total = self.federation.ask(CohortTotal(**self._sizes, **cells), sites)
        if layout.floor > 1 and set(total.sites) != set(sites):
            raise UnansweredError("a site left while it was being added up")
        by_group = zip(total.sums["values"], hidden, held, strict=True)
        return [figures.read_total(layout, *own) for own in by_group], complements, [*total.sites]

    def _choose_complements(self, summed: Total, hidden: Mask) -> Complements:
        views = ((summed.sums["held"][0] > 0) @ (1 << np.arange(VIEWS))).tolist()
        offers = self._ask_each(CohortOffer(**self._sizes, views=views), summed.sites)
        if len(offers) != summed.sums["offers"]:
            raise UnansweredError("a site left while it was being added up")
        rows = {name: self.federation.state.sites[name].examples for name in summed.sites}
        return choose_complements(self.layout, summed.sums, hidden, offers, rows)

    def ask_columns(self, sites: Sequence[str], more: Complements) -> dict[str, figures.Column]:
        request = CohortColumn(
            **self._sizes,
            by_site={name: _list(cells) for name, cells in more.by_site.items()},
            by_cell={cell: _list(cells) for cell, cells in more.by_cell.items()},
        )
        answers = self._ask_each(request, sites)
        return {name: (own["values"], own["shown"] > 0) for name, own in answers.items()}

    def _ask_each(self, request: Request, sites: Sequence[str]) -> dict[str, Arrays]:
        answers: dict[str, Arrays] = {}
        try:
            self.federation.ask(request, sites, answers.__setitem__)
        except UnansweredError:  # every site is too small, which the table then shows
            return {}
        return answers


def _follow_metrics(more: Complements, layout: Layout, summary: Summary, config: Config) -> None:
    """Withhold what the metrics withhold of a site's test rows, perhaps to protect another's."""
    if layout.floor == 1:
        return
    risks = summary.clinical.sites if summary.clinical else {}
    tests_all = bool(config.evaluation.folds) or not layout.schema.rows
    stages = np.isin(STAGES, ("train", "test"))
    for name, site in summary.sites.items():
        cells = np.zeros(layout.size, bool)
        cells[layout["splits"].cells] = stages & site.withheld
        cells[layout["size"].cells] = tests_all and site.withheld
        if name in risks and risks[name] is None:
            cells[layout["events"].cells], cells[layout["outcome"].cells] = stages, tests_all
        if cells.any():
            more.add(name, cells)


def _explain_silence(roster: Roster) -> str:
    if all(roster.disclose(kind, "samples").withheld for kind in (CohortColumn, CohortTotal)):
        return "a private run sends no exact counts. Each real site's own report has its table"
    if not (roster.consenting(CohortColumn) or roster.consenting(CohortTotal)):
        return "no site consents to send statistics. Each real site's own report has its table"
    return "too few of the sites that share statistics were present"


def _list(cells: Mask) -> list[int]:
    return np.flatnonzero(cells).tolist()
