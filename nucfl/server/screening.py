"""Where a run holds its sites' data to the others': before it scales any, and as a site joins."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

from nucfl.core import Request
from nucfl.data.dataset import Dataset
from nucfl.data.schema.schema import Schema
from nucfl.drift.reference import InputReference
from nucfl.errors import SitesError
from nucfl.runs.checkpoint import ServerState
from nucfl.server.federation import SiteFederation
from nucfl.server.roster import Roster


class Screening(ABC):
    """Each method raises `SitesError` for data that would give a wrong result."""

    requests: ClassVar[tuple[type[Request], ...]]

    @abstractmethod
    def begin(
        self, sites: SiteFederation, described: Mapping[str, Schema], files: Sequence[Dataset]
    ) -> None:
        """`files` are the server's own. It may amend the agreed schema."""

    @abstractmethod
    def admit(self, state: ServerState, roster: Roster, name: str) -> bool:
        """For a late or external site. False if it did not answer."""

    @abstractmethod
    def describe_inputs(self, sites: SiteFederation) -> InputReference:
        """What the finished model is to compare new files with."""


def admit_latecomers(sites: SiteFederation, screening: Screening) -> None:
    """The schema and the scaling stay as they are."""
    roster = sites.roster
    for name in roster.admit_latecomers():
        try:
            if screening.admit(sites.state, roster, name):
                continue
        except SitesError as error:
            sites.note(f"{name} cannot join. {error}")
            roster.transport.refuse(error.by_site)
        roster.dismiss([name])
