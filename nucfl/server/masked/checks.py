"""Refusing, before any site is asked, what cannot be done from sums alone."""

from nucfl.config.sections import Config
from nucfl.errors import InputError
from nucfl.strategies.algorithms import CENTRALISED, choose_algorithm

_HIDDEN = "which privacy.secure_aggregation hides"


def check_maskable(config: Config) -> None:
    from nucfl.strategies.contribution import is_additive

    name = config.strategy.name
    if name in CENTRALISED:
        raise InputError(f"{name} pools the rows of every site, {_HIDDEN}. Choose fedavg.")
    if not is_additive(choose_algorithm(config.strategy)):
        raise InputError(
            f"{name} needs each site's own update, {_HIDDEN}. Choose a method that only adds "
            "updates, such as fedavg, fedprox, scaffold, feddyn or fednova. An algorithm of your "
            "own that does so can declare additive = True."
        )
    if config.posthoc.source == "donated" and config.posthoc.method != "none":
        raise InputError(
            f'posthoc.source = "donated" needs single rows from each site, {_HIDDEN}. '
            'Use "federated", or a holdout file on the server.'
        )
