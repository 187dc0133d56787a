"""The kind of statistic that may leave a site under differential privacy."""

from collections.abc import Sequence

from nucfl.calibration.penalties.global_dca import ConfidenceGap
from nucfl.calibration.query import Predictions, Query
from nucfl.config.sections import Config
from nucfl.core.request import Arrays, Shapes, are_counts


class NoisedQuery(Query):
    """A sum that no one row can move far. Only a private run has these, and it has no others.

    Beside its cells, the answer holds `rows`, which is public, and the `variance` of the noise on
    each cell. Both add up over sites.
    """

    def cells(self, predictions: Predictions) -> Arrays:
        """Sums over rows. The bound must hold whatever the model and the parameters are."""
        raise NotImplementedError

    def cell_shapes(self) -> Shapes:
        raise NotImplementedError

    def sensitivity(self) -> float:
        raise NotImplementedError

    def portion(self, config: Config) -> float:
        """How much one answer takes of the budget for statistics of its split."""
        return 1.0

    def compute(self, predictions: Predictions) -> Arrays:
        import numpy as np

        rows = float(len(predictions.labels))
        return {**self.cells(predictions), "rows": np.array(rows), "variance": np.array(0.0)}

    def shapes(self, classes: int) -> Shapes:
        return {**self.cell_shapes(), "rows": (), "variance": ()}

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["rows"], least=1) and bool(answer["variance"] >= 0)


class NoisedGap(NoisedQuery):
    """What steers global DCA in a private run."""

    name = "noised-gap"
    wording = ConfidenceGap.wording

    def cells(self, predictions: Predictions) -> Arrays:
        return {"gap": ConfidenceGap().compute(predictions)["gap"]}

    def cell_shapes(self) -> Shapes:
        return {"gap": ()}

    def sensitivity(self) -> float:
        return 1.0

    def portion(self, config: Config) -> float:
        return 0.5 / config.rounds  # the other half is for the temperature


def noised_steering(wanted: Sequence[type[Query]]) -> list[type[NoisedQuery]]:
    """The noised forms of the queries that steer a penalty."""
    forms: dict[type[Query], type[NoisedQuery]] = {ConfidenceGap: NoisedGap}
    return [forms[query] for query in wanted]
