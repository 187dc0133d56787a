"""The server's part in a private run. The sites enforce the privacy; this gets the best from it."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import BaseModel
from safetensors.numpy import save

from nucfl import core
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.penalties import PenaltyMethod
from nucfl.calibration.posthoc.method import Fit
from nucfl.calibration.query import Query
from nucfl.config.sections import Config
from nucfl.data.schema.schema import Schema
from nucfl.evaluation.evaluator import Evaluator
from nucfl.evaluation.thresholds import Thresholds
from nucfl.privacy.dp.accounting import SiteBudget, protects_people
from nucfl.privacy.dp.noise import noise_deviation
from nucfl.privacy.dp.query import (
    STAGES,
    NoisedBins,
    NoisedQuery,
    fit_noised_temperature,
    noised_steering,
    summarise_noised,
)
from nucfl.privacy.dp.scaling import scaling_query
from nucfl.privacy.rules import check_private_model, refusal
from nucfl.protocol.requests import Scaling
from nucfl.runs.checkpoint import ServerState
from nucfl.runs.records import Summary
from nucfl.runs.stored import header, read_tensors
from nucfl.runtime.files import write_atomically
from nucfl.server.outliers import compare_descriptions
from nucfl.server.run import Analysis, Run

# A steered penalty's factor moves by 0.4 for each point of the gap, so more noise would drive it.
_MOST_STEERING_NOISE = 0.01
_FORMAT = 1


class NoisedAnalysis(Analysis):
    is_repeatable = False  # new noise on the same rows would cost more than the run's epsilon
    _can_steer = True

    def check(self, run: Run) -> None:
        """This comes before any budget is spent."""
        model = run.model
        check_private_model(run.config.model.name, model.network, model.schema.encoded_shape)
        if not (protects_people(run.config) or run.state.round) and (why := _why_unsteered(run)):
            instead = 'Use "none", or raise data.holdout or privacy.epsilon, or lower rounds'
            raise refusal("calibration.loss", run.config.calibration.loss, why, instead)

    def begin(self, run: Run) -> None:
        """A count of people costs budget, so sites give theirs only now."""
        if not protects_people(run.config):
            return
        if not run.state.is_counted:
            described = run.federation.roster.describe_again()
            for warning in compare_descriptions(described):
                run.state.note(warning)
            run.model.use_schema(run.federation.schema)
            run.state.is_counted = True
            run.save()
        if why := _why_unsteered(run):  # a refusal now would waste the run's budget
            run.state.note(f"The run trains without {run.config.calibration.loss}, because {why}.")
            self._can_steer = False

    def scaling(self, schema: Schema) -> Scaling | None:
        return scaling_query(schema)

    def steering(self, wanted: Sequence[type[Query]]) -> Sequence[type[Query]]:
        return noised_steering(wanted) if self._can_steer else []

    def update_noise(self, config: Config, examples: int) -> float:
        return SiteBudget.of(config, examples).step_noise

    def fit_calibrator(self, run: Run, calibrated_rows: int) -> Fit:
        return fit_noised_temperature(_AskedOnce(run), run.config)

    def evaluate(
        self, run: Run, summary: Summary, calibrator: Calibrator, thresholds: Thresholds
    ) -> tuple[str, ...]:
        if run.model.test:
            return super().evaluate(run, summary, calibrator, thresholds)
        summary.risk_of = Evaluator(calibrator, thresholds, summary.classes).risk_of
        return _evaluate_noised(summary, _AskedOnce(run), run.config, calibrator)


class _Received(BaseModel):
    parameters: str
    sites: tuple[str, ...]


class _AskedOnce(core.Federation):
    """The run's sites, with each of the last sums saved as it arrives.

    A resume uses the saved one. If it asked again and another site answered, the temperature would
    move, and the test rows' budget would be spent on a calibrator that is no longer the model's.
    """

    def __init__(self, run: Run) -> None:
        self._run, self.classes = run, run.federation.classes

    def sum(self, request: core.Request, observe: core.Observer | None = None) -> core.Total:
        path = self._run.folder.checkpoint_dir / f"{request.name}.safetensors"
        if not path.exists():
            self._ask(request, path)
        arrays, received = read_tensors(path, "np", _FORMAT, _Received)
        if received.parameters != request.model_dump_json():
            raise core.UnansweredError(f"the budget for {request.wording} is spent")
        for place, site in enumerate(received.sites):
            if (
                observe
                and site in self._run.state.sites
                and (own := core.select_prefix(str(place), arrays))
            ):
                observe(site, own)
        return core.Total(core.select_prefix("total", arrays), received.sites)

    def note(self, sentence: str) -> None:
        self._run.state.note(sentence)

    def _ask(self, request: core.Request, path: Path) -> None:
        answers: dict[str, core.Arrays] = {}
        total = self._run.federation.sum(request, answers.__setitem__)
        received = _Received(parameters=request.model_dump_json(), sites=total.sites)
        arrays = core.add_prefix("total", total.sums)
        for place, site in enumerate(total.sites):
            arrays |= core.add_prefix(str(place), answers.get(site, {}))
        self._run.save()  # the notes on who is missing, and the record of what left the sites
        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        write_atomically(path, save(arrays, header(_FORMAT, received)))


def _why_unsteered(run: Run) -> str | None:
    penalty = run.task.penalties.get(run.config.calibration.loss, PenaltyMethod())
    reasons = (_why_too_noisy(run.config, run.state, q()) for q in noised_steering(penalty.queries))
    return next(filter(None, reasons), None)


def _why_too_noisy(config: Config, state: ServerState, query: NoisedQuery) -> str | None:
    data = config.data
    sizes = [site.examples for site in state.sites.values() if site.share != "none"]
    rhos = [query.portion(config) * SiteBudget.of(config, n).rho(query.split) for n in sizes]
    noise = math.hypot(*(noise_deviation(query.sensitivity(), 1, rho) for rho in rhos))
    trained = 1 - data.holdout - (0 if state.server_evaluates else data.test)
    rows = sum(sizes) * data.holdout / trained / (2 if config.decision.wanted else 1)
    noise /= rows * math.sqrt(config.strategy.fraction)
    if noise <= _MOST_STEERING_NOISE:
        return None
    return (
        f"on about {rows:,.0f} held-out rows, noise would move the gap that steers it by "
        f"{100 * noise:.1f} points, and it can stand {100 * _MOST_STEERING_NOISE:g}"
    )


def _evaluate_noised(
    summary: Summary, federation: core.Federation, config: Config, calibrator: Calibrator
) -> tuple[str, ...]:
    def measure(sums: core.Arrays) -> list[core.Arrays | None]:
        if calibrator.method == "temperature":  # it changes no prediction, so both stages agree
            stages = np.array([sums[f"{stage}/totals"] for stage in STAGES])
            stages[:, 0] = stages[:, 0].mean()
            sums = sums | {f"{s}/totals": own for s, own in zip(STAGES, stages, strict=True)}
        raw, calibrated = (summarise_noised(sums, stage, federation.classes) for stage in STAGES)
        return [raw, calibrated if summary.posthoc else None]

    def record_site(name: str, sums: core.Arrays) -> None:
        site = summary.sites[name]
        site.rows, (site.raw, site.calibrated) = "test", measure(sums)

    query = NoisedBins(bins=config.evaluation.bins, calibrator=calibrator)
    try:
        total = federation.sum(query, record_site)
    except core.UnansweredError as cause:
        federation.note(
            "Nothing was evaluated, because the server has no test set (data.test_source) and "
            f"{cause}."
        )
        return ()
    summary.evaluated_on, (summary.raw, summary.calibrated) = "sites", measure(total.sums)
    points = 196 * math.sqrt(total.sums["variance"]) / total.sums["rows"]
    federation.note(
        f"These metrics carry privacy noise: accuracy and mean confidence may be off by "
        f"{min(points, 100):.1f} points (95%), and a site's own by more. The ECE's interval and "
        "noise floor allow for it. Metrics by class, subgroup and risk are only in each site's own "
        "report. A test set on the server (data.test_source) gives them all, without noise."
    )
    return total.sites
