"""Scaling the inputs by the sites' sums, and comparing the sites while those sums are at hand."""

from collections.abc import Callable

from nucfl.core import Arrays, UnansweredError
from nucfl.data.checks.comparison import compare_columns
from nucfl.data.schema.schema import Schema
from nucfl.errors import QuorumLostError, listing
from nucfl.protocol.requests import InputMoments, Scaling
from nucfl.server.federation import SiteFederation


def scale_inputs(federation: SiteFederation, request: Scaling) -> dict[str, Arrays]:
    """Put the scaling into the agreed schema. Return the answers that the server could see."""
    state, answers = federation.state, dict[str, Arrays]()
    try:
        total = federation.sum(request, answers.__setitem__)
        state.data_schema = request.scale(federation.schema, total.sums)
        if request.is_exact:
            federation.roster.dismiss(state.sites.keys() - total.sites)
    except UnansweredError as cause:
        if request.is_exact:
            raise QuorumLostError(f"The run cannot start, because {cause}.") from cause
        state.note(f"The inputs are scaled by their bounds alone, because {cause}.")
    if (schema := federation.schema).min_rows > 1 and schema.columns:
        _note_unused(schema, state.note)
    state.is_scaled = True
    federation.roster.update_plan()
    return answers


def _note_unused(schema: Schema, note: Callable[[str], None]) -> None:
    if empty := [column.name for column in schema.columns if column.kind == "empty"]:
        note(
            f"The model leaves out {listing(empty)}, in which too few people at each site have a "
            "number, or share a category."
        )
    if constant := [schema.columns[place].name for place in schema.unused_features]:
        note(
            f"The model does not use the values of {listing(constant)}, which are the same for "
            "all but a few people at each site."
        )


def with_moments(own: Schema, agreed: Schema, answer: Arrays | None) -> Schema:
    """A site's own schema with its answer to `InputMoments`, which is in the agreed order."""
    if answer is None:
        return own
    by_name = {column.name: column for column in own.columns}
    columns = [by_name[column.name] for column in agreed.columns]
    return own.model_copy(update={"columns": columns, "moments": InputMoments.decode(answer)})


def admit_latecomers(federation: SiteFederation) -> None:
    """The scaling stays as it is, but each new site's columns are compared with it."""
    roster, schema = federation.roster, federation.schema
    for name, description in roster.admit_latecomers().items():
        answer = None
        if federation.aggregator.min_cohort == 1 and name in roster.consenting(InputMoments):
            try:
                answer = federation.ask(InputMoments(inputs=len(schema.moments)), [name]).sums
            except UnansweredError:  # the federation has noted why
                roster.dismiss([name])
                continue
        own = with_moments(description.data_schema, schema, answer)
        for finding in compare_columns(schema, {"the federation": schema, name: own}):
            federation.note(str(finding))
