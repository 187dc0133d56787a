"""The kind of statistic that may leave a site under differential privacy."""

from nucfl.calibration.query import Predictions, Query
from nucfl.config.sections import Config
from nucfl.core.request import Arrays, Shapes, are_counts


class NoisedQuery(Query):
    """A sum that no one row can move far. A private run withholds every other query, and only a
    private run answers these.

    Beside its cells, the answer holds `rows`, which is public, and the `variance` of the noise on
    each cell. Both add up over sites.
    """

    is_noised = True

    def cells(self, predictions: Predictions) -> Arrays:
        """Sums over rows. The bound must hold whatever the model and the parameters are."""
        raise NotImplementedError

    def cell_shapes(self) -> Shapes:
        raise NotImplementedError

    def sensitivity(self) -> float:
        """The largest L2 norm of one row's part in all the cells."""
        raise NotImplementedError

    def portion(self, config: Config) -> float:
        """How much one answer takes of the budget for statistics of its part of the rows."""
        return 1.0

    def compute(self, predictions: Predictions) -> Arrays:
        import numpy as np

        rows = float(len(predictions.labels))
        return {**self.cells(predictions), "rows": np.array(rows), "variance": np.array(0.0)}

    def shapes(self, classes: int) -> Shapes:
        return {**self.cell_shapes(), "rows": (), "variance": ()}

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["rows"], least=1) and bool(answer["variance"] >= 0)
