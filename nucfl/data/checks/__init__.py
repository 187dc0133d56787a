"""The checks on a source that has been read.

A check is a function of a `ParsedSource` that yields findings. To add one, write it and list it in
`CHECKS`. The checks that compare sites or a test set are in `comparison` and `repeats`, and they
return the same findings.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from nucfl.data.checks import identifiers, repeats, values
from nucfl.data.checks.source import ParsedSource
from nucfl.data.dataset import Dataset
from nucfl.data.findings import Finding, raise_stops

Check = Callable[[ParsedSource], Iterable[Finding]]

CHECKS: list[Check] = [
    values.check_garbled_text,
    values.check_header,
    identifiers.check_label_names,
    values.check_labels,
    identifiers.check_categories,
    identifiers.check_numbers,
    identifiers.check_subgroups,
    identifiers.check_owner_allows,
    values.check_ignored_exist,
    repeats.check_groups_found,
    repeats.check_ungrouped_ids,
    values.check_array_scales,
    values.check_scan_contrast,
    identifiers.check_class_names,
    # Checks that use `ParsedSource.finished` come last, so that every stop above is listed.
    repeats.check_duplicates,
]
# A server's test set is not split, and nothing of it is sent, so most checks do not concern it.
TEST_SET_CHECKS: list[Check] = [values.check_garbled_text, values.check_labels]


def run_checks(source: ParsedSource, checks: Iterable[Check]) -> Dataset:
    """The finished rows with their mends and notes, or one InputError that lists the stops."""
    for check in checks:
        source.findings.extend(list(check(source)))
    raise_stops(source.findings, source.dataset.origin, source.options)
    return replace(source.finished, findings=(*source.findings, *source.finished.findings))
