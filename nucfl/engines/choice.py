"""Whether a simulation is over before Ray's workers would have repaid their start."""

import math
from collections.abc import Collection

from nucfl.config.sections import Config
from nucfl.data.dataset import Dataset

# A step of the MLP on up to this many values takes about a millisecond, and Ray starts in ten
# seconds or so.
_VALUES_PER_STEP = 50_000
_MOST_STEPS = 10_000
_STEPS_PER_MESSAGE = 2


def is_small(config: Config, sites: Collection[Dataset]) -> bool:
    """Only the built-in dense models count, since the cost of any other is unknown."""
    if config.model.name not in ("linear", "mlp") or config.model.finetune:
        return False
    training, steps = config.training, 0.0
    for rows in sites:
        batches = max(len(rows) / training.batch_size, math.prod(rows.x.shape) / _VALUES_PER_STEP)
        steps += training.epochs * math.ceil(batches) + _STEPS_PER_MESSAGE
    return steps * config.strategy.fraction * config.rounds <= _MOST_STEPS
