"""Each penalty has one module. PyTorch is not imported until one runs."""

from nucfl.calibration.penalties.dca import DCA
from nucfl.calibration.penalties.global_dca import GlobalDCA
from nucfl.calibration.penalties.mdca import MDCA
from nucfl.calibration.penalties.method import PenaltyMethod

__all__ = ["PENALTIES", "PenaltyMethod"]

PENALTIES: dict[str, PenaltyMethod] = {"dca": DCA(), "mdca": MDCA(), "global-dca": GlobalDCA()}
