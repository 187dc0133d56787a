"""One module an algorithm, with both of its halves."""

from nucfl.config.plugins import look_up
from nucfl.config.sections import StrategyChoice
from nucfl.config.settings import validate
from nucfl.errors import InputError
from nucfl.strategies.algorithm import Algorithm
from nucfl.strategies.algorithms.ccvr import CCVR
from nucfl.strategies.algorithms.fedadam import FedAdam, FedYogi
from nucfl.strategies.algorithms.fedavgm import FedAvgM
from nucfl.strategies.algorithms.feddyn import FedDyn
from nucfl.strategies.algorithms.fedlc import FedLC
from nucfl.strategies.algorithms.fednova import FedNova
from nucfl.strategies.algorithms.fedprox import FedProx
from nucfl.strategies.algorithms.fedsam import FedSAM, FedSpeed
from nucfl.strategies.algorithms.population import FedCross, FedMR
from nucfl.strategies.algorithms.scaffold import Scaffold

__all__ = ["FedDyn", "FedNova", "FedProx", "Scaffold"]

# FedAvg on one site that holds everyone's rows.
CENTRALISED = ("centralised", "centralized")
ALGORITHMS: dict[str, type[Algorithm]] = {
    "fedavg": Algorithm,
    "fedprox": FedProx,
    "fednova": FedNova,
    "scaffold": Scaffold,
    "feddyn": FedDyn,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "fedsam": FedSAM,
    "fedspeed": FedSpeed,
    "fedmr": FedMR,
    "fedcross": FedCross,
    "fedlc": FedLC,
    "ccvr": CCVR,
    **dict.fromkeys(CENTRALISED, Algorithm),
}


def choose_algorithm(choice: StrategyChoice) -> Algorithm:
    kind = look_up("strategy.name", choice.name, ALGORITHMS)
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise InputError(f"strategy.name: {choice.name} must subclass nucfl.strategies.Algorithm.")
    for key in choice.own_settings.keys() - kind.model_fields.keys():
        if owners := [name for name, other in ALGORITHMS.items() if key in other.model_fields]:
            raise InputError(
                f"strategy.{key} is a key of {', '.join(owners)}, not of {choice.name}. "
                "Remove it, or change strategy.name."
            )
    return validate(kind, choice.own_settings, "strategy", StrategyChoice.model_fields)
