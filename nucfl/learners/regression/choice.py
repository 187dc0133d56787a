"""What model.name = "auto" comes to, once the sites and their columns are known."""

import math

from nucfl.config.sections import REGRESSION, REGRESSION_AND_NETWORK
from nucfl.data.schema.schema import Schema
from nucfl.errors import listing
from nucfl.learners.regression.sums import NewtonSums, most_coefficients
from nucfl.server.federation import SiteFederation
from nucfl.tasks import task_of

# With fewer rows than this for each input, a network does no better than a linear model.
_NETWORK_ROWS_PER_INPUT = 5


def choose_model(sites: SiteFederation, has_holdout_file: bool) -> str:
    """The architecture. Where a table cannot have the usual one, a note says why."""
    schema = sites.schema
    if schema.kind != "table":
        return "mlp"
    # Only a network whose rounds can be compared is safe from overfitting.
    judges = sites.roster.consenting(task_of(schema).loss_query)
    can_judge = has_holdout_file or (
        len(judges) >= sites.aggregator.min_cohort and sites.roster.config.data.holdout > 0
    )
    if reason := why_withheld(sites) or why_too_wide(schema):
        has_rows = schema.rows >= _NETWORK_ROWS_PER_INPUT * schema.encoded_shape[0]
        name = "mlp" if can_judge and has_rows else "linear"
        sites.note(
            f"The model is {name}, trained by SGD. It has no regression first, because {reason}."
        )
        return name
    if not can_judge:
        sites.note("The model is a regression alone, because no held-out rows can judge a network.")
    return REGRESSION_AND_NETWORK if can_judge else REGRESSION


def why_too_wide(schema: Schema, pieces: int = 0) -> str:
    count = (1 + math.prod(schema.encoded_shape) + pieces) * (len(schema.classes) - 1)
    if count <= (most := most_coefficients(len(task_of(schema).risks))):
        return ""
    return f"it would have {count:,} coefficients, and Newton's method takes {most:,}"


def why_withheld(sites: SiteFederation) -> str:
    """A regression is of all the sites' rows or of none."""
    if sites.roster.disclose(NewtonSums, "samples").withheld:
        return "a private run has no noised form of its sums"
    if unwilling := sorted(sites.state.sites.keys() - sites.roster.consenting(NewtonSums)):
        return (
            f"it needs share = {NewtonSums.share}, which is not the policy of {listing(unwilling)}"
        )
    return ""
