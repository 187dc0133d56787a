"""Every exchange with the sites is a request, which declares what it reads and what leaves.

NumPy is imported late here, so that a config can be checked at once.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from nucfl.config.data import SHARES, Share
from nucfl.config.sections import Config
from nucfl.config.settings import Settings

if TYPE_CHECKING:
    from numpy.typing import NDArray

Arrays = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]
# The whole holdout is for "calibration", unless [decision] sets half aside as "conformal".
# Either way, "selection" is the half that is never set aside.
Split = Literal["train", "calibration", "conformal", "test", "selection"]
Reads = Split | Literal["all"]  # or every row that the study uses
# How a request meets a site's floor. Its sums are each over the "whole" split; or it keeps its own
# "cells" to `Predictions.floor`; or the floor is "waived" by the policy that allows the request.
Floored = Literal["whole", "cells", "waived"]

FEWEST_PUBLISHED = 10  # people behind any figure in a run's folder, where the sites have a floor
_MOST_ROWS, _LARGEST_SUM = 1e12, 1e100


@dataclass(frozen=True)
class Detail:
    """A single value that a site may send beside its answer."""

    wording: str
    share: Share = "none"  # the least policy that allows it
    is_public: bool = False  # it follows from the plan and the row count, so it needs no noise


@dataclass(frozen=True)
class Disclosure:
    """What one request takes out of a site.

    The gate sends nothing else. The site's log, `nucfl check` and the privacy statement are all
    written from it.
    """

    wording: str
    details: Mapping[str, Detail] = field(default_factory=dict)
    protections: tuple[str, ...] = ()  # such as "noised", in the order in which they are applied
    withheld: str = ""  # the reason, if nothing leaves at all
    details_skip: tuple[str, ...] = ()  # the protections that its details do not pass

    def keep_details(self, is_kept: Callable[[str, Detail], bool]) -> Self:
        return replace(self, details={k: d for k, d in self.details.items() if is_kept(k, d)})

    def withhold(self, reason: str) -> Self:
        return replace(self, withheld=self.withheld or reason)

    def __str__(self) -> str:
        protections = f", {' and '.join(self.protections)}" if self.protections else ""
        details = ", ".join(detail.wording for detail in self.details.values())
        skipped = "".join(f"(not {name}) " for name in self.details_skip)
        return self.wording + protections + (f", with {skipped}{details}" if details else "")


class Request(Settings):
    """Its fields are its parameters. Its answer is named float64 arrays that add up over sites."""

    name: ClassVar[str]
    wording: ClassVar[str]  # what leaves, as it stands in a sentence
    split: ClassVar[Reads | None] = None  # the rows that it reads; None if it is not a sum
    share: ClassVar[Share] = "statistics"  # the least policy that allows it
    details: ClassVar[Mapping[str, Detail]] = {}
    # An update or a gradient can give rows away, so real sites mask it by default.
    is_update: ClassVar[bool] = False
    has_one_cohort: ClassVar[bool] = False  # a run's sums of it are all over the same sites
    # Masked sums with the same subject must cover the same sites, but none waits for a site.
    subject: ClassVar[str] = ""
    # It leaves only "alone", for the server to read, or only "pooled" in a masked sum.
    sent: ClassVar[Literal["alone", "pooled"] | None] = None
    most_answers: ClassVar[int | None] = None  # that a run needs, where no config changes that
    is_per_round: ClassVar[bool] = False  # it steers training, so it is asked of each round's model
    floored: ClassVar[Floored | None] = "whole"  # with None, a site that has a floor withholds it

    @classmethod
    def disclose(cls, config: Config) -> Disclosure:
        """What would leave a site that had no protection."""
        return Disclosure(cls.wording, cls.details)

    def check_parameters(self, classes: int, inputs: int) -> None:
        """Raise ValueError if they do not suit the model. A site asks before it reads a row."""

    def shapes(self, classes: int) -> Shapes:
        raise NotImplementedError

    def sensitivity(self) -> float | None:
        """The largest L2 norm of one row's part in the answer, or None if nothing bounds it."""
        return None

    def count_people(self, total: Arrays) -> float | None:
        """The people behind a total, if what is made of it is published."""
        return None

    def is_possible(self, answer: Arrays) -> bool:
        """Whether any rows could give this answer, which is known to have the right shapes."""
        return True

    def check(self, answer: Arrays, classes: int) -> None:
        """Raise ValueError, with the reason, if a site's answer cannot be used."""
        if {name: array.shape for name, array in answer.items()} != self.shapes(classes):
            raise ValueError("its answer has the wrong shape")
        in_range = (
            a.dtype == "float64" and (abs(a) <= _LARGEST_SUM).all() for a in answer.values()
        )
        if not (all(in_range) and self.is_possible(answer)):
            raise ValueError("its answer holds impossible values")

    def add(self, total: Arrays, answer: Arrays) -> Arrays:
        """The total of the earlier sites, which is empty at first, with one more answer in it."""
        return add_answers(total, answer)


