"""A regression's section of the run's page: its odds ratios, their plot, and its equation."""

from dataclasses import dataclass

from nucfl.report.drawing import Gallery
from nucfl.report.regression.equation import explain_terms, write_equation
from nucfl.report.regression.forest import draw_forest
from nucfl.report.regression.table import list_lines, name_ratio, tabulate_coefficients
from nucfl.runs.model import Card
from nucfl.runs.records import Summary
from nucfl.tasks.wording import TextTable


@dataclass(frozen=True)
class RegressionSection:
    table: TextTable
    plot: str | None
    plot_caption: str
    equation: str
    key: list[str]  # how to read the equation's terms


def describe_regression(
    gallery: Gallery, summary: Summary, card: Card | None
) -> RegressionSection | None:
    """None unless the run has coefficients. There is no card if the model's file was moved."""
    if not (summary.regression and (table := tabulate_coefficients(summary))):
        return None
    ratio, fit = name_ratio(summary), summary.regression
    against = fit.reference_class if fit.family == "multinomial" else ""
    figure, caption = draw_forest(list_lines(summary), ratio, against)
    equation = write_equation(summary, card.calibrator if card else None)
    plot = gallery.add(f"{ratio.lower().replace(' ', '-')}s", figure)
    return RegressionSection(table, plot, caption, equation, explain_terms(summary, card))
