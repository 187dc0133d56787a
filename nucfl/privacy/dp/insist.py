"""What a site that was started with --epsilon refuses, before it reads a row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nucfl.client.gate import Protection
from nucfl.config.policy import SERVER_ONLY, SitePolicy, flatten
from nucfl.config.sections import Config
from nucfl.data.splits import SiteData
from nucfl.errors import Fault, InputError
from nucfl.privacy.dp.ledger import Ledger
from nucfl.protocol.messages import Plan

_READING = {
    "seed": True,
    "data": True,
    "evaluation": {"subgroups", "external"},
    "model": {"backbone"},
}


def insist_on_noise(config: Config) -> None:
    if not config.privacy.epsilon:
        raise InputError(
            "This site was started with --epsilon, and the server's run is not private. "
            "Ask the coordinator to set privacy.epsilon.",
            public=Fault("not-private", "privacy.epsilon"),
        )


@dataclass
class FirstReading(Protection):
    """Errors in reading a file cost no budget, so a server must not try setting after setting."""

    config: Config
    policy: SitePolicy
    ledger: Ledger
    is_approved: bool  # by the operator, if a study gets this far
    _has_passed: bool = False

    def approve(self, plan: Plan, read: Callable[[], SiteData]) -> None:
        if self._has_passed:
            return
        reading, known = _reading_of(self.config), self.ledger.readings()
        if known and not self.is_approved:
            self._check(reading, known)
        if reading not in known:
            self.ledger.add_reading(reading)
        self._has_passed = True

    def _check(self, reading: dict[str, Any], known: list[dict[str, Any]]) -> None:
        """The operator's own keys have been checked, so those may differ from an earlier one's."""
        usual, free = _reading_of(Config()), reading.keys() - self.policy.pinned.keys()
        # A key that the operator's file leaves out stands at its default.
        allowed = known if free == reading.keys() else [*known, usual]
        changes = [[k for k in sorted(free) if reading[k] != (usual | one)[k]] for one in allowed]
        if changed := min(changes, key=len):
            raise InputError(
                f"The server has changed {changed[0]}, and so how the rows are read or split, "
                "since this data's first private study. If that was agreed, start the site with "
                "--approve STUDY.toml, or give the new value with --config or --set.",
                public=Fault("other-reading", changed[0]),
            )


def _reading_of(config: Config) -> dict[str, Any]:
    return flatten(config.model_dump(mode="json", include=_READING, exclude=SERVER_ONLY))  # type: ignore[arg-type]
