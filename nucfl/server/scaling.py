"""Scaling the inputs by the sites' sums."""

from collections.abc import Callable

from nucfl.core import Arrays, UnansweredError
from nucfl.data.schema.schema import Schema
from nucfl.drift.federation import list_sparse
from nucfl.errors import QuorumLostError, listing
from nucfl.protocol.requests import InputMoments, Scaling
from nucfl.server.federation import SiteFederation


def scale_inputs(federation: SiteFederation, request: Scaling) -> None:
    """Put the scaling into the agreed schema."""
    state, names = federation.state, [column.name for column in federation.schema.columns]

    def note_sparse(_: str, sums: Arrays) -> None:
        if isinstance(request, InputMoments) and names:
            sparse = list_sparse(names, request.decode(sums), int(sums["rows"]))
            state.sparse = sorted({*state.sparse, *sparse})

    try:
        total = federation.sum(request, note_sparse)
        state.data_schema = request.scale(federation.schema, total.sums)
        if request.is_exact:
            federation.roster.dismiss(state.sites.keys() - total.sites)
    except UnansweredError as cause:
        if request.is_exact:
            raise QuorumLostError(f"The run cannot start, because {cause}.") from cause
        state.note(f"The inputs are scaled by their bounds alone, because {cause}.")
    if (schema := federation.schema).columns:
        _note_unused(schema, state.note)
    state.is_scaled = True
    federation.roster.update_plan()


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
