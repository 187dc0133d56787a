"""Stored models. model.safetensors is an ordinary state dict, whose metadata is a `Card`.

A site's own model has the same weights and another card. sites.json keeps only what differs.
"""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator
from safetensors.torch import save
from torch import Tensor

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.site_correction import SiteCorrection
from nucfl.config.data import ReadOptions
from nucfl.data.schema.outcome import Outcome
from nucfl.data.schema.schema import Schema
from nucfl.domain.moments import infer_domain
from nucfl.domain.record import Domain
from nucfl.drift.reference import InputReference
from nucfl.errors import InputError, suggestion
from nucfl.evaluation.evaluator import Metrics
from nucfl.evaluation.monitoring import bound_histograms, pack_reference, unpack_histograms
from nucfl.evaluation.reference import Reference
from nucfl.evaluation.thresholds import Thresholds
from nucfl.evaluation.thresholds.rule import Kind
from nucfl.models.given import Given
from nucfl.models.trial import Probe
from nucfl.runs.cohort import Cohort
from nucfl.runs.folder import RunFolder
from nucfl.runs.identity import Identity
from nucfl.runs.migrations import migrate_model_1, migrate_model_2, migrate_site_summary
from nucfl.runs.records import Importance, PrivacyStatement, Scope, SiteRegression
from nucfl.runs.stored import header, read_json, read_tensors
from nucfl.runtime.files import write_atomically

FORMAT = 3
SITE_FORMAT = 2  # of site.json and sites.json


class Fitted(Thresholds):
    """What is fitted to a model's logits once it is trained. Each finding has its own."""

    calibrator_method: str = "none"
    calibrator_values: dict[str, list[Any]] = Field(default_factory=dict)
    # These describe the probabilities before any correction: their mean on the federation's
    # holdout, and their histograms on the holdout of the population that this model is for.
    class_mix: list[float] | None = None
    class_mix_rows: int = 0
    held_out: list[dict[int, int]] | None = None
    # Where those had to be merged they moved each row up, and these moved it down.
    held_out_low: list[dict[int, int]] | None = None
    reference: Reference = Reference()  # its measures on held-out rows, for `nucfl monitor`
    correction: SiteCorrection | None = None

    @property
    def calibrator(self) -> Calibrator:
        return self.federation_calibrator.model_copy(update={"correction": self.correction})

    @property
    def federation_calibrator(self) -> Calibrator:
        return Calibrator(method=self.calibrator_method, values=self.calibrator_values)


class Card(Fitted):
    """The metadata of a model file. Its field names are stored, so a change needs a migration."""

    identity: Identity = Identity()
    model: str
    probe: Probe | None = None  # of a model that was given as a function
    given: Given | None = None  # of model.name = "given"
    data_schema: Schema
    reading: ReadOptions
    scope: dict[str, Scope] = Field(default_factory=dict)  # as in the summary
    commonest: dict[str, str] = Field(default_factory=dict)  # by column, for --explain's baseline
    input_reference: InputReference | None = None  # what new files are compared with
    learnt_domain: Domain | None = None  # from the sites' tails, or a site's own rows
    is_finished: bool = True  # not in a failed run's last weights
    site: str | None = None  # whose own model this is
    findings: dict[str, Fitted] = Field(default_factory=dict)
    # What a site adds to each interval's log hazard. `correction` then sets the curve's level.
    baseline: list[float] = Field(default_factory=list)

    @property
    def domain(self) -> Domain:
        return self.learnt_domain or infer_domain(self.data_schema)

    @property
    def guarantee_kinds(self) -> int:
        return max([super().guarantee_kinds, *(f.guarantee_kinds for f in self.findings.values())])

    @property
    def is_calibrated(self) -> bool:
        return any(own.calibrator_method != "none" for own in (self, *self.findings.values()))


