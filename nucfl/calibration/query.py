"""A federated statistic, and the federation that can be asked for one.

NumPy is imported late here, so that a config can be checked at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from nucfl.config.data import SHARES, Share
from nucfl.config.sections import Config
from nucfl.config.settings import Settings

if TYPE_CHECKING:
    from nucfl.calibration.metrics import Floats, Labels

Arrays = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]
# The holdout is all "fit", unless [decision] keeps half of it "reserved" for the thresholds.
Part = Literal["train", "fit", "reserved", "test"]
_MOST_ROWS, _LARGEST_SUM = 1e12, 1e100


class Predictions(Protocol):
    """The model's outputs on one part of a site's rows."""

    @property
    def labels(self) -> Labels: ...

    @property
    def logits(self) -> Floats: ...

    @property
    def groups(self) -> Labels | None:
        """Each row's id under data.group."""

    @property
    def side_columns(self) -> Mapping[str, Any]:
        """Each row's value, as text, in the columns of evaluation.subgroups."""

    def features(self) -> Floats:
        """The inputs of the model's last layer."""

    def inputs(self) -> Iterator[Floats]:
        """The model's own inputs, some rows at a time."""


class Query(Settings):
    """Its fields are its parameters. Its answer is named float64 arrays that add up over sites."""

    name: ClassVar[str]
    wording: ClassVar[str]  # for the site's log
    part: ClassVar[Part] = "fit"
    share: ClassVar[Share] = "statistics"  # the least policy that allows it
    is_noised: ClassVar[bool] = False  # see NoisedQuery

    def compute(self, predictions: Predictions) -> Arrays:
        raise NotImplementedError

    def shapes(self, classes: int) -> Shapes:
        raise NotImplementedError

    def is_possible(self, answer: Arrays) -> bool:
        """Whether any rows could give this answer, which is known to have the right shapes."""
        return True

    def suppress(self, answer: Arrays, min_rows: int) -> Arrays | None:
        """The answer without any group of under `min_rows` rows, or None to withhold it all."""
        return answer

    def check(self, answer: Arrays, classes: int) -> None:
        """ValueError, with the reason, if a site's answer cannot be used."""
        if {name: array.shape for name, array in answer.items()} != self.shapes(classes):
            raise ValueError("its answer has the wrong shape")
        in_range = (
            a.dtype == "float64" and (abs(a) <= _LARGEST_SUM).all() for a in answer.values()
        )
        if not (all(in_range) and self.is_possible(answer)):
            raise ValueError("its answer holds impossible values")

    @classmethod
    def suits(cls, config: Config) -> bool:
        """A private run has only noised queries, and any other run has none."""
        return cls.is_noised == bool(config.privacy.epsilon)

    @classmethod
    def allowed_by(cls, share: Share) -> bool:
        return SHARES.index(share) >= SHARES.index(cls.share)


def are_counts(values: Floats, least: int = 0) -> bool:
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

    def each(self, query: Query) -> Iterator[tuple[str, Arrays]]:
        """Each site's own answer, in the order of their names. Only for what is not a sum."""
        raise NotImplementedError

    def sum(self, query: Query, observe: Callable[[str, Arrays], object] | None = None) -> Total:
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

    def explain_silence(self, query: Query) -> str:
        return "there are no held-out rows for it"

    def note(self, sentence: str) -> None:
        """Tell the user now, and the report's reader later."""
        raise NotImplementedError
