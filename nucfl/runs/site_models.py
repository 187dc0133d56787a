"""Sites' own models as they are stored: a site's site.json, and a simulation's sites.json.

Each is the federation's weights with another card. A simulation keeps only what differs.
"""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from nucfl.errors import InputError, suggestion
from nucfl.evaluation.evaluator import Metrics
from nucfl.runs.folder import RunFolder, read_json
from nucfl.runs.migrations import migrate_site_summary
from nucfl.runs.model import Card
from nucfl.runs.records import PrivacyStatement

FORMAT = 2


class SiteSummary(BaseModel):
    format: int = FORMAT
    site: str
    classes: list[str]
    # What fitted the correction: a site of the run, or a file that was given to `nucfl adapt`.
    basis: Literal["member", "labelled", "unlabelled"]
    rows: dict[str, int]  # by split
    class_mix: list[float]
    # A site with no test rows is measured on its holdout, each row by a fit that left it out.
    measured_on: Literal["test", "holdout"] | None = None
    federation: Metrics | None = None  # the federation's model, on those rows
    own: Metrics | None = None
    gain_interval: tuple[float, float] | None = None  # 95%, of the fall in mean log loss
    lacks_guarantee: bool = False  # one that was asked for, and that its rows cannot support
    data: str | None = None  # the path of a real site's rows
    privacy: PrivacyStatement | None = None
    notes: list[str] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, content: object) -> object:
        if isinstance(content, dict) and "format" in content:  # it was read from a file
            migrate_site_summary(content := dict(content))
        return content


class SiteModel(BaseModel):
    changes: dict[str, Any]  # to the federation's card
    summary: SiteSummary

    @classmethod
    def of(cls, federation: Card, own: Card, summary: SiteSummary) -> Self:
        changed = {name for name, value in own if value != getattr(federation, name)}
        return cls(changes=own.model_dump(mode="json", include=changed), summary=summary)

    def change(self, federation: Card) -> Card:
        """Rebuild the site's own card from the federation's."""
        # The site was sent neither of these, so it cannot have listed them as changed.
        unsent: dict[str, Any] = {"scope": {}, "held_out": None}
        return Card.model_validate({**dict(federation), **unsent, **self.changes})


class SimulatedSites(BaseModel):
    format: int = FORMAT
    sites: dict[str, SiteModel]


def read_site_summary(out: Path) -> SiteSummary:
    return read_json(RunFolder(out).site_path, SiteSummary, FORMAT)


def read_simulated_sites(run: Path) -> dict[str, SiteModel]:
    path = RunFolder(run).sites_path
    return read_json(path, SimulatedSites, FORMAT).sites if path.is_file() else {}


def find_site_card(run: Path, card: Card, site: str) -> Card:
    """Return a simulated site's card, given that of the model in the folder `run`."""
    if card.site == site:
        return card
    if card.site is not None:
        raise InputError(f"{run} holds the model of {card.site} alone. Name no site.")
    if not (sites := read_simulated_sites(run)):
        raise InputError(
            f"{run} holds no models of simulated sites. A real site's is in the --out folder of "
            "its nucfl client. A simulation that lacks them gains them with nucfl run --resume."
        )
    if site not in sites:
        raise InputError(f"{run} has no model of a site {site}. {suggestion(site, sites)}")
    return sites[site].change(card)
