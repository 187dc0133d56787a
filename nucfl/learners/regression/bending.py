"""The regression that auto fits: every number may bend, and the rows choose how far."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from nucfl.calibration.metrics import Floats
from nucfl.core import Arrays, Request
from nucfl.data.schema.encoder import list_encoded_inputs
from nucfl.data.schema.schema import Schema
from nucfl.learners.regression.learner import Newton
from nucfl.learners.regression.newton import INDICATOR, INTERCEPT, NUMBER, PIECE, Problem
from nucfl.learners.regression.sums import most_coefficients
from nucfl.models.regression import FAR, PIECES, Terms
from nucfl.server.run import Run
from nucfl.tasks import task_of

_REACH, _STEPS_PER_SPREAD = 3.0, 32
_TAIL_GAIN = 0.5  # an inner piece rises from 0 to 1, and the outer two have no end
_FLAT = 1e-7  # of a deviation. A narrower range is the rounding of float32


def find_quantiles(schema: Schema, sums: Arrays) -> dict[int, Floats]:
    """Of each encoded input that is a measurement, not a flag, and that a site has enough of."""
    return {
        place: sums["quantiles"][place] / sums["weights"][place]
        for place, column in enumerate(schema.numeric_features)
        if sums["weights"][place] and schema.moments[column].lower_code is None
    }


def measure_spread(quantiles: Floats) -> float:
    """In deviations, as a power of two. It is 1 unless a long tail has inflated the deviation."""
    widths = 3 * (quantiles[4] - quantiles[2]), (quantiles[6] - quantiles[0]) / 2, 1.0
    return 2.0 ** round(math.log2(min(width for width in widths if width > _FLAT)))


class BendingRegression(Newton):
    def needs(self, run: Run) -> Mapping[str, Sequence[type[Request]]]:
        return {}  # auto chose it because it can serve

    def place_terms(self, terms: Terms, schema: Schema, first: Arrays) -> None:
        """Scale each number by its quantiles, which a long tail does not move, and cut it there."""
        quantiles = find_quantiles(schema, first)
        most = most_coefficients(len(task_of(schema).risks))
        room = most // (len(schema.classes) - 1) - 1 - len(terms.centre)
        for place, exact in quantiles.items():
            spread = measure_spread(exact)
            # A model's file holds these, rounded as its means are.
            own = np.round(exact / spread * _STEPS_PER_SPREAD) * spread / _STEPS_PER_SPREAD
            terms.centre[place], terms.spread[place], terms.reach[place] = own[3], spread, _REACH
            if PIECES * len(quantiles) > room:
                continue
            knots = terms.tame(terms.centre.new_tensor(own[:, None]))[:, place].cpu()
            widths = knots.diff()
            terms.starts[place] = torch.cat([torch.tensor([-FAR]), knots])
            terms.ends[place] = torch.cat([knots, torch.tensor([FAR])])
            terms.gains[place] = _TAIL_GAIN
            terms.gains[place, 1:-1] = torch.where(widths > 1e-3, 1 / widths, 0.0)

    def pose(self, terms: Terms, schema: Schema, first: Arrays) -> Problem:
        """A group is one column's line, its indicators or its pieces."""
        inputs, used = list_encoded_inputs(schema), terms.used.cpu().numpy()
        kinds = np.full(used.shape, PIECE)
        kinds[:, 0] = [NUMBER if own.kind == "number" else INDICATOR for own in inputs]
        groups = kinds + (PIECE + 1) * np.array([[own.place] for own in inputs])
        return Problem(
            coding=np.eye(1 + used.sum()),
            kinds=np.insert(kinds[used], 0, INTERCEPT),
            groups=np.insert(groups[used], 0, INTERCEPT),
            spreads=np.ones(1 + used.sum()),
            penalty=None,
            counts=first["classes"],
            people=first["people"],
        )
