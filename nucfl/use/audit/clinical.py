"""An audit's metrics by class and of risk, as a run gives them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.calibration.metrics import Floats, Labels
from nucfl.data.schema.names import find_class, in_order
from nucfl.errors import InputError
from nucfl.evaluation.classes import compare_with_base_rate, describe_classes, sum_by_class
from nucfl.evaluation.clinical.histogram import sum_risks
from nucfl.evaluation.clinical.metrics import (
    ClinicalMetrics,
    measure_overall_risks,
    measure_site_risks,
    measure_subgroups,
)

Columns = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class RiskOptions:
    """The positive class, and the columns or arrays that say more about each row."""

    positive: str | None = None
    subgroups: Sequence[str] = ()
    site: str | None = None
    group: str | None = None

    @property
    def columns(self) -> list[str]:
        return list(filter(None, [*self.subgroups, self.site, self.group]))

    def find_groups(self, columns: Columns) -> Labels | None:
        return np.unique_inverse(columns[self.group]).inverse_indices if self.group else None


def measure_classes(
    probs: Floats, labels: Labels, classes: Sequence[str], columns: Columns, options: RiskOptions
) -> dict[str, Any]:
    """The keys of audit.json that summary.json has too."""
    nothing, groups = np.zeros(len(labels), bool), options.find_groups(columns)
    sums = sum_by_class(probs.argmax(1), labels, nothing, nothing, len(classes), groups)
    clinical = None
    if options.positive or len(classes) == 2:
        clinical = _measure_risks(probs, labels, classes, columns, options).model_dump()
    elif options.subgroups or options.site:
        raise InputError("Metrics by subgroup or site are of one class's risk. Give --positive.")
    return {
        "by_class": [each.model_dump() for each in describe_classes(sums, classes, False, False)],
        "base_rate": compare_with_base_rate(sums, classes).model_dump(),
        "clinical": clinical,
    }


def _measure_risks(
    probs: Floats, labels: Labels, classes: Sequence[str], columns: Columns, options: RiskOptions
) -> ClinicalMetrics:
    positive = find_class(options.positive, classes, "--positive") if options.positive else 1
    risks, events, groups = probs[:, positive], labels == positive, options.find_groups(columns)

    def sum_by_level(column: str) -> dict[str, dict[str, Floats]]:
        values = columns[column]
        masks = ((level, values == level) for level in in_order(np.unique(values).tolist()))
        return {
            level: sum_risks(risks[rows], events[rows], None if groups is None else groups[rows])
            for level, rows in masks
        }

    named = options.positive is not None
    clinical = measure_overall_risks(sum_risks(risks, events, groups), classes[positive], named)
    clinical.subgroups = {name: measure_subgroups(sum_by_level(name)) for name in options.subgroups}
    if options.site:
        by_site = sum_by_level(options.site)
        clinical.sites = {name: measure_site_risks(sums) for name, sums in by_site.items()}
    return clinical
