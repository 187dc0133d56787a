"""The report's table of the cohort, and its flow of patients as a table and a diagram."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from matplotlib.figure import Figure

from nucfl.report.drawing import AFTER, GREY, Gallery, canvas
from nucfl.runs.cohort import Cohort, CohortGroup, Count, InputFigures

WITHHELD = "withheld"
_MOST_SIDE_BY_SIDE = 8
_STEPS = {
    "read": "Read",
    "limit": "Left out by data.limit",
    "guard": "Left out by the guard on differences",
    "used": "Used",
    "train": "Training",
    "calibration": "Calibration",
    "conformal": "Conformal",
    "unused": "Conformal, but not used",
    "test": "Test",
}
_LEFT_OUT = ("limit", "guard")
Groups = Mapping[str, CohortGroup | None]


@dataclass(frozen=True)
class Table:
    name: str  # of its CSV file
    headings: list[str]
    rows: list[list[str]]

    def transposed(self, name: str, corner: str) -> "Table":
        first, *rest = map(list, zip(self.headings, *self.rows, strict=True))
        return Table(name, [corner, *first[1:]], rest)


@dataclass(frozen=True)
class Pair:
    """The sites side by side or, where they are many, the largest, and then all in long form."""

    shown: Table
    everyone: Table | None


@dataclass(frozen=True)
class CohortSection:
    overall: Table | None
    sites: Pair | None
    external: Pair | None
    flow: Pair | None
    plot: str | None
    has_withheld: bool
    has_rounded: bool


def describe_cohort(gallery: Gallery, cohort: Cohort | None) -> CohortSection | None:
    overall = cohort.overall if cohort else None
    plot = gallery.add("flow", draw_flow(cohort, overall) if cohort and overall else None)
    if cohort is None:
        return None
    first = {"Overall": overall} if overall else {}
    by_outcome = {f"{cohort.label} = {name}": own for name, own in cohort.by_outcome.items()}
    # A site may be named like a heading, so it keeps its name and the heading gives way.
    total = {"Overall " if "Overall" in cohort.sites else "Overall": overall} if overall else {}
    sites = cohort.sites if len(cohort.sites) > 1 else {}
    external = {f"{name} (external)": own for name, own in cohort.external.items()}
    whole = _tabulate("cohort", cohort, first | by_outcome) if overall else None
    pairs = [
        _pair(_tabulate(name, cohort, own), own) if own else None
        for name, own in (("cohort-by-site", sites), ("cohort-external", cohort.external))
    ]
    places: Groups = {**total, **sites, **external}
    flow = _pair(_tabulate_flow(cohort, places), places) if any(places.values()) else None
    tables = [whole, *(pair.everyone or pair.shown for pair in (*pairs, flow) if pair)]
    cells = {cell for table in tables if table for row in table.rows for cell in row[1:]}
    has_rounded = any(cell.startswith("≈") for cell in cells)
    return CohortSection(whole, pairs[0], pairs[1], flow, plot, WITHHELD in cells, has_rounded)


def _pair(table: Table, groups: Groups) -> Pair:
    if len(groups) <= _MOST_SIDE_BY_SIDE + 1:
        return Pair(table, None)
    sizes = [-((own and own.rows) or 0) for own in groups.values()]
    largest = sorted(range(1, len(sizes) + 1), key=lambda place: sizes[place - 1])
    kept = [0, *largest[:_MOST_SIDE_BY_SIDE]]
    headings, *rows = ([row[place] for place in kept] for row in (table.headings, *table.rows))
    shown = Table(f"{table.name}-largest", headings, rows)
    return Pair(shown, table.transposed(table.name, "Site"))


def _tabulate(name: str, cohort: Cohort, groups: Groups) -> Table:
    """Every table has the same lines, so a line that is 0 overall and at each site is left out."""
    columns = [dict(_list_cells(cohort, own)) if own else None for own in groups.values()]
    lines = dict.fromkeys(line for own in columns if own for line in own) or {("Rows", False): None}
    rows = []
    for line in lines:
        cells = [own.get(line, "") if own else WITHHELD for own in columns]
        if not line[1] or any(own and own.get(line) != "0" for own in columns):
            rows.append([line[0], *cells])
    return Table(name, ["Characteristic", *groups], rows)


def _list_cells(cohort: Cohort, group: CohortGroup) -> Iterator[tuple[tuple[str, bool], str]]:
    """Each line's name, whether it is of interest only where it is not 0, and its cell."""

    def share(count: int | None) -> str:
        return f"{count:,} ({count / group.rows:.1%})" if count and group.rows else _number(count)

    yield ("Rows", False), _number(group.rows)
    if _has_repeats(cohort.overall or group):
        yield ("People", False), _number(group.people)
    for name, count in group.outcome.items():
        yield (f"{cohort.label} = {name}", False), share(count)
    for name, figures in group.inputs.items():
        column = cohort.inputs[name]
        if column.kind == "number":
            unit = f" ({column.unit})" if column.unit else ""
            yield (f"{name}{unit}, mean (SD)", False), _moments(figures, group.rows)
        for level, count in figures.counts.items():
            if not (column.kind == "flag" and level == "0" and "1" in figures.counts):
                yield (f"{name} = {level}", False), share(count)
        if column.kind != "number":
            rest = "another value" if figures.counts else "any value"
            yield (f"{name}, {rest}", True), share(figures.other)
        yield (f"{name}, missing", True), share(figures.missing)


