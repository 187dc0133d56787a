"""The commands that use results: predict, export, adapt, monitor, report and audit."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from nucfl.cli.arguments import set_option
from nucfl.runtime.terminal import show

ALARM = 3

Run = Annotated[Path, Argument(metavar="RUN", help="The folder of a finished run or site.")]
SiteOption = Annotated[
    str | None, Option(metavar="NAME", help="Use this simulated site's own model.")
]
Data = Annotated[
    Path, Argument(metavar="DATA", help="Rows that the model never trained on, labelled or not.")
]


def predict(
    run: Run,
    source: Annotated[
        Path, Argument(metavar="INPUT", help="A table, an .npz, an image or a folder of images.")
    ],
    out: Annotated[
        Path | None, Option(help="The CSV file to write; by default, standard output.")
    ] = None,
    assignments: Annotated[
        list[str] | None, set_option("How to read INPUT, as in data.sheet=New.")
    ] = None,
    site: SiteOption = None,
    explain: Annotated[
        bool, Option("--explain", help="Add each input's share of each risk. For tables.")
    ] = False,
) -> None:
    """Label new rows or images, with confidence and accept-or-refer."""
    from nucfl.use.predict.output import predict_file

    predict_file(run, source, out, assignments or (), site, explain)


def export(
    run: Run,
    out: Annotated[Path, Option(help="The ONNX file to write.")] = Path("model.onnx"),
    site: SiteOption = None,
) -> None:
    """Write the model as ONNX, with its scaling and calibration."""
    from nucfl.use.predict.export import export_onnx

    export_onnx(run, out, site)


def adapt(
    run: Run,
    data: Data,
    out: Annotated[Path, Option(metavar="DIR", help="Folder for the model and its report.")],
    assignments: Annotated[
        list[str] | None,
        set_option("How to read DATA, or what to guarantee, as in decision.coverage=0.9."),
    ] = None,
) -> None:
    """Fit a finished model to a new site's rows."""
    from nucfl.cli.display import show_site
    from nucfl.use.adapt import adapt_model, choose_place

    card, summary = adapt_model(run, data, out, assignments or ())
    show_site(card, summary, choose_place(out, card))


def monitor(
    run: Run,
    data: Data,
    site: SiteOption = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="Folder for the page and the earlier checks. [default: RUN/monitor]"
        ),
    ] = None,
    assignments: Annotated[
        list[str] | None, set_option("How to read DATA, as in data.label=NAME.")
    ] = None,
) -> None:
    """Test whether a model has stopped being right. Exit status 3 is an alarm."""
    from nucfl.use.monitor import monitor_file
    from nucfl.use.monitor.wording import judge, tabulate_measures

    findings, page = monitor_file(run, data, out, site, assignments or ())
    notes = [f"Note: {note}" for note in findings.notes]
    show(*judge(findings).lines)
    if table := tabulate_measures(findings):
        # A line for each measure, since a narrow terminal would cut so wide a table.
        for name, look, so_far, reference, allowed, _ in table.rows:
            show(f"{name}: {look}; so far {so_far}; reference {reference}; allowed {allowed}.")
        show(table.footnote)
    if findings.inputs and (lines := [*findings.inputs.tabulate(), *findings.inputs.settings]):
        show("", *lines, "")
    show(*notes, f"Report: {page}")
    if findings.alarm:
        raise Exit(ALARM)


def status(run: Annotated[Path, Argument(help="A run's folder.")]) -> None:
    """Show what a run is doing now, and each site's state."""
    from nucfl.runs.folder import RunFolder
    from nucfl.status.reading import read_status
    from nucfl.status.wording import for_terminal

    show(for_terminal(read_status(run), RunFolder(run)))


def report(run: Annotated[Path, Argument(help="A finished run's folder.")]) -> None:
    """Write a run's report.html and plots again."""
    from nucfl.report import write_report
    from nucfl.runtime.files import Output

    Output("report", run / "report.html", recognises=_is_models_page).check()
    show(f"Report: {write_report(run)}")


def audit(
    predictions: Annotated[Path, Argument(help="An .npz or CSV of outputs and true labels.")],
    kind: Annotated[
        Literal["logits", "probabilities"] | None,
        Option(help="What the outputs are. By default, probabilities if rows sum to 1."),
    ] = None,
    label: Annotated[
        str | None, Option(help="The column or array that holds the true labels.")
    ] = None,
    positive: Annotated[str | None, Option(help="The class whose risk to report.")] = None,
    subgroup: Annotated[
        list[str] | None, Option(help="A column to report the risks by. Repeat for more.")
    ] = None,
    site: Annotated[str | None, Option(help="The column of each row's site.")] = None,
    group: Annotated[
        str | None, Option(help="The column of ids, if one patient has several rows.")
    ] = None,
    bins: Annotated[int, Option(min=1, max=1000, help="Confidence bins.")] = 20,
    out: Annotated[
        Path | None, Option(help="Folder for the page and plots. By default NAME-audit.")
    ] = None,
) -> None:
    """Measure any model's saved outputs, and fit its temperature."""
    from tabulate import tabulate

    from nucfl.use.audit import audit_file
    from nucfl.use.audit.outputs import RiskOptions
    from nucfl.use.audit.page import metric_rows, verdict_of, write_audit

    risks = RiskOptions(positive, subgroup or (), site, group)
    result = audit_file(predictions, kind, label, bins, risks)
    page = write_audit(result, out or Path(f"{predictions.stem}-audit"))
    show("\n".join(f"Assumed: {assumption}" for assumption in result["assumptions"]), end="\n\n")
    # The columns are plain, so that a narrow terminal or a pipe cannot cut any digits.
    alignment = {"colglobalalign": "right", "colalign": ["left"]}
    show(tabulate(metric_rows(result), tablefmt="plain", disable_numparse=True, **alignment))
    notes = [f"Note: {note}" for note in result["notes"]]
    show("", *verdict_of(result).lines, *notes, f"Report: {page}")


def _is_models_page(path: Path) -> bool:
    """Tell a run's or a site's page from the user's own, an audit's and a monitor's."""
    is_others = any(path.with_name(name).exists() for name in ("audit.json", "monitor.json"))
    return not is_others and b"default-src 'none'; img-src data:;" in path.read_bytes()
