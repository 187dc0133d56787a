"""Reading a training reply, and refusing one that would corrupt the model."""

import math

from flwr.app import ArrayRecord, Message, MetricRecord

from nucfl.protocol.faults import ReplyError, read_error
from nucfl.protocol.records import EXAMPLES, EXTRA, Arrays, from_record, records_of
from nucfl.strategies.layout import Layout, has_overflowed

# No classifier that is still learning has such a loss, although its weights may be finite.
DIVERGED_LOSS = 1e6


def read_metrics(reply: Message, examples_key: str = EXAMPLES) -> dict[str, float]:
    """Like the readers below, it raises ValueError with the reason to leave the update out."""
    if reply.has_error():
        raise read_error(reply.error)
    metrics = {
        key: value
        for record in records_of(reply.content, MetricRecord).values()
        for key, value in record.items()
        if not isinstance(value, list)
    }
    examples = metrics.get(examples_key)
    if examples is None or not 1 <= examples < 2**53 or examples != int(examples):
        raise ValueError(f"its {examples_key} is {examples}, not a whole number from 1 up")
    if not math.isfinite(loss := metrics.get("loss", 0.0)) or loss > DIVERGED_LOSS:
        size = "NaN" if math.isnan(loss) else f"{loss:.3g}"
        raise ReplyError(f"its loss is {size}, so its training diverged", "diverged")
    if not 0 <= metrics.get("beta", 0.0) < math.inf:
        raise ValueError(f"its beta is {metrics['beta']}")
    return metrics


def read_model(reply: Message, layout: Layout) -> Arrays:
    records = records_of(reply.content, ArrayRecord)
    models = [record for name, record in records.items() if not name.startswith(EXTRA)]
    if len(models) != 1:
        raise ValueError(f"its reply holds {len(models)} models, not one")
    return read_arrays(models[0], layout.arrays)


def read_extras(reply: Message, layout: Layout) -> Arrays:
    like = {name: layout.arrays[name] for name in layout.parameters}
    return {
        name.removeprefix(EXTRA): layout.flatten(read_arrays(record, like))
        for name, record in records_of(reply.content, ArrayRecord).items()
        if name.startswith(EXTRA)
    }


def read_arrays(record: ArrayRecord, like: Arrays) -> Arrays:
    arrays = from_record(record)
    if arrays.keys() != like.keys():
        raise ValueError("its arrays have other names than the model's")
    for name, array in arrays.items():
        if array.shape != like[name].shape:
            raise ValueError(f"its array {name} has shape {array.shape}, not {like[name].shape}")
        if has_overflowed(array, like[name]):
            text = "its update holds NaN or infinity, so its training diverged"
            raise ReplyError(text, "diverged")
    return arrays
