"""From a run's epsilon and delta to the noise on each thing that a site sends.

A site's rows fall into disjoint splits, and a row is touched only by what reads its split. So each
split has the whole budget. Within a split, releases compose by Opacus's Renyi accountant, which
covers both DP-SGD and the statistics' discrete Gaussian (rho-zCDP).

With data.group, read "person" for "row". Each split's size is then noised too. The rest of the
accounting depends on that count, so its pure epsilon is simply taken off first.
"""

import math
import warnings
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from nucfl.calibration.metrics import Floats
from nucfl.config.sections import Config
from nucfl.core import Split

# Of the training rows' budget, in zCDP, for the sums that scale the inputs.
SCALING_PORTION = 0.03
# Of a split's epsilon, for its count of people. Training needs only a rough one, but metrics are
# divided by theirs.
_TRAINING_COUNT_PORTION, _HELD_OUT_COUNT_PORTION = 0.05, 0.15
# Whole orders are quick to compute. The fractional ones matter only for a large epsilon.
ORDERS = [
    *(tenths / 10 for tenths in range(12, 60, 2)),
    *range(6, 33),
    *(round(32 * 2 ** (step / 4)) for step in range(1, 21)),
]


@dataclass(frozen=True)
class Schedule:
    """DP-SGD's sampling at one site, fixed before the run."""

    rate: float  # the chance that a step takes a given row
    expected_rows: int  # in a batch
    steps_per_epoch: int
    steps: int  # in the whole run, were the site to train in every round

    @classmethod
    def of(cls, rows: int, batch_size: int, epochs: int, rounds: int) -> "Schedule":
        per_epoch = math.ceil(rows / batch_size)
        expected = min(batch_size, rows)
        return cls(expected / rows, expected, per_epoch, per_epoch * epochs * rounds)


def default_delta(rows: int) -> float:
    return min(1e-5, 1 / (10 * max(1, rows)))


def protects_people(config: Config) -> bool:
    return bool(config.privacy.epsilon and config.data.named_group)


def count_epsilon(config: Config, split: Split) -> float:
    """What a split's noised count of people costs. Counts of ungrouped rows are public."""
    portion = _TRAINING_COUNT_PORTION if split == "train" else _HELD_OUT_COUNT_PORTION
    return portion * (config.privacy.epsilon or 0) if config.data.named_group else 0.0


def count_variance(config: Config, split: Split) -> float:
    """At most that of the noise on the count."""
    return 2 / epsilon**2 if (epsilon := count_epsilon(config, split)) else 0.0


def _epsilon(divergences: Floats, delta: float) -> float:
    from nucfl.privacy.dp.opacus_parts import get_privacy_spent

    with warnings.catch_warnings():
        # At either end of the orders the bound is loose, but still a bound.
        warnings.filterwarnings("ignore", "Optimal order is the")
        return float(get_privacy_spent(orders=ORDERS, rdp=divergences, delta=delta)[0])


def training_epsilon(schedule: Schedule, multiplier: float, rho: float, delta: float) -> float:
    """The cost of DP-SGD, together with statistics of the same rows that cost `rho`."""
    from nucfl.privacy.dp.opacus_parts import compute_rdp

    divergences = compute_rdp(
        q=schedule.rate, noise_multiplier=multiplier, steps=schedule.steps, orders=ORDERS
    )
    return _epsilon(divergences + rho * np.array(ORDERS), delta)


@lru_cache
def affordable_rho(epsilon: float, delta: float) -> float:
    """The most zCDP that stays within (epsilon, delta)."""
    from scipy.optimize import brentq

    def excess(log_rho: float) -> float:
        return _epsilon(math.exp(log_rho) * np.array(ORDERS), delta) - epsilon

    return math.exp(brentq(excess, -40, 20, xtol=1e-9) - 1e-8)


@lru_cache(maxsize=1024)
def noise_multiplier(schedule: Schedule, epsilon: float, delta: float, rho: float) -> float:
    """The least noise, as a multiple of the clipping norm, that keeps training within budget."""
    from scipy.optimize import brentq

    def excess(log_multiplier: float) -> float:
        cost = training_epsilon(schedule, math.exp(log_multiplier), rho, delta)
        return math.log(max(cost, 1e-12) / epsilon)

    # Sampling only lowers the cost, so the noise for steps on all rows is always enough.
    enough = math.log(schedule.steps / (2 * (affordable_rho(epsilon, delta) - rho))) / 2
    return math.exp(brentq(excess, -4, enough + 0.01, xtol=1e-4) + 2e-4)


@dataclass(frozen=True)
class SiteBudget:
    """A run's budget at one site. It follows from public facts, so the server works it out too."""

    training_epsilon: float  # these two are what the counts leave
    held_out_epsilon: float
    delta: float
    clip: float
    schedule: Schedule

    @classmethod
    def of(cls, config: Config, training_rows: int) -> "SiteBudget":
        privacy, training, rows = config.privacy, config.training, max(1, training_rows)
        assert privacy.epsilon is not None
        schedule = Schedule.of(rows, training.batch_size, training.epochs, config.rounds)
        return cls(
            privacy.epsilon - count_epsilon(config, "train"),
            privacy.epsilon - count_epsilon(config, "test"),
            privacy.delta or default_delta(rows),
            privacy.clip,
            schedule,
        )

    def rho(self, split: Split) -> float:
        """What all the statistics of one split may cost together."""
        if split == "train":
            return SCALING_PORTION * affordable_rho(self.training_epsilon, self.delta)
        return affordable_rho(self.held_out_epsilon, self.delta)

    @property
    def multiplier(self) -> float:
        return noise_multiplier(self.schedule, self.training_epsilon, self.delta, self.rho("train"))

    @property
    def step_noise(self) -> float:
        """The deviation of the noise on each entry of a step's mean gradient."""
        return self.multiplier * self.clip / self.schedule.expected_rows
