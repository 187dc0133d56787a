"""The tables as Markdown, LaTeX and CSV."""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from nucfl.compare.results import Difference, Row, Table
from nucfl.runtime.files import write_atomically
from nucfl.runtime.spreadsheets import escape_formula

_FIGURES = ("Accuracy", "ECE", "SCE", "ΔECE", "ΔAccuracy", "Noise floor", "Mean β")
HEADINGS = ("Method", "Seeds", *_FIGURES)
LEGEND = (
    "Figures are percentages (β is not): the mean ± the standard deviation over seeds. Δ is the "
    "mean seed-by-seed difference with its 95% t interval, starred where that leaves out 0. It is "
    "taken against the first method with the same post-hoc step; that method's own post-hoc rows "
    "are taken against the first row. The noise floor is the ECE that a perfectly calibrated model "
    "would show on as many rows."
)
_METRICS = ("accuracy", "ece", "sce", "nll", "brier", "noise_floor", "mean_beta", "temperature")
_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # or it would be read as the option of the \\ before it
    "*": "{*}",
    "±": r"$\pm$",
    "Δ": r"$\Delta$",
    "β": r"$\beta$",
}


def format_row(row: Row) -> list[str]:
    """A row's cells, in the order of HEADINGS."""
    floor, beta = row.mean("noise_floor"), row.mean("mean_beta")
    return [
        row.name,
        str(len(row.outcomes)),
        _format_spread(row, "accuracy", 2),
        _format_spread(row, "ece", 2),
        _format_spread(row, "sce", 3),
        _format_change(row.difference("ece")),
        _format_change(row.difference("accuracy")),
        "" if floor is None else f"{100 * floor:.2f}",
        f"{beta:.3f}" if beta else "",
    ]


def _format_spread(row: Row, metric: str, digits: int) -> str:
    parts = (row.mean(metric), row.deviation(metric))
    return " ± ".join(f"{100 * part:.{digits}f}" for part in parts if part is not None)


def _format_change(difference: Difference | None) -> str:
    if difference is None:
        return ""
    text = f"{100 * difference.mean:+z.2f}"
    if difference.interval is None:
        return text
    low, high = difference.interval
    star = "*" if low > 0 or high < 0 else ""
    return f"{text} [{100 * low:+z.2f}, {100 * high:+z.2f}]{star}"


def to_markdown(tables: Sequence[Table], problems: Sequence[str]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*|<\[&]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))

    lines = []
    for table in tables:
        if table.setting:
            lines += [f"## {escape(table.setting)}", ""]
        grid = [HEADINGS, ["---"] + ["--:"] * (len(HEADINGS) - 1)]
        grid += [[escape(row.name), *format_row(row)[1:]] for row in table.rows]
        lines += [*(f"| {' | '.join(cells)} |" for cells in grid), ""]
    lines += [LEGEND, ""]
    if problems:
        lines += ["## Failed", "", *(f"- {escape(problem)}" for problem in problems), ""]
    return "\n".join(lines)


def to_latex(tables: Sequence[Table]) -> str:
    def escape(text: str) -> str:
        return "".join(_LATEX.get(character, character) for character in " ".join(text.split()))

    def line(cells: Sequence[str]) -> str:
        signed = [re.sub(r"-(?=\d)", "$-$", escape(cell)) for cell in cells[1:]]
        return " & ".join([escape(cells[0]), *signed]) + r" \\"

    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    for table in tables:
        caption = f"{table.setting}. {LEGEND}" if table.setting else LEGEND
        lines += [r"\begin{table*}", r"\centering", rf"\caption{{{escape(caption)}}}"]
        lines += [r"\resizebox{\textwidth}{!}{%"]
        lines += [
            rf"\begin{{tabular}}{{l{'r' * (len(HEADINGS) - 1)}}}",
            r"\toprule",
            line(HEADINGS),
        ]
        variant = None
        for row in table.rows:
            if row.variant != variant:
                lines.append(r"\midrule")
            lines.append(line(format_row(row)))
            variant = row.variant
        lines += [r"\bottomrule", r"\end{tabular}}", r"\end{table*}", ""]
    return "\n".join(lines)


def _summary_record(table: Table, row: Row) -> dict[str, object]:
    record: dict[str, object] = {
        "setting": table.setting,
        "method": row.method,
        "posthoc": row.variant,
        "seeds": len(row.outcomes),
        "against": row.against.name if row.against else "",
    }
    for metric in _METRICS:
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


def write_tables(tables: Sequence[Table], problems: Sequence[str], out: Path) -> None:
    rows = [(table, row) for table in tables for row in table.rows]
    runs: list[dict[str, object]] = [
        {
            "setting": each.setting,
            "method": each.method,
            "posthoc": each.variant,
            "seed": each.seed,
            **{metric: each.metrics.get(metric) for metric in _METRICS},
            "folder": each.folder.relative_to(out).as_posix(),
        }
        for _, row in rows
        for each in row.outcomes
    ]
    write_atomically(out / "table.md", to_markdown(tables, problems))
    write_atomically(out / "table.tex", to_latex(tables))
    write_atomically(out / "table.csv", _to_csv([_summary_record(*pair) for pair in rows]))
    write_atomically(out / "runs.csv", _to_csv(runs))
