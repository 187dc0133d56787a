"""The limits at real sites that no approval lifts. The server checks them, and each site again."""

from nucfl.config.sections import Config
from nucfl.errors import Fault, InputError
from nucfl.strategies.algorithm import Algorithm

SMALLEST_BATCH = 5


def check_limits(config: Config, algorithm: Algorithm) -> None:
    if (size := config.training.batch_size) < SMALLEST_BATCH:
        raise InputError(
            f"training.batch_size is {size}, and a real site takes no less than {SMALLEST_BATCH}, "
            "because a step on so few rows gives them away.",
            public=Fault("past-limit", "training.batch_size"),
        )
