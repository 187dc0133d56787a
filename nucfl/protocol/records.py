"""NumPy arrays in and out of Flower's records, with as few copies as possible."""

import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from flwr.app import Array, ArrayRecord, Message
from numpy.lib import format as npy
from numpy.typing import NDArray
from safetensors import SafetensorError

Arrays = dict[str, NDArray[Any]]

# The record names that Flower's own strategies use.
ARRAYS, CONFIG, METRICS = "arrays", "config", "metrics"
EXAMPLES = "num-examples"
# What nucfl's strategies add.
ALGORITHM, PENALTY, PREVIOUS_UPDATE = "nucfl-algorithm", "nucfl-penalty", "nucfl-previous-update"
EXTRA = "nucfl-extra."
EFFECTIVE_STEPS = "effective-steps"


def to_record(arrays: Mapping[str, NDArray[Any]]) -> ArrayRecord:
    return ArrayRecord({name: _encode(array) for name, array in arrays.items()})


def from_record(record: ArrayRecord) -> Arrays:
    """Read-only views of a record's arrays. ValueError if one is malformed."""
    return {name: _decode(array) for name, array in record.items()}


def _encode(array: NDArray[Any]) -> Array:
    array = np.asarray(array, order="C")
    header = io.BytesIO()
    npy.write_array_header_1_0(header, npy.header_data_from_array_1_0(array))
    data = b"".join([header.getvalue(), array.reshape(-1).view(np.uint8).data])
    return Array(str(array.dtype), array.shape, "numpy.ndarray", data)


def _decode(array: Array) -> NDArray[Any]:
    stream = io.BytesIO(array.data)
    if npy.read_magic(stream) != (1, 0):
        raise ValueError("an array has an unknown encoding")
    shape, fortran, dtype = npy.read_array_header_1_0(stream)
    if dtype.kind not in "biuf":
        raise ValueError("an array does not hold numbers")
    values = np.frombuffer(array.data, dtype, math.prod(shape), stream.tell())
    return values.reshape(shape, order="F" if fortran else "C")


def pack(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    """Many small arrays as one value, because Flower's cost is per array."""
    return safetensors.numpy.save({k: np.asarray(v, order="C") for k, v in arrays.items()})


def unpack(packed: object) -> Arrays:
    if not isinstance(packed, bytes):
        raise ValueError("the packed arrays are missing")
    try:
        return safetensors.numpy.load(packed)
    except (SafetensorError, KeyError, TypeError) as error:
        raise ValueError("the packed arrays are malformed") from error


def size_of(message: Message) -> int:
    """The bytes of a message's content, without Flower's framing."""
    if not message.has_content():
        return 0
    return sum(record.count_bytes() for record in message.content.values())
