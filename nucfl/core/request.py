"""A request to the sites, and the federation that can be asked one.

NumPy is imported late here, so that a config can be checked at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from numpy.typing import NDArray

Arrays = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]
# The whole holdout is for "calibration", unless [decision] sets half aside as "conformal".
Split = Literal["train", "calibration", "conformal", "test"]

_MOST_ROWS = 1e12


def are_counts(values: NDArray[Any], least: int = 0) -> bool:
    return bool(((values >= least) & (values <= _MOST_ROWS) & (values % 1 == 0)).all())


def add_answers(total: Arrays | None, answer: Arrays) -> Arrays:
    return {name: total[name] + array for name, array in answer.items()} if total else answer


def add_prefix(prefix: str, arrays: Mapping[str, Any]) -> Arrays:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def select_prefix(prefix: str, arrays: Mapping[str, Any]) -> Arrays:
    start = f"{prefix}/"
    return {k.removeprefix(start): array for k, array in arrays.items() if k.startswith(start)}


@dataclass(frozen=True)
class Total:
    sums: Arrays
    sites: tuple[str, ...]  # those that are in it


class UnansweredError(Exception):
    """No site contributed. The message is a clause that says why."""


class Federation:
    """Whatever holds rows: the sites of a run, the nodes of a Flower app, or one local pool."""

    classes: int

    def each(self, query: Any) -> Iterator[tuple[str, Arrays]]:
        """Each site's own answer, in the order of their names. Only for what is not a sum."""
        raise NotImplementedError

    def sum(self, query: Any, observe: Callable[[str, Arrays], object] | None = None) -> Total:
        """The sum of the answers. `observe` is shown each one, if the server can see them."""
        sums: Arrays = {}
        sites = []
        for site, answer in self.each(query):
            sums = add_answers(sums, answer)
            sites.append(site)
            if observe:
                observe(site, answer)
        if not sites:
            raise UnansweredError(self.explain_silence(query))
        return Total(sums, tuple(sites))

    def explain_silence(self, query: Any) -> str:
        return "there are no held-out rows for it"

    def note(self, sentence: str) -> None:
        """Tell the user now, and the report's reader later."""
        raise NotImplementedError
