"""The tables as plain text, Markdown, LaTeX, CSV, and a page with plots of the ECEs."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from tabulate import SEPARATING_LINE, tabulate

from nucfl.compare.results import Difference, Row, SettingTable
from nucfl.compare.sweep import is_in_sweep
from nucfl.report.csv_tables import file_name
from nucfl.report.drawing import COLOURS, Gallery, canvas
from nucfl.report.html import write_html
from nucfl.runs.folder import RunFolder
from nucfl.runtime.files import Output, escape_formula, write_atomically
from nucfl.tasks.wording import label

_COLUMNS = ("Accuracy", "ECE", "SCE", "ΔECE", "ΔAccuracy", "Noise floor", "Mean β")
HEADINGS = ("Method", "Seeds", *_COLUMNS)
SITE_HEADINGS = ("Method", "Seeds", "Accuracy", "ECE", "Log loss", "ΔLog loss", "AUROC", "Risk gap")
RISK_HEADINGS = ("Method", "Seeds", "Log loss", "ΔLog loss", "AUROC", "Risk gap", *_COLUMNS)
_RISK_LEGEND = (
    " Log loss and AUROC are not percentages. The risk gap is the mean risk less the observed "
    "share."
)
_SITE_LEGEND = (
    " Each table is measured at one site: on its test rows, or on all its rows where it is left "
    "out."
)
LEGEND = (
    "Values are percentages (β is not): the mean ± the standard deviation over seeds. Δ is the "
    "mean seed-by-seed difference with its 95% t interval, starred where that leaves out 0. It is "
    "taken against the first method with the same post-hoc step; that method's own post-hoc rows "
    "are taken against the first row. The noise floor is the ECE that a perfectly calibrated model "
    "would show on as many rows."
)
_METRICS = ("accuracy", "ece", "sce", "nll", "brier", "noise_floor", "mean_beta", "temperature")
_RISK_METRICS = ("log_loss", "auroc", "risk_gap")
_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # otherwise LaTeX reads it as an option of the \\ before it
    "*": "{*}",
    "±": r"$\pm$",
    "Δ": r"$\Delta$",
    "β": r"$\beta$",
}
_LATEX_TABLE = r"""\begin{table*}
\centering
\caption{%s}
\resizebox{\textwidth}{!}{%%
%s}
\end{table*}
"""


def choose_layout(tables: Sequence[SettingTable]) -> tuple[Sequence[str], str]:
    """Return the headings and the legend that suit these tables."""
    if any(row.values("site") for table in tables for row in table.rows):
        return SITE_HEADINGS, LEGEND + _SITE_LEGEND + _RISK_LEGEND
    has_risks = any(table.has_risks for table in tables)
    return (RISK_HEADINGS, LEGEND + _RISK_LEGEND) if has_risks else (HEADINGS, LEGEND)


def format_row(row: Row, headings: Sequence[str] = HEADINGS) -> list[str]:
    floor, beta = row.mean("noise_floor"), row.mean("mean_beta")
    cells = {
        "Method": row.name,
        "Seeds": str(len(row.results)),
        "Accuracy": _format_spread(row, "accuracy", 2),
        "ECE": _format_spread(row, "ece", 2),
        "SCE": _format_spread(row, "sce", 3),
        "ΔECE": _format_change(row.difference("ece")),
        "ΔAccuracy": _format_change(row.difference("accuracy")),
        "Noise floor": "" if floor is None else f"{100 * floor:.2f}",
        "Mean β": f"{beta:.3f}" if beta else "",
        "Log loss": _format_spread(row, "log_loss", 3, scale=1),
        "ΔLog loss": _format_change(row.difference("log_loss"), 3, scale=1),
        "AUROC": _format_spread(row, "auroc", 3, scale=1),
        "Risk gap": _format_spread(row, "risk_gap", 1),
    }
    return [cells[heading] for heading in headings]


def _format_spread(row: Row, metric: str, digits: int, scale: int = 100) -> str:
    parts = (row.mean(metric), row.deviation(metric))
    return " ± ".join(f"{scale * part:.{digits}f}" for part in parts if part is not None)


def _format_change(difference: Difference | None, digits: int = 2, scale: int = 100) -> str:
    if difference is None:
        return ""
    text = f"{scale * difference.mean:+z.{digits}f}"
    if difference.interval is None:
        return text
    low, high = difference.interval
    star = "*" if low > 0 or high < 0 else ""
    return f"{text} [{scale * low:+z.{digits}f}, {scale * high:+z.{digits}f}]{star}"


def to_text(tables: Sequence[SettingTable]) -> str:
    """Return the few columns that fit a terminal."""
    lines = []
    for table in tables:
        shown = ["Method", "Accuracy", "ECE", "ΔECE"]
        if (headings := choose_layout([table])[0]) != HEADINGS:
            shown = ["Method", "Log loss", "ΔLog loss", "AUROC"]
            shown += ["Risk gap"] if headings == SITE_HEADINGS else []
        rows = [shown, *(format_row(row, shown) for row in table.rows)]
        lines += ["", table.setting, _tabulate(rows, (), "plain")]
    return "\n".join(lines)


def to_markdown(tables: Sequence[SettingTable], problems: Sequence[str]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*|<\[&]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))

    lines, (headings, legend) = [], choose_layout(tables)
    for table in tables:
        if table.setting:
            lines += [f"## {escape(table.setting)}", ""]
        rows = [[escape(row.name), *format_row(row, headings)[1:]] for row in table.rows]
        lines += [_tabulate(rows, headings, "pipe"), ""]
    lines += [legend, ""]
    if problems:
        lines += ["## Failed", "", *(f"- {escape(problem)}" for problem in problems), ""]
    return "\n".join(lines)


def to_latex(tables: Sequence[SettingTable]) -> str:
    def escape(text: str) -> str:
        return "".join(_LATEX.get(character, character) for character in " ".join(text.split()))

    def escape_row(name: str, *numbers: str) -> list[str]:
        return [escape(name), *(re.sub(r"-(?=\d)", "$-$", escape(cell)) for cell in numbers)]

    headings, legend = choose_layout(tables)
    parts = [r"% Needs \usepackage{booktabs,graphicx}"]
    for table in tables:
        rows: list[Sequence[str]] = []
        for _, group in groupby(table.rows, lambda row: row.variant):
            rows += [SEPARATING_LINE, *(escape_row(*format_row(row, headings)) for row in group)]
        # tabulate's booktabs style would escape the cells a second time.
        tabular = _tabulate(rows[1:], escape_row(*headings), "latex_raw")
        top, *middle, bottom = tabular.split(r"\hline")
        body = top + r"\toprule" + r"\midrule".join(middle) + r"\bottomrule" + bottom
        caption = f"{table.setting}. {legend}" if table.setting else legend
        parts.append(_LATEX_TABLE % (escape(caption), body))
    return "\n".join(parts)


def _tabulate(rows: Iterable[Sequence[str]], headings: Sequence[str], style: str) -> str:
    """Put names on the left and numbers on the right, and leave each cell's text as it is."""
    alignment = {"colglobalalign": "right", "colalign": ["left"]}
    return str(tabulate(rows, headings, style, disable_numparse=True, **alignment))


