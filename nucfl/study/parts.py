"""Putting a run together from its config: a site's gate, and the server's `Study`.

This is where a new learner is listed, and where requests meet the protections.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from nucfl.agreement.server import Agreement, ClassNames
from nucfl.calibration.objective import loss_settings
from nucfl.client.gate import Gate, Protection, Rules
from nucfl.client.rows import SiteRows
from nucfl.cohort.requests import REQUESTS as COHORT_REQUESTS
from nucfl.cohort.server import CohortTable
from nucfl.cohort.site import describe_own_rows
from nucfl.config.data import SHARES, Share
from nucfl.config.policy import SitePolicy
from nucfl.config.sections import AUTO, REGRESSION, REGRESSION_AND_NETWORK, Config
from nucfl.core import Disclosure, Request, published_floor
from nucfl.errors import InputError
from nucfl.learners.given.learner import GivenModel, Unscaled
from nucfl.learners.given.site import HoldToModel
from nucfl.learners.regression.bending import BendingRegression
from nucfl.learners.regression.choice import choose_model
from nucfl.learners.regression.named import NamedRegression
from nucfl.learners.regression.separate import SeparateRegressions
from nucfl.learners.sgd import SGD
from nucfl.privacy.approval.site import Approval, propose
from nucfl.privacy.choice import SitePrivacy, choose_analysis
from nucfl.privacy.floors import expected_floor
from nucfl.privacy.limits import check_limits
from nucfl.privacy.statement import state_own_privacy, state_privacy
from nucfl.protocol.messages import outdated
from nucfl.protocol.requests import Delivery, Describe, InputMoments, LocalTraining
from nucfl.runs.checkpoint import ServerState
from nucfl.runs.folder import RunFolder
from nucfl.runs.records import PrivacyStatement
from nucfl.server.app import Started, Study
from nucfl.server.learner import Learner
from nucfl.strategies.algorithms import ALGORITHMS, choose_algorithm
from nucfl.study.config import (
    changed_keys,
    fixed_keys,
    flatten_config,
    load_real_config,
    planned_config,
    resolve_values,
    study_terms,
)
from nucfl.tasks import known_queries
from nucfl.validation.learner import CrossValidation, choose_regression

_BEGIN_WITH_REGRESSION = (AUTO, REGRESSION, REGRESSION_AND_NETWORK)


def choose_learners(config: Config, model: str) -> list[Learner[Any]]:
    """A run takes them in turn. `model` is what model.name came to, or else that name."""
    if not config.trains:
        return [GivenModel(config)]
    is_named = config.model.name == REGRESSION
    regression = NamedRegression(config) if is_named else BendingRegression(config)
    if config.evaluation.folds:
        return [regression, CrossValidation(config, regression)]
    first = SeparateRegressions(config, regression) if config.data.outcome_kind else regression
    learners: list[Learner[Any]] = [first] * (model in _BEGIN_WITH_REGRESSION)
    return learners + [SGD(config)] * (model != REGRESSION)


def make_rules(
    config: Config,
    policy: SitePolicy,
    protections: list[Protection],
    more: Iterable[type[Request]] = (),
) -> Rules:
    """`more` are the requests of the user's own code, which is not imported here."""
    requests: list[type[Request]] = [Describe, InputMoments, *_learners_requests(config), Delivery]
    requests += [*Agreement.requests, *known_queries(), *COHORT_REQUESTS, *more]
    requests += [query for algorithm in ALGORITHMS.values() for query in algorithm.queries]
    requests += [request for protection in protections for request in protection.requests]
    if not config.trains:  # it goes first, so that it sees the model behind each answer
        protections = [HoldToModel(config, policy), *protections]
    return Rules(config, policy, {request.name: request for request in requests}, protections)


def preview_rules(config: Config, policy: SitePolicy) -> Rules:
    """The rules that a site with this policy would apply, for their disclosures alone."""
    policy, queries = policy.under(config), choose_algorithm(config.strategy).queries
    return make_rules(config, policy, SitePrivacy(policy).list_protections(config), queries)


