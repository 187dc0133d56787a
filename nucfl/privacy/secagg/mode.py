"""Which answers a run masks. It imports nothing heavy, so a config can be checked at once."""

from nucfl.config.sections import Config
from nucfl.core import Request

WITHOUT_MASKS = (
    "To let the server see each site's own update instead, set privacy.secure_aggregation = false."
)


def masks_everything(config: Config) -> bool:
    return config.privacy.secure_aggregation is True


def is_masked(config: Config, request: type[Request]) -> bool:
    if masks_everything(config):
        return request.split is not None
    return request.is_update and config.privacy.secure_aggregation == "updates"
