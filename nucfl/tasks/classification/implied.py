"""The queries that a study implies. A real site answers no others."""

from nucfl.calibration.calibrator import Samples
from nucfl.calibration.penalties import PENALTIES, PenaltyMethod
from nucfl.calibration.posthoc import possible_methods, posthoc_method
from nucfl.calibration.query import Query
from nucfl.config.sections import Config
from nucfl.evaluation.assessment import Assessment
from nucfl.evaluation.bins import EvaluationBins, HoldoutBins
from nucfl.evaluation.monitoring import EvaluationOutputs, HoldoutOutputs
from nucfl.evaluation.risk_histogram import HoldoutRisks, Risks, SubgroupRisks
from nucfl.evaluation.scores import ConformalScores
from nucfl.evaluation.selection_loss import SelectionLoss
from nucfl.tasks.classification.explanation.importance import CommonestCategories, MeanShares


def classification_queries(config: Config) -> dict[type[Query], int]:
    """`config` is the plan's, in which sites keep no test rows if the server has its own."""
    data, evaluation, posthoc = config.data, config.evaluation, config.posthoc
    times: dict[type[Query], int] = {}
    if data.test and evaluation.every:
        times[EvaluationBins] = 1
    if config.tests_at_sites or evaluation.external:
        times |= {Assessment: 1, Risks: 1, SubgroupRisks: len(evaluation.subgroups)}
    if not (data.image or data.text or config.model.backbone):
        times |= {CommonestCategories: 1, MeanShares: 1}
    if not config.trains and data.holdout:  # the model as given, beside its recalibration
        times |= {Risks: 2, HoldoutRisks: 1, SubgroupRisks: 2 * len(evaluation.subgroups)}
    if not data.holdout:
        return times | ({EvaluationOutputs: 1} if config.tests_at_sites else {})
    times |= {HoldoutOutputs: 1, ConformalScores: int(config.decision.wanted)}
    times |= dict.fromkeys(PENALTIES.get(config.calibration.loss, PenaltyMethod()).queries, 1)
    if not data.test:
        times |= {HoldoutBins: 1, HoldoutRisks: 1}
    if config.reads_selection:
        # The last round judges two models, and the best one again for each if the sites change.
        times[SelectionLoss] = 4
    if posthoc.source == "federated":
        for method in map(posthoc_method, possible_methods(config)):
            times |= dict.fromkeys(method.queries, method.most_requests or posthoc.rounds)
    elif posthoc.source == "donated" and posthoc.method != "none":
        times[Samples] = 1
    return times