def make_gate(privacy: SitePrivacy, write_log: Callable[[str], None] | None = None) -> Gate:
    policy = privacy.policy

    def rules_for(config: Config) -> Rules:
        try:
            algorithm, _ = choose_algorithm(config.strategy), loss_settings(config.calibration)
        except InputError as error:
            if error.public.code == "bad-model":
                raise
            # The server checked the same names and keys, so it must know more of them.
            raise outdated(f"a method or key that the server names ({error})") from error
        if policy.pinned:
            policy.check_pinned(flatten_config(config))
        if not policy.simulated:
            check_limits(config, algorithm)
        rules = make_rules(config, policy.under(config), privacy.protect(config), algorithm.queries)
        if policy.simulated:
            return rules
        if privacy.approvals:
            terms, usual = study_terms(config), study_terms(planned_config(load_real_config()))
            approval = Approval(
                privacy.approvals, config, rules.policy, terms, usual, rules.list_leaving
            )
            rules = replace(rules, protections=[approval, *rules.protections])
        rules = replace(rules, describe_rows=describe_own_rows)
        return replace(rules, state_privacy=partial(_state_own_privacy, rules, policy))

    return Gate(policy, rules_for, write_log)


def make_study(config: Config, folder: RunFolder, started: Started) -> Study:
    planned = planned_config(config, server_evaluates=started.test is not None)
    floor = expected_floor(config, started.real_sites)
    rules = {share: preview_rules(planned, SitePolicy(share, floor)) for share in SHARES}

    @cache
    def disclose(request: type[Request], share: Share) -> Disclosure:
        return rules[share].disclose(request)

    def state_run_privacy(state: ServerState, simulated: bool) -> PrivacyStatement:
        widest = max((site.share for site in state.sites.values()), key=SHARES.index)
        examples = {name: state.sites[name].examples for name in sorted(state.sites)}
        asked = ((r.wording, disclose(r, "samples")) for r in rules[widest].requests.values())
        known = {wording: each for wording, each in asked if not each.withheld}
        statistics = [known.get(wording, Disclosure(wording)) for wording in state.statistics]
        return state_privacy(
            config, examples, _list_sent(rules[widest], statistics, state.round > 0), simulated
        )

    def name_study(state: ServerState) -> str:
        # A simulated private run's name keys its sites' splits, so it stays out of the model.
        transport = started.aggregator.transport
        run = "" if transport.is_simulated else state.experiment
        return propose(planned, study_terms(planned), transport.names.values(), run).hash

    screening = Agreement if config.trains else ClassNames
    return Study(
        config,
        name=name_study,
        values=resolve_values(config, started.real_sites),
        fixed=fixed_keys(config),
        changed=changed_keys(config, folder),
        choose_model=choose_regression if config.evaluation.folds else choose_model,
        learners=partial(choose_learners, config),
        analysis=choose_analysis(config) if config.trains else Unscaled(),
        screening=screening(config.read_options(), started.real_sites or config.data.has_own_files),
        describe_cohort=CohortTable(planned, started.limited),
        disclose=disclose,
        state_privacy=state_run_privacy,
        floor=published_floor(floor),
    )


def _learners_requests(config: Config) -> list[type[Request]]:
    return [
        request
        for learner in choose_learners(config, config.model.name)
        for request in learner.requests
    ]


def _list_sent(rules: Rules, statistics: list[Disclosure], has_rounds: bool) -> list[Disclosure]:
    """What every run sends, with the `statistics` of this one."""
    trained = [rules.disclose(LocalTraining)] * has_rounds
    others = [rules.disclose(request) for request in rules.requests.values() if not request.split]
    return trained + statistics + others


def _state_own_privacy(rules: Rules, policy: SitePolicy, rows: SiteRows) -> PrivacyStatement:
    """It lists all that the study implies. Only the site's log knows what was really asked."""
    sent = rules.list_leaving()
    return state_own_privacy(rules.config, policy, {rows.name: rows.sizes["train"]}, sent)
