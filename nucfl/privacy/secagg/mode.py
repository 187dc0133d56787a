"""Which answers a run masks. It imports nothing heavy, so a config can be checked at once."""

from nucfl.config.sections import Config
from nucfl.core import Request
from nucfl.strategies.algorithm import Algorithm

WITHOUT_MASKS = (
    "To let the server see each site's own update instead, set privacy.secure_aggregation = false."
)


def masks_everything(config: Config) -> bool:
    return config.privacy.secure_aggregation is True


def is_masked(config: Config, request: type[Request]) -> bool:
    if masks_everything(config):
        return request.split is not None
    return request.is_update and config.privacy.secure_aggregation == "updates"


def adds_several_sums(algorithm: Algorithm) -> bool:
    """Its `fold` weights the sites in a second way. It is not declared, since none may deny it."""
    return type(algorithm).fold is not Algorithm.fold


def list_weaknesses(config: Config, algorithm: Algorithm) -> list[str]:
    """The ways in which this study's masked sums could be solved for one site's update."""
    found = []
    if config.strategy.fraction < 1:
        found.append(
            "Its rounds have different sites (strategy.fraction), so the server can compare their "
            "sums and estimate each site's own update."
        )
    if adds_several_sums(algorithm):
        found.append(
            f"{config.strategy.name} opens two sums that weight the sites differently. With two "
            "sites, or where all but one are of one size, they can be solved for a site's update."
        )
    return found if config.privacy.secure_aggregation else []
