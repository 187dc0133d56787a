"""Reading a training reply, and refusing one that would corrupt the model."""

import math
from dataclasses import dataclass

from flwr.app import ArrayRecord, Message, MetricRecord

from nucfl.protocol.records import EXAMPLES, EXTRA, Arrays, from_record, records_of
from nucfl.strategies.layout import Layout

# No classifier that is still learning has such a loss, although its weights may be finite.
DIVERGED_LOSS = 1e6


@dataclass(frozen=True)
class Reply:
    arrays: Arrays
    extras: dict[str, Arrays]
    examples: int
    metrics: dict[str, float]


def read_reply(reply: Message, layout: Layout, examples_key: str = EXAMPLES) -> Reply:
    """ValueError, with the reason, if the update must be left out."""
    if reply.has_error():
        raise ValueError(reply.error.reason or f"it failed with Flower's code {reply.error.code}")
    metrics = {
        key: value
        for record in records_of(reply.content, MetricRecord).values()
        for key, value in record.items()
        if not isinstance(value, list)
    }
    examples = metrics.get(examples_key)
    if examples is None or not 1 <= examples < 2**53 or examples != int(examples):
        raise ValueError(f"its {examples_key} is {examples}, not a whole number from 1 up")

    records = records_of(reply.content, ArrayRecord)
    models = [record for name, record in records.items() if not name.startswith(EXTRA)]
    if len(models) != 1:
        raise ValueError(f"its reply holds {len(models)} models, not one")
    arrays = from_record(models[0])
    layout.check(arrays)
    extras = {
        name.removeprefix(EXTRA): from_record(record)
        for name, record in records.items()
        if name.startswith(EXTRA)
    }
    for extra in extras.values():
        layout.check(extra, with_buffers=False)
    if not math.isfinite(loss := metrics.get("loss", 0.0)) or loss > DIVERGED_LOSS:
        raise ValueError(f"its loss is {loss:.3g}, so its training diverged")
    if not 0 <= metrics.get("beta", 0.0) < math.inf:
        raise ValueError(f"its beta is {metrics['beta']}")
    return Reply(arrays, extras, int(examples), metrics)
