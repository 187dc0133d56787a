"""Holding every message until its study is approved, and showing that study in plain words."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nucfl.client.gate import Protection
from nucfl.client.rows import word_splits
from nucfl.config.policy import SitePolicy
from nucfl.config.sections import BY_SITE, REGRESSION, Config
from nucfl.core import Disclosure
from nucfl.data.dictionary.names import mapping_of, units_of
from nucfl.data.schema.floors import common_values
from nucfl.data.splits import SiteData, people_of
from nucfl.errors import InputError, listing
from nucfl.privacy.approval.record import Approvals, Proposal, Terms, word_differences
from nucfl.privacy.dp.accounting import protects_people
from nucfl.privacy.secagg.mode import list_weaknesses, masks_everything
from nucfl.privacy.site_limits import check_most_steps, check_rows
from nucfl.privacy.statement import ERRORS
from nucfl.protocol.messages import Plan
from nucfl.strategies.algorithms import choose_algorithm
from nucfl.tasks import task_of

_MASKING = {
    False: "NO MASKS (secure_aggregation = false). The server sees this site's own model updates, "
    "from which it may be able to rebuild rows.",
    "updates": "Model updates are masked, so the server sees only their sum over several sites. "
    "It sees this site's own statistics.",
    True: "Updates and statistics are masked, so the server sees only sums over several sites.",
}


def propose(config: Config, terms: Terms, sites: Iterable[str], experiment: str) -> Proposal:
    """Its hash is the study's name: at the server, at each site, and in the finished model."""
    run = experiment if config.privacy.epsilon else ""
    return Proposal(terms=terms, sites=sorted(sites), run=run)


@dataclass(frozen=True)
class Approval(Protection):
    approvals: Approvals
    config: Config
    policy: SitePolicy
    terms: Terms
    usual: Terms  # those of a study that sets nothing
    leaving: Callable[[], Sequence[Disclosure]]

    def approve(self, plan: Plan, read: Callable[[], SiteData]) -> None:
        study = propose(self.config, self.terms, plan.sites, plan.experiment)
        self.approvals.require(study, lambda: list(self._describe(plan, read)))

    def _describe(self, plan: Plan, read: Callable[[], SiteData]) -> Iterator[str]:
        config, privacy, floor = self.config, self.config.privacy, self.policy.min_rows
        if config.trains or masks_everything(config):
            yield _MASKING[privacy.secure_aggregation or False]
        else:
            yield "The server sees this site's own statistics."
        yield from (
            f"BUT: {each}" for each in list_weaknesses(config, choose_algorithm(config.strategy))
        )
        if privacy.epsilon:
            yield f"It has differential privacy, and costs epsilon {privacy.epsilon:g}."
        elif floor > 1:
            yield (
                f"No statistic is about fewer than {floor} people. Each round's statistics of "
                "the model's outputs, and the updates of a model with hidden layers, are blurred "
                "by a few rows' worth of noise. The finished model's statistics are exact, unless "
                "the rows are few or have a rare class. None of this is differential privacy, and "
                "it bounds nothing."
            )
        else:
            yield "A statistic may be about one person (--min-rows), and no noise is added."
        if self.policy.share == "samples" and config.posthoc.source == "donated":
            yield "BUT: it donates the outputs and labels of a few single rows (--share samples)."
        yield f"Sites: {', '.join(plan.sites)}."
        if external := config.evaluation.external:
            yield f"These only test the finished model: {', '.join(external)}."
        yield _describe_model(config)
        try:
            yield from _describe_rows(data := read(), config)
            yield from _describe_mapping(self.policy)
            check_rows(data.train, plan, floor)
            check_most_steps(data.train, config, self.policy)
            yield from _describe_rare_classes(data, 1 if privacy.epsilon else floor)
        except InputError as error:
            outcome = ", ".join(config.data.labels)
            yield f"THIS SITE'S DATA DOES NOT SUIT THE STUDY, whose outcome is {outcome}:"
            yield from (f"  {line}" for line in str(error).splitlines())
            yield "  The server has not been told. After mending the file, start the site again."
            yield "  Approving tells the server the kind of fault, even if one patient causes it."
        yield "What will leave this site:"
        yield from (f"  - {each}" for each in (*self.leaving(), ERRORS))
        if changed := word_differences(self.usual, self.terms):
            yield from ("Its settings, where they are not the defaults:", *changed)


