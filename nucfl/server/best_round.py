"""`training.keep = "best"`: the round with the lowest loss on the rows that fit the calibration."""

from nucfl.calibration.pool import Pool
from nucfl.core.request import Federation, UnansweredError
from nucfl.evaluation.bins import HoldoutLoss
from nucfl.protocol.records import to_record
from nucfl.runs.checkpoint import BestRound
from nucfl.server.federation import SiteFederation


def track_best_round(federation: SiteFederation) -> None:
    """Call this once the state holds a round's model, and before it is saved."""
    state, model = federation.state, federation.model
    try:
        now = _measure(federation, state.round)
        if state.best and state.best.sites != now.sites:
            # Losses on different sites' rows do not compare, so the best is measured again.
            current = model.record
            model.adopt(to_record(state.best_model))
            try:
                state.best = _measure(federation, state.best.round)
            finally:
                model.adopt(current)
    except UnansweredError as cause:
        state.note(f"Some rounds could not be considered for the best one, because {cause}.")
        return
    if not state.best or (state.best.sites == now.sites and now.loss < state.best.loss):
        state.best, state.best_model = now, state.model


def _measure(sites: SiteFederation, number: int) -> BestRound:
    federation: Federation = sites
    if holdout := sites.model.holdout:
        federation = Pool.of(*sites.model.predict(holdout), sites.note)
    total = federation.sum(HoldoutLoss())
    loss = float(total.sums["loss"] / total.sums["rows"])
    return BestRound(round=number, loss=loss, sites=sorted(total.sites))