def _summary_record(table: SettingTable, row: Row) -> dict[str, object]:
    of_risk = _list_risk_metrics(table)
    record: dict[str, object] = {
        "setting": table.setting,
        "method": row.method,
        "posthoc": row.variant,
        "seeds": len(row.results),
        "against": row.against.name if row.against else "",
    }
    for metric in (*_METRICS, *of_risk):
        record |= {metric: row.mean(metric), f"{metric}_sd": row.deviation(metric)}
    for metric in ("ece", "accuracy", *of_risk[:2]):
        difference = row.difference(metric)
        low, high = difference.interval if difference and difference.interval else (None, None)
        name, mean = f"delta_{metric}", difference.mean if difference else None
        record |= {name: mean, f"{name}_low": low, f"{name}_high": high}
    return record


def _list_risk_metrics(table: SettingTable) -> Sequence[str]:
    return () if choose_layout([table])[0] == HEADINGS else _RISK_METRICS


def _to_csv(records: Sequence[dict[str, object]]) -> str:
    frame = pd.DataFrame(records).map(lambda x: escape_formula(x) if isinstance(x, str) else x)
    return str(frame.to_csv(index=False, lineterminator="\n"))


def write_tables(tables: Sequence[SettingTable], problems: Sequence[str], out: Path) -> None:
    rows = [(table, row) for table in tables for row in table.rows]
    runs: list[dict[str, object]] = [
        {
            "setting": each.setting,
            "method": each.method,
            "posthoc": each.variant,
            "seed": each.seed,
            **{metric: each.metrics.get(metric) for metric in _METRICS},
            **{metric: each.metrics.get(metric) for metric in _list_risk_metrics(table)},
            "folder": each.folder.relative_to(out).as_posix(),
        }
        for table, row in rows
        for each in row.results
    ]
    with tables_output(out).replacing() as staged:
        write_atomically(staged / "table.md", to_markdown(tables, problems))
        write_atomically(staged / "table.tex", to_latex(tables))
        write_atomically(staged / "table.csv", _to_csv([_summary_record(*pair) for pair in rows]))
        write_atomically(staged / "runs.csv", _to_csv(runs))


def tables_output(out: Path) -> Output:
    return Output("compare", out / "table.md", ["table.tex", "table.csv", "runs.csv"], is_in_sweep)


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
        values: dict[str, Any] = {"problems": problems, "headings": headings, "legend": legend}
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
