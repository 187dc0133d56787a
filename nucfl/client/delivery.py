"""A site's work when the finished model arrives."""

from collections.abc import Callable, Mapping
from typing import get_args

from flwr.app import Message
from torch import Tensor

from nucfl.client.rows import PartPredictions, SiteRows
from nucfl.core.request import Split
from nucfl.models.network import Network
from nucfl.protocol.delivery import read_card
from nucfl.runs.model import Card
from nucfl.runs.site_models import SiteModel, SiteSummary
from nucfl.tasks import task_of

Keep = Callable[[Mapping[str, Tensor], Card, SiteSummary], None]


def receive_model(
    message: Message,
    name: str,
    rows: SiteRows,
    network: Network,
    keep: Keep | None,
    notes: list[str],
) -> str | None:
    """Fit the site's own model. With nowhere to `keep` it, return it as JSON."""
    config, schema = rows.plan.config, rows.plan.agreed
    planned = {"model": config.model.name, "data_schema": schema, "reading": config.read_options()}
    card = Card.model_validate(read_card(message) | planned)
    parts = {part: PartPredictions(rows, part, network) for part in get_args(Split)}
    in_detail = bool(keep or config.evaluation.positive)  # a simulation may have thousands of sites
    if config.evaluation.is_external(name):
        own, summary = task_of(schema).fit_to_unseen_rows(name, card, parts["test"], in_detail)
    else:
        own, summary = task_of(schema).fit_own_model(name, card, parts, in_detail)
    summary.notes[:0] = notes
    rows.protection.label(summary)
    if keep is None:
        return SiteModel.of(card, own, summary).model_dump_json()
    keep(network.state_dict(), own, summary)
    return None
