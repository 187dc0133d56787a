"""One module a statistic. One that belongs to a single method is in that method's module."""

from nucfl.calibration.query import Query
from nucfl.calibration.statistics.assessment import Assessment
from nucfl.calibration.statistics.bins import EvaluationBins, HoldoutBins
from nucfl.calibration.statistics.loss import HoldoutLoss
from nucfl.calibration.statistics.noised_bins import NoisedBins
from nucfl.calibration.statistics.outputs import HoldoutOutputs
from nucfl.calibration.statistics.risks import HoldoutRisks, Risks, SubgroupRisks
from nucfl.calibration.statistics.samples import Samples
from nucfl.calibration.statistics.scaling import ScalingSums
from nucfl.calibration.statistics.scores import ReservedScores

STATISTICS: tuple[type[Query], ...] = (
    EvaluationBins,
    HoldoutBins,
    HoldoutLoss,
    Assessment,
    ReservedScores,
    Risks,
    HoldoutRisks,
    SubgroupRisks,
    HoldoutOutputs,
    Samples,
    ScalingSums,
    NoisedBins,
)
