"""The comparison as one page: each setting's table, its ECEs, and their course by round."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nucfl.compare.formats import choose_layout, format_row
from nucfl.compare.results import SettingTable
from nucfl.compare.sweep import is_in_sweep
from nucfl.report.drawing import COLOURS, Gallery, canvas
from nucfl.report.html import file_name, write_html
from nucfl.runs.folder import RunFolder
from nucfl.runtime.files import Output
from nucfl.tasks.wording import label

_PAGE = "comparison.html"


def page_output(out: Path) -> Output:
    return Output("compare", out / _PAGE, recognises=is_in_sweep)


def write_page(
    title: str, tables: Sequence[SettingTable], problems: Sequence[str], out: Path
) -> Path:
    sections, (headings, legend) = [], choose_layout(tables)
    with page_output(out).replacing() as staged, Gallery(staged / "plots") as gallery:
        for table in tables:
            stem = file_name(table.setting) if table.setting else "base"
            rows = [format_row(row, headings) for row in table.rows]
            ece = gallery.add(f"{stem}-ece", _ece_by_method(table))
            rounds = gallery.add(f"{stem}-rounds", _ece_by_round(table))
            sections.append({"title": table.setting, "rows": rows, "ece": ece, "rounds": rounds})
        values = {"problems": problems, "headings": headings, "legend": legend}
        write_html(staged / _PAGE, _PAGE, title=title, sections=sections, **values)
    return out / _PAGE


def _ece_by_method(table: SettingTable) -> Figure | None:
    rows = [row for row in table.rows if row.results]
    if not rows:
        return None
    methods = list(dict.fromkeys(row.method for row in rows))
    variants = list(dict.fromkeys(row.variant for row in rows))
    figure, axes = canvas(height=1.4 + len(methods) * (0.15 + 0.13 * len(variants)))
    step = 0.8 / len(variants)
    handles = {}
    for row in rows:
        index = variants.index(row.variant)
        place = methods.index(row.method) + step * (index + 0.5) - 0.4
        values = [100 * value for value in row.values("ece").values()]
        colour = COLOURS[index % len(COLOURS)]
        bar = axes.barh(place, statistics.fmean(values), 0.9 * step, color=colour, alpha=0.6)
        axes.plot(values, [place] * len(values), "o", color=colour, markersize=3)
        handles[label(row.variant) or "as trained"] = bar[0]
        floor = 100 * (row.mean("noise_floor") or math.nan)
        (line,) = axes.plot(floor, place, "k|", markersize=8)
    figure.legend(
        [*handles.values(), line], [*handles, "noise floor"], loc="outside upper center", ncols=2
    )
    axes.set_yticks(range(len(methods)), [label(method) for method in methods])
    axes.set(xlabel="ECE (%)", ylim=(len(methods) - 0.5, -0.5))
    axes.grid(False, axis="y")
    return figure


def _ece_by_round(table: SettingTable) -> Figure | None:
    curves = {}
    for row in (row for row in table.rows if not row.variant):
        by_round = defaultdict(list)
        # The rounds' metrics are the whole federation's, so a site's table has no such plot.
        for result in () if row.values("site") else row.results:
            for line in RunFolder(result.folder).history():
                if line.metrics:
                    by_round[line.round].append(100 * line.metrics["ece"])
        if len(by_round) > 1:
            curves[row.method] = {key: statistics.fmean(by_round[key]) for key in sorted(by_round)}
    if not curves:
        return None
    figure, axes = canvas(height=3.2 + 0.11 * len(curves))
    for index, curve in enumerate(curves.values()):
        lap, colour = divmod(index, len(COLOURS))
        dashes = ("-", "--", ":", "-.")[lap % 4]
        axes.plot(list(curve), list(curve.values()), color=COLOURS[colour], linestyle=dashes)
    figure.legend(axes.lines, map(label, curves), loc="outside lower center", ncols=2)
    axes.set(xlabel="Round", ylabel="ECE (%)", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure
