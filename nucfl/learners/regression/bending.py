"""The regression that auto fits: every number may bend, and the rows choose how far."""

import math

import numpy as np
import torch

from nucfl.calibration.metrics import Floats, Labels
from nucfl.core import Arrays
from nucfl.data.schema.schema import Schema
from nucfl.learners.regression.newton import FIRST_BEND, UNPENALISED
from nucfl.learners.regression.sums import MOST_COEFFICIENTS
from nucfl.models.regression import FAR, PIECES, Terms

_REACH, _STEPS_PER_SPREAD = 3.0, 32
_TAIL_GAIN = 0.5  # an inner piece rises from 0 to 1, and the outer two have no end
_FLAT = 1e-7  # of a deviation. A narrower range is the rounding of float32
_NUMBERS, _INDICATORS = 1, 2  # the groups of the straight lines


def find_quantiles(schema: Schema, sums: Arrays) -> dict[int, Floats]:
    """Of each encoded input that is a measurement, not a flag, and that a site has enough of."""
    return {
        place: sums["quantiles"][place] / sums["weights"][place]
        for place, column in enumerate(schema.numeric_features)
        if sums["weights"][place] and schema.moments[column].lower_code is None
    }


def place_pieces(terms: Terms, schema: Schema, sums: Arrays) -> None:
    """Scale each number by its quantiles, which a long tail does not move, and cut it at them."""
    quantiles = find_quantiles(schema, sums)
    room = MOST_COEFFICIENTS // (len(schema.classes) - 1) - 1 - len(terms.centre)
    for place, exact in quantiles.items():
        # For a normal input these ranges are 1.35 and 3.76 deviations, and the spread stays 1.
        spread = min(
            width
            for width in (3 * (exact[4] - exact[2]), (exact[6] - exact[0]) / 2, 1.0)
            if width > _FLAT
        )
        # A model's file holds these, rounded as its means are.
        spread = 2.0 ** round(math.log2(spread))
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


def group_terms(terms: Terms, schema: Schema) -> Labels:
    inputs, numbers = np.arange(len(terms.centre)), len(schema.numeric_features)
    groups = np.tile(FIRST_BEND + inputs[:, None], 1 + PIECES)
    groups[:, 0] = np.where(inputs < numbers, _NUMBERS, _INDICATORS)
    return np.insert(groups[terms.used.numpy()], 0, UNPENALISED)
