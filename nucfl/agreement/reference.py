"""The sites' summed profile, by which a site or a file on the server judges its own rows."""

import hashlib
from collections.abc import Collection
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, NonNegativeInt

from nucfl.agreement import columns, labels
from nucfl.agreement.profile import Profile, Sample, is_text
from nucfl.calibration.metrics import Floats
from nucfl.client.gate import Job, SiteRequest
from nucfl.config.settings import Settings
from nucfl.core import Answer, Arrays, Detail
from nucfl.data.people.copies import RowHashes
from nucfl.data.schema.schema import LABELS, Schema
from nucfl.data.splits import pool
from nucfl.errors import Fault, InputError

MARK = "mark"
_FEWEST_MARKED_SUMS = 30  # fewer could be equal at two sites by chance


class Verdict(Settings):
    """Inputs and classes are known by their places in the schema, so this holds no value."""

    differing: list[NonNegativeInt] = Field(default_factory=list)
    constant: list[NonNegativeInt] = Field(default_factory=list)  # at a value that the others lack
    zero: list[NonNegativeInt] = Field(default_factory=list)  # likewise, a measurement that is 0
    swapped: tuple[NonNegativeInt, NonNegativeInt] | None = None

    def unconfirmed(self, schema: Schema, confirmed: Collection[str]) -> "Verdict":
        """A site's own data.confirm may hold more than the study's."""
        kept = {
            key: [place for place in places if schema.input_names[place] not in confirmed]
            for key, places in self.model_dump(exclude={"swapped"}).items()
        }
        return Verdict(**kept, swapped=None if LABELS in confirmed else self.swapped)


class Reference(SiteRequest):
    name = "reference"
    wording = "which of its columns, if any, and whether its labels are at odds with the others'"
    share = "none"
    most_answers = 1
    details: ClassVar = {
        MARK: Detail("a hash of all its rows' profile, which a copy shares", "statistics")
    }

    histograms: dict[NonNegativeInt, NonNegativeInt]  # the filled cells, by their flat index
    distances: list[list[float]]
    pairs: list[list[float]]
    rare_odds: float = 0.0
    sites: list[str]  # those in the profile
    dissenters: list[str] = Field(default_factory=list)  # left out of `distances` and `pairs`
    # Where the server has seen each profile: the inputs that divide the sites. Those histograms
    # are the majority's. Otherwise a site takes its own part out of each.
    divided: list[NonNegativeInt] | None = None

    @classmethod
    def of(cls, schema: Schema, total: Arrays, sites: list[str], seen: dict[str, Arrays]) -> Self:
        histograms, divided, majority = total["histograms"].copy(), [], total
        for place in range(len(histograms) if seen else 0):
            by_site = np.array([own["histograms"][place] for own in seen.values()])
            if (usual := columns.find_majority(by_site, is_text(schema, place))) is not None:
                histograms[place] = usual
                divided.append(place)
        if dissenters := labels.list_dissenters(seen):
            agreeing = [own for site, own in seen.items() if site not in dissenters]
            majority = {key: sum(own[key] for own in agreeing) for key in ("distances", "pairs")}
        filled = np.flatnonzero(histograms)
        return cls(
            histograms=dict(zip(filled.tolist(), histograms.flat[filled].tolist(), strict=True)),
            distances=majority["distances"].tolist(),
            pairs=majority["pairs"].tolist(),
            rare_odds=labels.find_rare_odds(seen),
            sites=sites,
            dissenters=dissenters,
            divided=divided if seen else None,
        )

    def unpack(self, schema: Schema) -> Arrays:
        shapes = Profile.of(schema).shapes(0)
        histograms = np.zeros(shapes["histograms"])
        try:
            histograms.flat[list(self.histograms)] = list(self.histograms.values())
            arrays = {
                key: np.reshape(getattr(self, key), shapes[key]) for key in ("distances", "pairs")
            }
        except (IndexError, ValueError) as error:
            problem = "The server sent a profile that is not of the plan's schema."
            raise InputError(problem, public=Fault("bad-request")) from error
        return {"histograms": histograms, "rare_odds": self.rare_odds, **arrays}

    def without(self, site: str, own: Arrays, schema: Schema) -> Arrays:
        others, parts = self.unpack(schema), ["distances", "pairs"] * (site not in self.dissenters)
        parts += ["histograms"] * (self.divided is None)
        return others | {key: others[key] - own[key] for key in parts}

    def answer(self, job: Job) -> Answer:
        """All the rows are judged, since no sum over them leaves."""
        rows, schema = job.rows(), job.rows().plan.agreed
        others, places = self.unpack(schema), None
        if rows.name in self.sites:
            own = Sample.of(rows.data.train, schema).summarise(job.floor)
            others, places = self.without(rows.name, own, schema), self.divided
        whole = pool([rows.data.train, rows.data.holdout, rows.data.test])
        # This order follows from the rows alone, so a copy of them gives the same sample.
        sample = Sample.of(whole.take(np.argsort(RowHashes(whole).ids)), schema)
        verdict = judge(sample, others, places).unconfirmed(schema, whole.confirmed)
        mark = _mark(sample.summarise(job.floor), rows.plan.experiment)
        return Answer(text=verdict.model_dump_json(), details={MARK: mark})


def _mark(profile: Arrays, experiment: str) -> str:
    """A hash of the rows themselves would let a server test a guess at one person's values."""
    if sum(np.count_nonzero(own) for own in profile.values()) < _FEWEST_MARKED_SUMS:
        return ""
    content = b"".join((own.round(3) + 0.0).tobytes() for own in profile.values())
    return hashlib.sha256(experiment.encode() + content).hexdigest()


def judge(sample: Sample, others: Arrays, divided: list[int] | None = None) -> Verdict:
    """With `divided`, only those inputs and the constant ones are in doubt."""
    found: dict[str, list[int]] = {"differing": [], "constant": [], "zero": []}
    for place, usual in enumerate(others["histograms"]):
        constant, has_no_order = sample.find_constant(place, 1), is_text(sample.schema, place)
        if constant is None and divided is not None and place not in divided:
            continue
        if columns.measure_gap(own := sample.count(place, 1), usual, has_no_order) > 0:
            found[_name_gap(constant, own, usual)].append(place)
    swapped = labels.find_swapped(sample.rank(1), sample.labels, others) if len(sample.x) else None
    return Verdict(**found, swapped=swapped)


def _name_gap(constant: float | None, own: Floats, usual: Floats) -> str:
    if constant is None:
        return "differing"
    is_foreign = not columns.are_codes(usual) and not usual[:, own.any(0)].any()
    return "zero" if constant == 0 and is_foreign else "constant"