def _has_repeats(group: CohortGroup) -> bool:
    return group.people != group.rows


def _number(count: int | None) -> str:
    return WITHHELD if count is None else f"{count:,}"


def _moments(figures: InputFigures, rows: int | None) -> str:
    mean, sd = figures.mean, figures.sd
    if mean is None or sd is None:
        return "no values" if rows and figures.missing == rows else WITHHELD
    if figures.is_rounded or not sd or not 1e-4 < sd < 1e9:
        return f"{'≈ ' * figures.is_rounded}{mean:z,.10g} ({sd:,.4g})".replace("e+0", "e")
    digits = max(0, 2 - math.floor(math.log10(sd)))
    return f"{mean:z,.{digits}f} ({sd:,.{digits}f})"


def _list_steps(cohort: Cohort, group: CohortGroup) -> dict[str, Count]:
    flow = dict(group.flow)
    if flow.keys() & _LEFT_OUT:
        events = group.outcome.get(cohort.event or "")
        flow["used"] = Count(rows=group.rows, people=group.people, events=events)
    elif "read" in flow:
        flow["read"] = flow["read"].model_copy(
            update={"events": group.outcome.get(cohort.event or "")}
        )
    return {step: flow[step] for step in _STEPS if step in flow}


def _list_units(cohort: Cohort, flow: Mapping[str, Count], step: str, people: bool) -> list[str]:
    is_before = step in _LEFT_OUT or (step == "read" and "used" in flow)
    return ["rows", *["people"] * people, *["events"] * (bool(cohort.event) and not is_before)]


def _tabulate_flow(cohort: Cohort, groups: Groups) -> Table:
    flows = [own and _list_steps(cohort, own) for own in groups.values()]
    has_people = any(own and _has_repeats(own) for own in groups.values())
    every = {step: count for flow in flows if flow for step, count in flow.items()}
    rows = []
    for step in (step for step in _STEPS if step in every):
        for unit in _list_units(cohort, every, step, has_people):
            cells = [
                _number(getattr(flow[step], unit))
                if flow and step in flow
                else WITHHELD * (not flow)
                for flow in flows
            ]
            rows.append([f"{_STEPS[step]}, {unit}", *cells])
    return Table("flow", ["Step", *groups], rows)


def draw_flow(cohort: Cohort, group: CohortGroup) -> Figure:
    """The steps run down the left, and each split branches off to the right."""
    flow, has_people = _list_steps(cohort, group), _has_repeats(group)
    figure, axes = canvas(0.2 + 0.62 * len(flow))
    axes.set(xlim=(0, 1), ylim=(len(flow) - 0.5, -0.5))
    axes.set_axis_off()
    axes.plot([0.08, 0.08], [0, len(flow) - 1], color=GREY, linewidth=1, zorder=0)
    for place, (step, count) in enumerate(flow.items()):
        numbers = {
            unit: getattr(count, unit) for unit in _list_units(cohort, flow, step, has_people)
        }
        words = [
            f"{unit} {WITHHELD}" if n is None else f"{n:,} {unit}" for unit, n in numbers.items()
        ]
        is_main, is_out = step in ("read", "used"), step in (*_LEFT_OUT, "unused")
        if not is_main:
            arrow = {"arrowstyle": "-|>", "color": GREY, "shrinkA": 0, "shrinkB": 5}
            axes.annotate("", (0.2, place), (0.08, place), arrowprops=arrow)
        box = {"boxstyle": "square,pad=0.45", "linestyle": "--" if is_out else "-"}
        box |= {
            "edgecolor": GREY if is_out else AFTER,
            "facecolor": "#eef6fb" if is_main else "white",
        }
        text = f"{_STEPS[step]}\n{', '.join(words)}"
        axes.text(0.02 if is_main else 0.2, place, text, va="center", fontsize=9, bbox=box)
    return figure
