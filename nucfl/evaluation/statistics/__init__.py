"""One module a statistic. One that belongs to a single method is in that method's module."""

from nucfl.calibration.posthoc.samples import Samples
from nucfl.calibration.query import Query
from nucfl.evaluation.bins import EvaluationBins, HoldoutBins, HoldoutLoss
from nucfl.evaluation.clinical.queries import HoldoutRisks, Risks, SubgroupRisks
from nucfl.evaluation.drift import HoldoutOutputs
from nucfl.evaluation.evaluator import Assessment
from nucfl.evaluation.statistics.noised_bins import NoisedBins
from nucfl.evaluation.statistics.scaling import ScalingSums
from nucfl.evaluation.thresholds import ConformalScores

STATISTICS: tuple[type[Query], ...] = (
    EvaluationBins,
    HoldoutBins,
    HoldoutLoss,
    Assessment,
    ConformalScores,
    Risks,
    HoldoutRisks,
    SubgroupRisks,
    HoldoutOutputs,
    Samples,
    ScalingSums,
    NoisedBins,
)