def _describe_model(config: Config) -> str:
    model = config.model
    backbone = f" on {model.backbone}" if model.backbone else ""
    if model.name == REGRESSION or config.evaluation.folds:
        folds = config.evaluation.folds
        left_out = "each site" if folds == BY_SITE else f"each of {folds} folds"
        again = f", and again without {left_out}" if folds else ""
        return f"It fits a regression{again}. The coordinator and every site get that model."
    if config.trains:
        return (
            f"It trains the model {model.name}{backbone} with {config.strategy.name}, for "
            f"{config.rounds} rounds. The coordinator and every site get that model."
        )
    given = f"the risk in the column {model.risk_column}"
    if model.source:
        given = (
            f"the finished model {model.architecture}{backbone} whose hash is {model.source_hash}"
        )
    return f"It trains nothing, and sends no model update. It validates and recalibrates {given}."


def _describe_mapping(policy: SitePolicy) -> Iterator[str]:
    for name, entry in mapping_of(policy.own).items():
        source = f" from its column {entry.source}" if entry.source else ""
        yield f"This site's own mapping, which stays here, makes {name}{source}."


def _describe_rare_classes(site: SiteData, floor: int) -> Iterator[str]:
    rows = site.naming_rows
    held = np.concatenate([site.train.y, site.holdout.y, site.test.y])
    if len(rare := np.setdiff1d(held, common_values(rows.y, people_of(rows), floor))) and floor > 1:
        yield (
            f"BUT: too few people here are of the class {listing(rows.classes[k] for k in rare)} "
            "to name it. If no other site names it, the run stops, and the server learns that this "
            "site has such a class."
        )


def _describe_rows(site: SiteData, config: Config) -> Iterator[str]:
    data, rows, splits = config.data, site.train, (site.train, site.holdout, site.test)
    content = data.image or data.text
    outcome = f"the column {data.labels[0]}" if rows.columns or content else "each row's label"
    yield task_of(rows).state_label(config, outcome)
    if rows.columns:
        units = {name: f" (in {unit})" for name, unit in units_of(config.read_options()).items()}
        inputs = (column.name + units.get(column.name, "") for column in rows.columns)
        yield f"Columns read as inputs: {', '.join(inputs)}."
        if rows.absent:
            yield f"Of those, this site's file lacks: {', '.join(rows.absent)}."
        if named := [column.name for column in rows.columns if column.kind == "category"]:
            yield f"Of those, the server learns the names of the categories in: {', '.join(named)}."
    else:
        yield f"Inputs: {f'the column {content}' if content else 'all of each image or array'}."
    if data.ignore:
        yield f"Columns that are not inputs: {', '.join(data.ignore)}."
    if config.evaluation.subgroups:
        yield f"Results are also given by: {', '.join(config.evaluation.subgroups)}."
    count = len(np.unique(people_of(*splits)))
    people = f"The floor takes them to be of {count:,} people. They are split as rows."
    if rows.grouped_by:
        found = f"{' or '.join(rows.grouped_by)} that their rows share"
        known = data.named_group if len(rows.grouped_by) == 1 and data.named_group else found
        people = f"They are of {count:,} people, known by {known}. No id leaves this site."
    sizes = word_splits(site, config)
    if protects_people(config):
        sizes = f"{len(site.train):,}, which are split by a secret of this site's"
    yield f"Rows: {sizes}. {people}"
