"""The few rows that a site may donate. They are not a sum, so the server asks with `each`."""

import numpy as np

from nucfl.calibration.query import Pool, Predictions, Query
from nucfl.core import Arrays, Federation, Shapes, UnansweredError, are_counts

DONATED_ROWS = 5


class Samples(Query):
    """The answer is padded with zeros beyond `rows`, so that it always has one shape."""

    name = "samples"
    wording = f"logits and labels of up to {DONATED_ROWS} holdout rows"
    share = "samples"

    def compute(self, predictions: Predictions) -> Arrays:
        rows = min(DONATED_ROWS, len(predictions.labels))
        table = np.column_stack([predictions.labels[:rows], predictions.logits[:rows]])
        padded = np.pad(table, ((0, DONATED_ROWS - rows), (0, 0)))
        return {"rows": np.array(float(rows)), "labels": padded[:, 0], "logits": padded[:, 1:]}

    def shapes(self, classes: int) -> Shapes:
        return {"rows": (), "labels": (DONATED_ROWS,), "logits": (DONATED_ROWS, classes)}

    def is_possible(self, answer: Arrays) -> bool:
        known = np.isin(answer["labels"], np.arange(answer["logits"].shape[1])).all()
        return are_counts(answer["rows"], least=1) and bool(known)

    def suppress(self, answer: Arrays, min_rows: int) -> Arrays | None:
        return answer if min_rows <= 1 else None  # each sample is one row


def pool_donations(federation: Federation) -> tuple[Pool, tuple[str, ...]]:
    """The donated rows, and their donors."""
    if not (answers := dict(federation.each(Samples()))):
        raise UnansweredError(federation.explain_silence(Samples()))
    logits, labels = (
        np.concatenate([answer[name][: int(answer["rows"])] for answer in answers.values()])
        for name in ("logits", "labels")
    )
    return Pool.of(logits, labels.astype(np.int64), federation.note), tuple(answers)
