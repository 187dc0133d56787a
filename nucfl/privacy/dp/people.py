"""With data.group: a split that the server cannot aim, and its sizes with noise.

Both follow from a secret of the site's and the run's name, so a restart or a resume repeats them.
"""

import math
from dataclasses import replace

import numpy as np

from nucfl.client.rows import SiteRows
from nucfl.config.sections import Config
from nucfl.core import Split
from nucfl.data.dataset import Dataset
from nucfl.data.splits import SiteData
from nucfl.privacy.dp.accounting import count_epsilon
from nucfl.runtime.seeds import derive_rng, derive_seed


def split_people(rows: Dataset, config: Config, secret: int) -> SiteData:
    """A person's side depends on nobody else, and any split may be empty.

    People get new ids, so the halves of the holdout are secret too. Rows come in random order, so
    a person's first one is a fair draw.
    """
    assert rows.groups is not None
    people, index = np.unique_inverse(rows.groups)
    ids = np.array([derive_seed(secret, "person", each) for each in people.tolist()], np.int64)
    order = derive_rng(secret, "order").permutation(len(rows))
    rows, lots = replace(rows, groups=ids[index]), (ids[index][order] >> 10) / 2**53
    is_held, is_tested = lots < config.data.holdout, lots >= 1 - config.data.test
    sides = ~(is_held | is_tested), is_held, is_tested & ~is_held
    return SiteData(*(rows.take(order[side]) for side in sides))


def count_people(rows: SiteRows, secret: int) -> dict[Split, int]:
    """Each split's people, plus discrete Laplace noise. One that the study leaves empty has 0."""
    config, counts = rows.plan.config, dict.fromkeys(rows.splits, 0)
    shares: dict[Split, float] = {"calibration": config.data.holdout, "test": config.data.test}
    for split in ("train", *(split for split, share in shares.items() if share)):
        groups, chance = rows.splits[split].groups, -math.expm1(-count_epsilon(config, split))
        assert groups is not None
        up, down = derive_rng(secret, "count", split).geometric(chance, 2).tolist()
        counts[split] = max(1, len(np.unique(groups)) + up - down)
    return counts
