"""Fitting the regression again without each fold, and summing up how those fits did."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, Field

from nucfl.config.sections import BY_SITE, REGRESSION, Config
from nucfl.core import Arrays, Request, UnansweredError, add_prefix, select_prefix
from nucfl.errors import InputError, listing
from nucfl.evaluation.validation import Validation
from nucfl.learners.regression.choice import why_too_wide, why_withheld
from nucfl.learners.regression.learner import Newton, NewtonState, ask_cohort, regression_in
from nucfl.learners.regression.newton import Fit, Problem, StepLimits, advance
from nucfl.learners.regression.sums import MOST_VALUES, ROWS_PER_TERM
from nucfl.runs.records import Summary
from nucfl.server.federation import SiteFederation
from nucfl.server.learner import Learner, Measure, Step
from nucfl.server.run import Run
from nucfl.validation.sums import MOST_STEPS, FoldSums, count_values

log = logging.getLogger("nucfl")

_STEP_LIMITS = StepLimits(exact=MOST_STEPS, blurred=12)


class FoldsState(BaseModel, frozen=True):
    steps: int = 0
    unfinished: list[str] = Field(default_factory=list)
    fits: Arrays = Field(default_factory=dict, exclude=True)  # of those folds, by their places


def choose_regression(sites: SiteFederation, has_holdout_file: bool) -> str:
    """What model.name = "auto" comes to under folds."""
    schema = sites.schema
    reason = "the data is not a table" if schema.kind != "table" else ""
    if reason := reason or why_withheld(sites) or why_too_wide(schema):
        raise InputError(
            f"evaluation.folds needs a regression, which cannot be fitted because {reason}. "
            "Without it, the model is measured on test rows."
        )
    return REGRESSION


class CrossValidation(Learner[FoldsState]):
    """It follows the final fit, whose terms it keeps. Those were placed without reading a label.

    Each fold's fit starts from zero, and chooses any penalty anew, so it knows nothing of the
    labels that will judge it.
    """

    name = "folds"
    requests = (FoldSums,)

    def __init__(self, config: Config, final: Newton) -> None:
        super().__init__(config)
        self._final = final

    def needs(self, run: Run) -> Mapping[str, Sequence[type[Request]]]:
        schema, sites = run.model.schema, sorted(run.state.sites)
        size = (1 + schema.encoded_shape[0]) * (len(schema.classes) - 1)
        self._check(run, sites, schema.rows, size)
        return {"evaluation.folds": [FoldSums]}

    def init(self) -> FoldsState:
        return FoldsState()

    def is_finished(self, run: Run, state: FoldsState) -> bool:
        return state.steps > 0 and not state.unfinished

    def step(self, run: Run, state: FoldsState, number: int) -> Step[FoldsState]:
        final = run.state.restore(self._final.name, NewtonState())
        problem = self._final.pose(regression_in(run).terms, run.model.schema, final.first)
        if state.steps:
            places = enumerate(state.unfinished)
            fits = {fold: Fit(**select_prefix(str(at), state.fits)) for at, fold in places}
        else:
            self._check(run, final.cohort, problem.people, problem.others * len(problem.coding))
            fits = dict.fromkeys(self._name_folds(final.cohort), Fit.start(problem))
        request = FoldSums(
            coefficients={
                fold: problem.weights(fit).ravel().tolist() for fold, fit in fits.items()
            },
            class_rows=problem.counts.tolist(),
            hidden=list(problem.hidden),
        )
        steps, unsettled = state.steps + 1, []
        for fold, sums in request.read(ask_cohort(run, final.cohort, request)).items():
            fits[fold], is_unsettled = advance(problem, fits[fold], sums, steps, _STEP_LIMITS)
            if is_unsettled:
                unsettled.append(fold)
        if unsettled:
            run.state.note(
                f"The fit without fold {listing(unsettled)} is its best of {steps} steps, and had "
                "not settled."
            )
        return Step(_keep(run, problem, fits, steps))

    def export(self, run: Run, state: FoldsState) -> dict[str, Any]:
        assert self.config.evaluation.folds
        return {"validation": Validation(folds=self.config.evaluation.folds).model_dump()}

    def review(self, run: Run, summary: Summary, measure: Measure) -> None:
        """The run's own metrics are out of fold already, unless the server has a test set."""
        assert summary.validation
        metrics, federation = summary.metrics, run.federation
        if summary.evaluated_on == "server":
            try:
                metrics = measure(federation, subgroups=federation.roster.subgroups)
            except UnansweredError as cause:
                federation.note(f"The folds were not measured, because {cause}.")
                metrics = None
        if metrics:
            summary.validation.record(metrics, run.task.estimate_by_site(metrics, summary))

    def _name_folds(self, sites: Sequence[str]) -> list[str]:
        folds = self.config.evaluation.folds
        return [str(1 + fold) for fold in range(folds)] if isinstance(folds, int) else list(sites)

    def _check(self, run: Run, sites: Sequence[str], people: float, coefficients: int) -> None:
        """It is called before the final fit with the rows, and again once the people are known."""
        folds, rows = len(self._name_folds(sites)), run.model.schema.rows
        if self.config.evaluation.folds == BY_SITE:
            if folds < 2:
                raise InputError(
                    'evaluation.folds = "sites" leaves out each site in turn, and only one trains. '
                    "Use a number of folds, such as 5."
                )
            fewest = rows - max(run.state.sites[site].examples for site in sites)
        else:
            if people < folds * (least := max(run.federation.floor, 2)):
                raise InputError(
                    f"evaluation.folds = {folds} takes {least} people for each fold, and there are "
                    "fewer. Use fewer folds."
                )
            fewest = rows - rows // folds
        is_plain = self.config.model.name == REGRESSION and self.config.model.penalty == 0
        if is_plain and fewest < ROWS_PER_TERM * coefficients:
            raise InputError(
                f"evaluation.folds leaves one fit too few rows for {coefficients:,} coefficients, "
                f"and it takes {ROWS_PER_TERM} for each. Use fewer columns (data.ignore), or set "
                'model.penalty = "auto".'
            )
        if count_values(folds, coefficients) > MOST_VALUES:
            raise InputError(
                f"evaluation.folds makes {folds:,} fits of {coefficients:,} coefficients, whose "
                "sums are too large to send. Use fewer folds, or fewer columns (data.ignore)."
            )


def _keep(run: Run, problem: Problem, fits: Mapping[str, Fit], steps: int) -> FoldsState:
    """A finished fit becomes its fold's model, and the others stay in the state."""
    unfinished, arrays = list[str](), Arrays()
    for fold, fit in fits.items():
        if fit.has_converged:
            run.state.fold_models[fold] = problem.weights(fit)
        else:
            arrays |= add_prefix(str(len(unfinished)), vars(fit))
            unfinished.append(fold)
    done = len(run.state.fold_models)
    log.info("Folds, step %d: %d of %d are fitted", steps, done, done + len(unfinished))
    return FoldsState(steps=steps, unfinished=unfinished, fits=arrays)
