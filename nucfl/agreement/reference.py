"""The sites' summed profile, by which a site or a file on the server judges its own rows."""

from collections.abc import Collection, Mapping
from functools import reduce
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, NonNegativeInt

from nucfl.agreement import columns, labels
from nucfl.agreement.profile import Profile, Sample, is_text
from nucfl.calibration.metrics import Floats
from nucfl.client.gate import Job, SiteRequest
from nucfl.config.settings import Settings
from nucfl.core import Answer, Arrays, Detail, add_answers
from nucfl.data.schema.schema import LABELS, Schema
from nucfl.data.splits import pool
from nucfl.errors import Fault, InputError

MARK = "mark"


class Verdict(Settings):
    """Inputs and classes are known by their places in the schema, so this holds no value."""

    differing: list[NonNegativeInt] = Field(default_factory=list)
    constant: list[NonNegativeInt] = Field(
        default_factory=list
    )  # mostly at a value the others lack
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
        others, own = self.unpack(schema), own | {"histograms": own["histograms"].copy()}
        own["histograms"][self.divided or []] = 0  # those are the majority's
        parts = ["histograms", *["distances", "pairs"] * (site not in self.dissenters)]
        return others | {key: others[key] - own[key] for key in parts}

    def answer(self, job: Job) -> Answer:
        """All the rows are judged, since no sum over them leaves."""
        rows, schema = job.rows(), job.rows().plan.agreed
        others, places = self.unpack(schema), None
        if rows.name in self.sites:
            own = Sample.of(rows.data.train, schema).summarise(job.floor)
            others, places = self.without(rows.name, own, schema), self.divided
        whole = pool([rows.held.train, rows.held.holdout, rows.held.test])
        sample = Sample.of_all(whole, schema)
        verdict = judge(sample, others, places).unconfirmed(schema, whole.confirmed)
        mark = sample.mark(rows.plan.experiment)
        return Answer(text=verdict.model_dump_json(), details={MARK: mark})


def judge(sample: Sample, others: Arrays, divided: list[int] | None = None) -> Verdict:
    """With `divided`, only those inputs can be in another unit."""
    found: dict[str, list[int]] = {"differing": [], "constant": [], "zero": []}
    for place, usual in enumerate(others["histograms"]):
        if kind := _judge_input(sample, place, usual, divided is None or place in divided):
            found[kind].append(place)
    swapped = labels.find_swapped(sample.rank(1), sample.labels, others) if len(sample.x) else None
    return Verdict(**found, swapped=swapped)


def _judge_input(sample: Sample, place: int, usual: Floats, may_differ: bool) -> str | None:
    value, holders, others = sample.find_commonest(place)
    may_differ |= columns.are_codes(usual)  # a floor hides a small site's codes from the server
    if not (may_differ or holders > others):
        return None
    own, has_no_order = sample.count(place, 1), is_text(sample.schema, place)
    is_value = np.arange(columns.CELLS) == columns.find_cells(np.array(value))
    is_foreign = not (has_no_order or columns.are_codes(usual) or usual[:, is_value].any())
    if holders > others and is_foreign and columns.measure_gap(own * is_value, usual, False) > 0:
        return "zero" if value == 0 else "constant"
    if (may_differ or not others) and columns.measure_gap(own, usual, has_no_order) > 0:
        return "differing" if others else "constant"
    return None


def judge_together(
    samples: Mapping[str, Sample], profiles: dict[str, Arrays]
) -> tuple[Reference, dict[str, Verdict]]:
    """What the sites would each find, where one process holds them all."""
    schema, total = next(iter(samples.values())).schema, reduce(add_answers, profiles.values())
    reference = Reference.of(schema, total, list(profiles), profiles)
    return reference, {
        name: judge(sample, reference.without(name, profiles[name], schema), reference.divided)
        for name, sample in samples.items()
    }
