"""The tables as Markdown, LaTeX and CSV."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

from nucfl.compare.results import Difference, Row, Table
from nucfl.runtime.files import write_atomically

HEADINGS = (
    "Method",
    "Seeds",
    "Accuracy",
    "ECE",
    "SCE",
    "ΔECE",
    "ΔAccuracy",
    "Noise floor",
    "Mean β",
)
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


def texts(row: Row) -> list[str]:
    """A row's cells, in the order of HEADINGS."""
    floor, beta = row.mean("noise_floor"), row.mean("mean_beta")
    return [
        row.name,
        str(len(row.outcomes)),
        _spread(row, "accuracy", 2),
        _spread(row, "ece", 2),
        _spread(row, "sce", 3),
        _change(row.difference("ece")),
        _change(row.difference("accuracy")),
        "" if floor is None else f"{100 * floor:.2f}",
        f"{beta:.3f}" if beta else "",
    ]


def _spread(row: Row, metric: str, digits: int) -> str:
    parts = (row.mean(metric), row.deviation(metric))
    return " ± ".join(f"{100 * part:.{digits}f}" for part in parts if part is not None)


def _change(difference: Difference | None) -> str:
    if difference is None:
        return ""
    mean = 100 * difference.mean
    if difference.margin is None:
        return f"{mean:+z.2f}"
    margin, star = 100 * difference.margin, "*" * difference.clear
    return f"{mean:+z.2f} [{mean - margin:+z.2f}, {mean + margin:+z.2f}]{star}"


def markdown(tables: Sequence[Table], problems: Sequence[str]) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*|<\[&]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))

    lines = []
    for table in tables:
        if table.setting:
            lines += [f"## {plain(table.setting)}", ""]
        grid = [HEADINGS, ["---"] + ["--:"] * (len(HEADINGS) - 1)]
        grid += [[plain(row.name), *texts(row)[1:]] for row in table.rows]
        lines += [*(f"| {' | '.join(cells)} |" for cells in grid), ""]
    lines += [LEGEND, ""]
    if problems:
        lines += ["## Failed", "", *(f"- {plain(problem)}" for problem in problems), ""]
    return "\n".join(lines)


def latex(tables: Sequence[Table]) -> str:
    def plain(text: str) -> str:
        return "".join(_LATEX.get(character, character) for character in " ".join(text.split()))

    def line(cells: Sequence[str]) -> str:
        signed = [re.sub(r"-(?=\d)", "$-$", plain(cell)) for cell in cells[1:]]
        return " & ".join([plain(cells[0]), *signed]) + r" \\"

    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    for table in tables:
        caption = f"{table.setting}. {LEGEND}" if table.setting else LEGEND
        lines += [r"\begin{table*}", r"\centering", rf"\caption{{{plain(caption)}}}"]
        lines += [r"\resizebox{\textwidth}{!}{%"]
        lines += [
            rf"\begin{{tabular}}{{l{'r' * (len(HEADINGS) - 1)}}}",
            r"\toprule",
            line(HEADINGS),
        ]
        variant = None
        for row in table.rows:
            lines += [r"\midrule"] * (row.variant != variant) + [line(texts(row))]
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
        mean = low = high = None
        if difference := row.difference(metric):
            mean = difference.mean
            if difference.margin is not None:
                low, high = mean - difference.margin, mean + difference.margin
        record |= {
            f"delta_{metric}": mean,
            f"delta_{metric}_low": low,
            f"delta_{metric}_high": high,
        }
    return record


def _csv(records: Sequence[dict[str, object]]) -> str:
    def inert(value: object) -> object:  # a spreadsheet would run such a name as a formula
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+@-]", value) else value

    text = io.StringIO()
    rows = [map(inert, record.values()) for record in records]
    csv.writer(text, lineterminator="\n").writerows([*records[:1], *rows])
    return text.getvalue()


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
    write_atomically(out / "table.md", markdown(tables, problems))
    write_atomically(out / "table.tex", latex(tables))
    write_atomically(out / "table.csv", _csv([_summary_record(*pair) for pair in rows]))
    write_atomically(out / "runs.csv", _csv(runs))