def save_model(path: Path, state_dict: Mapping[str, Tensor], card: Card) -> None:
    """The identity is also there as plain metadata, for other tools."""
    content = save(dict(state_dict))
    # safetensors would order the metadata at random, and files must be reproducible.
    end = 8 + int.from_bytes(content[:8], "little")
    metadata = {"__metadata__": card.identity.metadata | header(FORMAT, card)}
    text = json.dumps(metadata | json.loads(content[8:end]), separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    write_atomically(path, len(text).to_bytes(8, "little") + text + memoryview(content)[end:])


def load_model(path: Path) -> tuple[dict[str, Tensor], Card]:
    return read_tensors(path, "pt", FORMAT, Card, [partial(migrate_model_1, path), migrate_model_2])


class SiteSummary(BaseModel):
    format: int = SITE_FORMAT
    identity: Identity | None = None
    site: str
    classes: list[str]
    outcome: Outcome | None = None
    # What fitted the correction: a site of the run, or a file that was given to `nucfl adapt`.
    basis: Literal["member", "labelled", "unlabelled"]
    is_corrected: bool = True  # if not, its probabilities are the federation's
    rows: dict[str, int]  # by split
    class_mix: list[float]
    # A site with no test rows is measured on its holdout, each row by a fit that left it out.
    # Under evaluation.folds it is measured on its training rows, by a fit without their fold.
    measured_on: Literal["test", "holdout", "folds", "sites"] | None = None
    federation: Metrics | None = None  # the federation's model, on those rows
    own: Metrics | None = None
    given: Metrics | None = None  # a given model as it is, on all a real site's rows
    gain_interval: tuple[float, float] | None = None  # 95%, of the fall in mean log loss
    alone: SiteRegression | None = None
    importance: Importance | None = None  # on its own rows. A simulated site has none
    lacks_guarantee: bool = False  # one that was asked for, and that its rows cannot support
    borrowed: list[Kind] = Field(default_factory=list)  # the thresholds that are the federation's
    cohort: Cohort | None = None  # of a real site, with nothing withheld
    splits: str | None = Field(default=None, exclude=True)  # its splits.csv, a file of its own
    # The path of a real site's rows. Of an adapted model: that of its source, or the simulation's.
    data: str | None = None
    privacy: PrivacyStatement | None = None
    notes: list[str] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, content: object) -> object:
        if isinstance(content, dict) and "format" in content:  # it was read from a file
            migrate_site_summary(content := dict(content))
        return content

    def withhold_metrics(self) -> None:
        self.federation = self.own = self.gain_interval = self.alone = None
        self.rows = {split: count for split, count in self.rows.items() if split == "train"}


class SiteModel(BaseModel):
    changes: dict[str, Any]  # to the federation's card
    summary: SiteSummary

    @classmethod
    def of(cls, federation: Card, own: Card, summary: SiteSummary) -> Self:
        changed = {name for name, value in own if value != getattr(federation, name)}
        changed -= {"identity", "reference"}
        return cls(changes=own.model_dump(mode="json", include=changed), summary=summary)

    def hide_counts(self, floor: int) -> None:
        """Hide the counts under `floor` among the changes, none of which a prediction reads."""
        for changes in (self.changes, *self.changes.get("findings", {}).values()):
            counts = {key: changes[key] for key in ("rows", "class_rows") if key in changes}
            (hidden := Thresholds(**counts)).hide_counts(floor)
            changes |= {key: getattr(hidden, key) for key in counts}
            changes.pop("reference", None)  # a finding's would show figures that are withheld
        if packed := self.changes.pop("held_out", None):
            outputs = unpack_histograms([{int(k): n for k, n in row.items()} for row in packed])
            if outputs[0].sum() >= floor:
                self.changes |= pack_reference(*bound_histograms(outputs, floor), floor)

    def change(self, federation: Card) -> Card:
        """Rebuild the site's own card from the federation's."""
        # The site was sent none of these, so it cannot have listed them as changed.
        unsent: dict[str, Any] = {"scope": {}, "held_out": None, "held_out_low": None}
        unsent["needs_site"] = False  # it was sent its own
        # Its reference follows from its published metrics, so it shows nothing that they withhold.
        unsent["reference"] = Reference.of(self.summary.own)
        return Card.model_validate({**dict(federation), **unsent, **self.changes})


class SimulatedSites(BaseModel):
    format: int = SITE_FORMAT
    sites: dict[str, SiteModel]


def read_site_summary(out: Path) -> SiteSummary:
    return read_json(RunFolder(out).site_path, SiteSummary, SITE_FORMAT)


def read_simulated_sites(run: Path) -> dict[str, SiteModel]:
    path = RunFolder(run).sites_path
    return read_json(path, SimulatedSites, SITE_FORMAT).sites if path.is_file() else {}


def find_site_card(run: Path, card: Card, site: str) -> Card:
    """Return a simulated site's card, given that of the model in the folder `run`.

    A real run's folder has only the federation's, which may need to be told whose rows it is given.
    """
    if card.site == site:
        return card
    if card.site is not None:
        raise InputError(f"{run} holds the model of {card.site} alone. Name no site.")
    if not (sites := read_simulated_sites(run)) and card.needs_site:
        scope = card.scope["decision"]
        if site not in (names := [*scope.sites, *scope.missing]):
            raise InputError(f"The run of {run} had no site {site}. {suggestion(site, names)}")
        return card.model_copy(update={"needs_site": site in scope.missing})
    if not sites:
        raise InputError(
            f"{run} holds no models of simulated sites. A real site's is in the --out folder of "
            "its nucfl client. A simulation that lacks them gains them with nucfl run --resume."
        )
    if site not in sites:
        raise InputError(f"{run} has no model of a site {site}. {suggestion(site, sites)}")
    return sites[site].change(card)