@dataclass(frozen=True)
class Answer:
    """A site's answer to one request. Each protection may replace it on the way out."""

    sums: Arrays = field(default_factory=dict)  # small arrays, which travel as one value
    records: Mapping[str, Arrays] = field(default_factory=dict)  # large ones, by Flower record
    rounded: Collection[str] = ()  # the names of the arrays in those that travel in 8 bits
    text: str = ""  # JSON, for an answer that is not a sum
    details: Mapping[str, float | str] = field(default_factory=dict)
    withheld: str = ""  # why there is no answer, for the site's own log
    refusal: str = ""  # a fixed word for that reason, where the server is to learn it
    remark: str = ""  # what the site's log adds to the request's wording


@dataclass(frozen=True)
class Total:
    sums: Arrays
    sites: tuple[str, ...]  # those that are in it


class UnansweredError(Exception):
    """No site contributed. The message is a clause that says why."""


Observer = Callable[[str, Arrays], object]


class Federation:
    """Whatever holds rows: the sites of a run, the nodes of a Flower app, or one local pool."""

    classes: int
    output: int | None = None  # which of a model's risks its queries are about, as in `Query`
    floor: int = 1  # the fewest people that a figure made from its sums may describe

    def each(self, request: Request) -> Iterator[tuple[str, Arrays]]:
        """Each site's own answer, in the order of their names. Only for what is not a sum."""
        raise NotImplementedError

    def sum(self, request: Request, observe: Observer | None = None) -> Total:
        """The sum of the answers. `observe` is shown each one, if the server can see them."""
        sums: Arrays = {}
        sites = []
        for site, answer in self.each(request):
            sums = request.add(sums, answer)
            sites.append(site)
            if observe:
                observe(site, answer)
        if not sites:
            raise UnansweredError(self.explain_silence(request))
        return Total(sums, tuple(sites))

    def explain_silence(self, request: Request) -> str:
        return "there are no held-out rows for it"

    def note(self, sentence: str) -> None:
        """Tell the user now, and the report's reader later."""
        raise NotImplementedError


def published_floor(site_floor: int) -> int:
    return max(site_floor, FEWEST_PUBLISHED) if site_floor > 1 else 1


def permits(policy: Share, needed: Share) -> bool:
    return SHARES.index(policy) >= SHARES.index(needed)


def are_counts(values: NDArray[Any], least: int = 0) -> bool:
    return bool(((values >= least) & (values <= _MOST_ROWS) & (values % 1 == 0)).all())


def add_answers(total: Arrays | None, answer: Arrays) -> Arrays:
    return {name: total[name] + array for name, array in answer.items()} if total else answer


def add_prefix(prefix: str, arrays: Mapping[str, Any]) -> Arrays:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def select_prefix(prefix: str, arrays: Mapping[str, Any]) -> Arrays:
    start = f"{prefix}/"
    return {k.removeprefix(start): array for k, array in arrays.items() if k.startswith(start)}
