"""Putting a run together from its config: a site's gate, and the server's `Study`.

This is where a new learner is listed, and where requests meet the protections.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from nucfl.calibration.choice import loss_settings
from nucfl.client.gate import Gate, Protection, Rules
from nucfl.client.rows import SiteRows
from nucfl.config.data import SHARES, Share
from nucfl.config.policy import SitePolicy
from nucfl.config.sections import Config
from nucfl.core import Disclosure, Request
from nucfl.errors import InputError
from nucfl.learners.sgd import SGD
from nucfl.privacy.choice import MaskerFor, SitePrivacy, choose_analysis, list_protections
from nucfl.privacy.dp.ledger import Ledger
from nucfl.privacy.statement import state_own_privacy, state_privacy
from nucfl.protocol.messages import outdated
from nucfl.protocol.requests import Delivery, Describe, InputMoments
from nucfl.runs.checkpoint import ServerState
from nucfl.runs.folder import RunFolder
from nucfl.runs.records import PrivacyStatement
from nucfl.server.app import Study
from nucfl.server.learner import Learner
from nucfl.strategies.algorithms import ALGORITHMS, choose_algorithm
from nucfl.study.config import changed_keys, fixed_keys, resolve_values
from nucfl.tasks import known_queries

# A run takes these in turn. Each is made from the config.
LEARNERS: tuple[Callable[[Config], Learner[Any]], ...] = (SGD,)
_LEARNERS_REQUESTS = SGD.requests


def make_rules(
    config: Config, protections: list[Protection], more: Iterable[type[Request]] = ()
) -> Rules:
    """`more` are the requests of the user's own code, which is not imported here."""
    requests: list[type[Request]] = [Describe, InputMoments, *_LEARNERS_REQUESTS, Delivery]
    requests += [*known_queries(), *more]
    requests += [query for algorithm in ALGORITHMS.values() for query in algorithm.queries]
    requests += [request for protection in protections for request in protection.requests]
    return Rules(config, {request.name: request for request in requests}, protections)


def preview_rules(config: Config, policy: SitePolicy) -> Rules:
    """The rules that a site with this policy would apply, for their disclosures alone."""
    return make_rules(config, list_protections(config, policy))


def make_gate(
    policy: SitePolicy,
    write_log: Callable[[str], None] | None = None,
    ledger: Ledger | None = None,
    masker_for: MaskerFor | None = None,
) -> Gate:
    privacy = SitePrivacy(policy, ledger, masker_for)

    def rules_for(config: Config) -> Rules:
        protections = privacy.protect(config)
        try:
            algorithm, _ = choose_algorithm(config.strategy), loss_settings(config.calibration)
        except InputError as error:
            if error.public.code == "bad-model":
                raise
            # The server checked the same names and keys, so it must know more of them.
            raise outdated(f"a method or key that the server names ({error})") from error
        rules = make_rules(config, protections, algorithm.queries)
        if policy.simulated:
            return rules
        return replace(rules, state_privacy=partial(_state_own_privacy, rules, policy))

    return Gate(policy, rules_for, write_log)


def make_study(config: Config, folder: RunFolder, real_sites: bool) -> Study:
    rules = {share: preview_rules(config, SitePolicy(share)) for share in SHARES}

    @cache
    def disclose(request: type[Request], share: Share) -> Disclosure:
        return rules[share].disclose(request)

    def state_run_privacy(state: ServerState, simulated: bool) -> PrivacyStatement:
        widest = max((site.share for site in state.sites.values()), key=SHARES.index)
        examples = {name: state.sites[name].examples for name in sorted(state.sites)}
        return state_privacy(
            config, examples, _list_sent(rules[widest], state.statistics), simulated
        )

    return Study(
        config,
        values=resolve_values(config, real_sites),
        fixed=fixed_keys(config),
        changed=changed_keys(config, folder),
        learners=[make(config) for make in LEARNERS],
        analysis=choose_analysis(config),
        disclose=disclose,
        state_privacy=state_run_privacy,
    )


def _list_sent(rules: Rules, statistics: Iterable[str]) -> list[Disclosure]:
    """What every run sends, and the `statistics`, which get the protections of any other sum."""
    sums = [rules.disclose(request) for request in _LEARNERS_REQUESTS]
    sums += [Disclosure(wording, protections=sums[0].protections) for wording in statistics]
    return sums + [rules.disclose(r) for r in rules.requests.values() if r.split is None]


def _state_own_privacy(rules: Rules, policy: SitePolicy, rows: SiteRows) -> PrivacyStatement:
    """A site may have been restarted during the run, so only its log knows what it was asked."""
    sent = _list_sent(rules, ["the sums that sent.log lists"])
    return state_own_privacy(rules.config, policy, {rows.name: len(rows.data.train)}, sent)
