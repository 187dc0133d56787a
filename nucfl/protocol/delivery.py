"""The finished model's card, on its way to a site."""

import json
from typing import Any

from flwr.app import ConfigRecord, Message

CARD = "card"
# A site takes these from its plan, which its gate has checked, or has no business knowing them.
NOT_SENT = {"model", "data_schema", "reading", "scope", "held_out"}


def encode_card(text: str) -> ConfigRecord:
    return ConfigRecord({"json": text})


def read_card(message: Message) -> dict[str, Any]:
    fields = json.loads(str(message.content[CARD]["json"]))
    return {name: value for name, value in fields.items() if name not in NOT_SENT}
