"""What a run's privacy statement says of its masks."""

from nucfl.config.sections import Config
from nucfl.privacy.secagg.mode import masks_everything

NOT_INSISTED = (
    "This site was started without --secure-aggregation, so it would also answer a study without "
    "masks, if that were approved. This statement follows the last study that it worked on; "
    "sent.log says what really left."
)


def state_guarantee(config: Config) -> str:
    if masks_everything(config):
        return "With secure aggregation, the server saw only sums over several sites."
    noise = ", with their noise" if config.privacy.epsilon else ""
    return (
        "Model updates were masked, so the server saw only their sum over two sites or more. It "
        f"saw each site's own statistics{noise}."
    )


def list_limits(config: Config) -> list[str]:
    if masks_everything(config):
        return [
            "A cell of a sum that only one site fills is that site's own, and two sums over "
            "different sets of sites can be subtracted.",
            "Masks hold only if the sites compared the roster's fingerprint among themselves, and "
            "the sites that collude with the server are at most half of the smallest cohort "
            "(--min-cohort). By default that is one site, however many take part.",
        ]
    return [
        "The masks stop a curious coordinator who colludes with no site. The sites did not have to "
        "compare their keys, so they do not stop one who poses as a site.",
        "In a round of two sites, each can work out the other's update from the new model. A site "
        "that holds most of the rows, or the only rows of some kind, stands out in the sum.",
        "Two runs that start from the same model with different sites can be subtracted, which "
        "gives the first updates of the sites that only one of them had.",
    ]
