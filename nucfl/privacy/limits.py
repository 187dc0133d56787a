"""The limits at real sites that no approval lifts. The server checks them, and each site again.

Past any of them, an update can be one patient's row. `benchmarks/limits.py` measures that.
"""

from nucfl.calibration.objective import loss_settings
from nucfl.config.sections import Config
from nucfl.errors import Fault, InputError
from nucfl.strategies.algorithm import Algorithm

SMALLEST_BATCH = 5
HIGHEST_RATE = 0.3
# The share of the earlier steps that one step may undo. AdamW divides a pull by the gradients'
# size, which makes it some ten times as strong.
MOST_FORGOTTEN = 0.1
_ADAMW_GAIN = 10
# Beyond this, the focal loss shifts a batch's weight onto its one hardest row.
HIGHEST_GAMMA = 5
# These treat a row differently past a threshold, so two studies could differ by that one row.
_SWITCHING_LOSSES = ("mbls", "flsd")
# A mean training loss above this shows steps that grew until the last ones outweighed the rest.
HIGHEST_LOSS = 20.0


def check_limits(config: Config, algorithm: Algorithm) -> None:
    training = config.training
    if (size := training.batch_size) < SMALLEST_BATCH:
        limit = f"no less than {SMALLEST_BATCH}, because a step on so few rows gives them away"
        raise _refuse("training.batch_size", f"is {size}", limit)
    # Clipped steps cannot overshoot.
    if (rate := training.highest_rate) > HIGHEST_RATE and not config.privacy.epsilon:
        limit = f"no more than {HIGHEST_RATE}, because steps that overshoot give single rows away"
        raise _refuse("training.lr", f"is {rate:g}", limit)
    check_forgetting(config, algorithm, relative_size=1.0)
    gamma = loss_settings(config.calibration).get("gamma")
    if isinstance(gamma, int | float) and gamma > HIGHEST_GAMMA:
        limit = f"no more than {HIGHEST_GAMMA}, because a step would then be about one row"
        raise _refuse("calibration.gamma", f"is {gamma:g}", limit)
    if (loss := config.calibration.loss) in _SWITCHING_LOSSES and not config.privacy.epsilon:
        limit = "it only in a private run, because its threshold can single out one row"
        raise _refuse("calibration.loss", f"is {loss}", limit)


def check_forgetting(config: Config, algorithm: Algorithm, relative_size: float) -> None:
    """Weight decay and an algorithm's pull both shrink what the earlier steps have added."""
    training, pull = config.training, algorithm.pull(relative_size)
    pull *= _ADAMW_GAIN if training.optimizer == "adamw" else 1
    # The margin lets round settings reach the limit, with the default decay on top.
    if (share := training.highest_rate * (training.weight_decay + pull)) > 1.01 * MOST_FORGOTTEN:
        key = "training.weight_decay" if training.weight_decay >= pull else "strategy"
        problem = f"and training.lr make each step undo {share:.2g} of the earlier ones"
        limit = f"no more than {MOST_FORGOTTEN}, because an update would hold only its last rows"
        raise _refuse(key, problem, limit)


def _refuse(key: str, problem: str, limit: str) -> InputError:
    subject = "The settings in [strategy]" if key == "strategy" else key
    return InputError(
        f"{subject} {problem}, and a real site takes {limit}.", public=Fault("past-limit", key)
    )
