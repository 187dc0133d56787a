"""Which answers a run masks. It imports nothing heavy, so a config can be checked at once."""

from nucfl.config.sections import BY_SITE, Config
from nucfl.core import Request
from nucfl.strategies.algorithm import Algorithm

WITHOUT_MASKS = (
    "To let the server see each site's own update instead, set privacy.secure_aggregation = false."
)


def masks_everything(config: Config) -> bool:
    return config.privacy.secure_aggregation is True


def has_masks(config: Config) -> bool:
    """A study that trains nothing has no update to mask."""
    return masks_everything(config) or bool(config.trains and config.privacy.secure_aggregation)


def is_masked(config: Config, request: type[Request]) -> bool:
    if masks_everything(config):
        return request.split is not None
    return request.is_update and config.privacy.secure_aggregation == "updates"


def list_weaknesses(config: Config, algorithm: Algorithm) -> list[str]:
    """The ways in which this study's masked sums could be solved for one site's update."""
    found = []
    if config.strategy.fraction < 1:
        found.append(
            "Its rounds have different sites (strategy.fraction), so the server can compare their "
            "sums and estimate each site's own update."
        )
    if config.evaluation.folds == BY_SITE:
        found.append(
            'It leaves out each site in turn (evaluation.folds = "sites"), so the server can work '
            "out each site's own sums for the regression, as if they had no masks. Under a floor "
            "they are blurred."
        )
    # This is inferred from `fold`, so that a plugin cannot declare the warning away.
    if type(algorithm).fold is not Algorithm.fold:
        found.append(
            f"{config.strategy.name} opens two sums that weight the sites differently, so the "
            "server can cancel one site's update out of them, or all of one size. That may leave "
            "this site's alone."
        )
    return found if config.privacy.secure_aggregation else []
