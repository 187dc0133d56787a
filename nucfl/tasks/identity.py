"""Naming a model: its outcome, and an id that follows from all that decides its outputs.

The id leaves out the study, the time and the figures that only describe a model, so a resume or a
repeated delivery that gives the same model gives the same id. Users keep ids in their records, and
one that no file stores is worked out at each load. So what is hashed must not change.
"""

import hashlib
import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from nucfl.evaluation.thresholds import Guarantees, Rule
from nucfl.runs.identity import Identity
from nucfl.runs.model import Card, Fitted, find_site_card, load_model
from nucfl.tasks import task_of

_DIGITS = 12
_DECISIVE = {
    *Guarantees.model_fields,
    *Rule.model_fields,
    *("data_schema", "calibrator_method", "calibrator_values", "correction", "site", "given"),
    "baseline",
}
_DECISIVE_READING = {"label", "label_map", "map", "missing", "image", "text", "time", "event"}


def identify(card: Card, weights: Mapping[str, Tensor], study: str | None = None) -> Card:
    """Name a finished model. A site's own keeps the study and the federation's id of its source."""
    source = card.identity.federation_model_id
    content = card.model_dump(mode="json", include=_DECISIVE, exclude_defaults=True)
    if card.findings:
        dump = partial(Fitted.model_dump, mode="json", include=_DECISIVE, exclude_defaults=True)
        content["findings"] = {name: dump(own) for name, own in card.findings.items()}
    content |= card.reading.model_dump(include=_DECISIVE_READING, exclude_defaults=True)
    # A function's name may hold for one process only.
    content |= {"model": None if card.probe else card.model}
    content |= {"weights": source or hash_weights(weights)}
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    identity = Identity(
        outcome=task_of(card.data_schema).name_outcome(card),
        study=study or card.identity.study,
        # A letter comes first, so that no reader of a CSV takes an id for a number.
        model_id="abcdef"[int(digest[-8:], 16) % 6] + digest[: _DIGITS - 1],
        federation_model_id=source,
    )
    return card.model_copy(update={"identity": identity})


def as_source(card: Card) -> Card:
    """The card from which to fit a site's own. That model then names the federation's."""
    if card.site:
        return card
    source = Identity(study=card.identity.study, federation_model_id=card.identity.model_id)
    return card.model_copy(update={"identity": source})


def open_model(path: Path, site: str | None = None) -> tuple[dict[str, Tensor], Card]:
    """The weights and the card, or a simulated site's card, with an identity whatever its age."""
    weights, card = load_model(path)
    if not card.identity.model_id:
        card = identify(card, weights)
    if site not in (None, card.site) and card.is_finished:
        card = identify(find_site_card(path.parent, as_source(card), site), weights)
    return weights, card


def hash_weights(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        digest.update(json.dumps([name, tensor.shape, str(tensor.dtype)]).encode())
        flat = tensor.detach().cpu().contiguous().reshape(-1)
        digest.update(flat.view(torch.uint8).numpy().data if len(flat) else b"")
    return digest.hexdigest()
