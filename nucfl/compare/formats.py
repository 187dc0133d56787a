"""The tables as plain text, Markdown, LaTeX and CSV."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

import pandas as pd
from tabulate import SEPARATING_LINE, tabulate

from nucfl.compare.results import Difference, Row, SettingTable
from nucfl.compare.sweep import is_in_sweep
from nucfl.runtime.files import Output, escape_formula, write_atomically

_COLUMNS = ("Accuracy", "ECE", "SCE", "ΔECE", "ΔAccuracy", "Noise floor", "Mean β")
HEADINGS = ("Method", "Seeds", *_COLUMNS)
SITE_HEADINGS = ("Method", "Seeds", "Accuracy", "ECE", "Log loss", "ΔLog loss", "AUROC", "Risk gap")
_SITE_LEGEND = (
    " Each table is measured at one site: on its test rows, or on all its rows where it is left "
    "out. Log loss and AUROC are not percentages. The risk gap is the mean risk less the observed "
    "share."
)
LEGEND = (
    "Values are percentages (β is not): the mean ± the standard deviation over seeds. Δ is the "
    "mean seed-by-seed difference with its 95% t interval, starred where that leaves out 0. It is "
    "taken against the first method with the same post-hoc step; that method's own post-hoc rows "
    "are taken against the first row. The noise floor is the ECE that a perfectly calibrated model "
    "would show on as many rows."
)
_METRICS = ("accuracy", "ece", "sce", "nll", "brier", "noise_floor", "mean_beta", "temperature")
_SITE_METRICS = ("auroc", "risk_gap")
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
    at_sites = any(row.values("site") for table in tables for row in table.rows)
    return (SITE_HEADINGS, LEGEND + _SITE_LEGEND) if at_sites else (HEADINGS, LEGEND)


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
        "Log loss": _format_spread(row, "nll", 3, scale=1),
        "ΔLog loss": _format_change(row.difference("nll"), 3, scale=1),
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
    shown = ("Method", "Accuracy", "ECE", "ΔECE")
    if choose_layout(tables)[0] != HEADINGS:
        shown = ("Method", "Log loss", "ΔLog loss", "Risk gap")
    lines = []
    for table in tables:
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
    record: dict[str, object] = {
        "setting": table.setting,
        "method": row.method,
        "posthoc": row.variant,
        "seeds": len(row.results),
        "against": row.against.name if row.against else "",
    }
    for metric in (*_METRICS, *(_SITE_METRICS if row.values("site") else ())):
        record |= {metric: row.mean(metric), f"{metric}_sd": row.deviation(metric)}
    for metric in ("ece", "accuracy"):
        difference = row.difference(metric)
        low, high = difference.interval if difference and difference.interval else (None, None)
        name, mean = f"delta_{metric}", difference.mean if difference else None
        record |= {name: mean, f"{name}_low": low, f"{name}_high": high}
    return record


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
            **{metric: each.metrics[metric] for metric in _SITE_METRICS if metric in each.metrics},
            "folder": each.folder.relative_to(out).as_posix(),
        }
        for _, row in rows
        for each in row.results
    ]
    with tables_output(out).replacing() as staged:
        write_atomically(staged / "table.md", to_markdown(tables, problems))
        write_atomically(staged / "table.tex", to_latex(tables))
        write_atomically(staged / "table.csv", _to_csv([_summary_record(*pair) for pair in rows]))
        write_atomically(staged / "runs.csv", _to_csv(runs))


def tables_output(out: Path) -> Output:
    return Output("compare", out / "table.md", ["table.tex", "table.csv", "runs.csv"], is_in_sweep)
