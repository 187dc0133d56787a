"""The commands that analyse results: `nucfl report`, `audit` and `compare`."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from nucfl.cli.options import SetOption
from nucfl.errors import RunError


class OutputKind(StrEnum):
    logits = "logits"
    probabilities = "probabilities"


def report(run: Annotated[Path, typer.Argument(help="A finished run's folder.")]) -> None:
    """Write a run's report.html and plots again."""
    from nucfl.report import write_report
    from nucfl.runtime.files import Output

    Output("report", run / "report.html", recognises=_is_models_page).check()
    typer.echo(f"Report: {write_report(run)}")


def audit(
    predictions: Annotated[Path, typer.Argument(help="An .npz or CSV of outputs and true labels.")],
    kind: Annotated[
        OutputKind | None,
        typer.Option(help="What the outputs are. By default, probabilities if rows sum to 1."),
    ] = None,
    label: Annotated[
        str | None, typer.Option(help="The column or array that holds the true labels.")
    ] = None,
    positive: Annotated[str | None, typer.Option(help="The class whose risk to report.")] = None,
    subgroup: Annotated[
        list[str] | None, typer.Option(help="A column to report the risks by. Repeat for more.")
    ] = None,
    site: Annotated[str | None, typer.Option(help="The column of each row's site.")] = None,
    group: Annotated[
        str | None, typer.Option(help="The column of ids, if one patient has several rows.")
    ] = None,
    bins: Annotated[int, typer.Option(min=1, max=1000, help="Confidence bins.")] = 20,
    out: Annotated[
        Path | None, typer.Option(help="Folder for the page and plots. By default NAME-audit.")
    ] = None,
) -> None:
    """Measure any model's saved outputs, and fit its temperature."""
    from nucfl.use.audit.measuring import audit_file
    from nucfl.use.audit.outputs import RiskOptions
    from nucfl.use.audit.page import metric_rows, verdict_of, write_audit

    result = audit_file(
        predictions, kind, label, bins, RiskOptions(positive, subgroup or (), site, group)
    )
    page = write_audit(result, out or Path(f"{predictions.stem}-audit"))
    verdict = verdict_of(result)
    typer.echo("\n".join(f"Assumed: {assumption}" for assumption in result["assumptions"]) + "\n")
    _show_table(metric_rows(result))
    typer.echo("\n".join(["", *verdict.lines]))
    for note in result["notes"]:
        typer.echo(f"Note: {note}")
    typer.echo(f"Report: {page}")


def compare(
    sweep: Annotated[Path, typer.Argument(help="A sweep file (TOML).")],
    out: Annotated[Path, typer.Option(help="Folder for runs and tables. Name it again to resume.")],
    jobs: Annotated[int, typer.Option(min=1, help="Runs at a time. They share the cores.")] = 1,
    assignments: SetOption = None,
) -> None:
    """Run a grid of settings, methods and seeds, and write tables."""
    from nucfl.compare.formats import HEADINGS, choose_layout, format_row
    from nucfl.compare.runner import compare as run_sweep

    try:
        tables, problems = run_sweep(sweep, out, jobs, assignments or ())
    except KeyboardInterrupt:
        typer.echo("Stopped. Run the same command again to resume.", err=True)
        raise typer.Exit(130) from None
    shown = ("Method", "Accuracy", "ECE", "ΔECE")
    if choose_layout(tables)[0] != HEADINGS:
        shown = ("Method", "Log loss", "ΔLog loss", "Risk gap")
    for table in tables:
        typer.echo(f"\n{table.setting}".rstrip(" "))
        _show_table([shown, *(format_row(row, shown) for row in table.rows)])
    typer.echo(f"\nFull tables, with units: {out / 'comparison.html'}, and table.md, .csv, .tex.")
    if problems:
        raise RunError(
            f"{len(problems)} of the sweep's runs failed; the same command tries them again. "
            f"The first was {problems[0]}"
        )


def _is_models_page(path: Path) -> bool:
    """Tell a run's or a site's page from the user's own, an audit's and a monitor's."""
    is_others = any(path.with_name(name).exists() for name in ("audit.json", "monitor.json"))
    return not is_others and b"default-src 'none'; img-src data:;" in path.read_bytes()


def _show_table(rows: Iterable[Sequence[str]]) -> None:
    """Print plain columns, from which a narrow terminal or a pipe cannot cut any digits."""
    from tabulate import tabulate

    alignment = {"colglobalalign": "right", "colalign": ["left"]}
    typer.echo(tabulate(rows, tablefmt="plain", disable_numparse=True, **alignment))
