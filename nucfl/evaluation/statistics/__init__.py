"""One module a statistic. One that belongs to a single method is in that method's module."""

from nucfl.calibration.bins import EvaluationBins, HoldoutBins
from nucfl.calibration.posthoc.samples import Samples
from nucfl.calibration.query import Query
from nucfl.evaluation.statistics.assessment import Assessment
from nucfl.evaluation.statistics.loss import HoldoutLoss
from nucfl.evaluation.statistics.noised_bins import NoisedBins
from nucfl.evaluation.statistics.outputs import HoldoutOutputs
from nucfl.evaluation.statistics.risks import HoldoutRisks, Risks, SubgroupRisks
from nucfl.evaluation.statistics.scaling import ScalingSums
from nucfl.evaluation.statistics.scores import ReservedScores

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
