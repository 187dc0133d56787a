"""The server's part in a private run. The sites enforce the privacy; this gets the best from it."""

import math

import numpy as np

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.penalties import PENALTIES, PenaltyMethod
from nucfl.calibration.posthoc.method import Fit
from nucfl.calibration.posthoc.noised_temperature import fit_noised_temperature
from nucfl.config.sections import Config
from nucfl.core.request import Arrays, UnansweredError
from nucfl.data.private_schema import scaled_schema, scaling_query
from nucfl.evaluation.statistics.noised_bins import STAGES, NoisedBins, summarise_noised
from nucfl.evaluation.thresholds import Thresholds
from nucfl.privacy.accounting import SiteBudget
from nucfl.privacy.noise import noise_deviation
from nucfl.runs.checkpoint import ServerState
from nucfl.runs.records import Summary
from nucfl.server.external import ExternalSites
from nucfl.server.federation import SiteFederation
from nucfl.server.model import ServerModel
from nucfl.server.protection import Protection
from nucfl.strategies.private_rules import check_private_model, refusal

# A steered penalty's factor moves by 0.4 for each point of the gap, so more noise would drive it.
_MOST_STEERING_NOISE = 0.01


class Private(Protection):
    def check(self, model: ServerModel, state: ServerState) -> None:
        """So far the run has cost the sites nothing."""
        check_private_model(self.config.model.name, model.network, model.schema.encoded_shape)
        _check_steering(self.config, state)

    def prepare(self, federation: SiteFederation) -> None:
        sites = federation.state.sites
        federation.step_noise = lambda site: (
            SiteBudget.of(self.config, sites[site].examples).step_noise
        )
        _scale_inputs(federation)

    def fit_from_sites(self, federation: SiteFederation) -> Fit:
        return fit_noised_temperature(federation, self.config)

    def evaluate(
        self,
        summary: Summary,
        federation: SiteFederation,
        external: ExternalSites,
        calibrator: Calibrator,
        thresholds: Thresholds,
    ) -> tuple[str, ...]:
        if federation.model.test:
            return super().evaluate(summary, federation, external, calibrator, thresholds)
        return _evaluate_noised(summary, federation, self.config, calibrator)


def _check_steering(config: Config, state: ServerState) -> None:
    data, loss = config.data, config.calibration.loss
    sizes = [site.examples for site in state.sites.values() if site.share != "none"]
    for query in (kind() for kind in PENALTIES.get(loss, PenaltyMethod()).noised_queries):
        rhos = [query.portion(config) * SiteBudget.of(config, n).rho(query.split) for n in sizes]
        noise = math.hypot(*(noise_deviation(query.sensitivity(), 1, rho) for rho in rhos))
        trained = 1 - data.holdout - (0 if state.server_evaluates else data.test)
        rows = sum(sizes) * data.holdout / trained / (2 if config.decision.wanted else 1)
        noise /= rows * math.sqrt(config.strategy.fraction)
        if noise > _MOST_STEERING_NOISE and not state.round:
            reason = (
                f"on about {rows:,.0f} held-out rows, noise would move the gap that steers it by "
                f"{100 * noise:.1f} points, and it can stand {100 * _MOST_STEERING_NOISE:g}"
            )
            instead = 'Use "none", or raise data.holdout or privacy.epsilon, or lower rounds'
            raise refusal("calibration.loss", loss, reason, instead)


def _scale_inputs(federation: SiteFederation) -> None:
    """Before round 1: replace the scaling by public bounds with one from noised sums."""
    model, state = federation.model, federation.state
    if state.is_scaled or not (query := scaling_query(model.schema)):
        return
    try:
        state.data_schema = scaled_schema(model.schema, federation.sum(query).sums)
    except UnansweredError as cause:
        federation.note(f"The inputs are scaled by their bounds alone, because {cause}.")
    else:
        model.use_schema(state.data_schema)
        federation.roster.update_plan()
    state.is_scaled = True


def _evaluate_noised(
    summary: Summary, federation: SiteFederation, config: Config, calibrator: Calibrator
) -> tuple[str, ...]:
    def measure(sums: Arrays) -> list[Arrays | None]:
        if calibrator.method == "temperature":  # it changes no prediction, so both stages agree
            stages = np.array([sums[f"{stage}/totals"] for stage in STAGES])
            stages[:, 0] = stages[:, 0].mean()
            sums = sums | {f"{s}/totals": own for s, own in zip(STAGES, stages, strict=True)}
        raw, calibrated = (summarise_noised(sums, stage, federation.classes) for stage in STAGES)
        return [raw, calibrated if summary.posthoc else None]

    def record_site(name: str, sums: Arrays) -> None:
        site = summary.sites[name]
        site.rows, (site.raw, site.calibrated) = "test", measure(sums)

    query = NoisedBins(bins=config.evaluation.bins, calibrator=calibrator)
    try:
        total = federation.sum(query, record_site)
    except UnansweredError:
        federation.note(
            "Nothing was evaluated: the server has no test set, and no site sent sums over test "
            "rows. Set data.test_source, or data.test and the sites' share."
        )
        return ()
    summary.evaluated_on, (summary.raw, summary.calibrated) = "sites", measure(total.sums)
    points = 196 * math.sqrt(total.sums["variance"]) / total.sums["rows"]
    federation.note(
        f"These figures carry privacy noise: accuracy and mean confidence may be off by "
        f"{min(points, 100):.1f} points (95%), and a site's own by more. The ECE's interval and "
        "noise floor allow for it. Figures by class, subgroup and risk are only in each site's own "
        "report. A test set on the server (data.test_source) gives them all, without noise."
    )
    return total.sites
