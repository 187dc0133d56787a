"""NumPy arrays in and out of Flower's records, with as few copies as possible."""

import io
import math
from collections.abc import Collection, Mapping
from functools import lru_cache
from tokenize import TokenError
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from flwr.app import Array, ArrayRecord, RecordDict
from numpy.lib import format as npy
from numpy.typing import NDArray
from safetensors import SafetensorError

from nucfl.protocol import rounding

Arrays = dict[str, NDArray[Any]]
Kind = TypeVar("Kind")

# The record names that Flower's own strategies use.
ARRAYS, CONFIG, METRICS = "arrays", "config", "metrics"
EXAMPLES = "num-examples"
# What nucfl's strategies add.
ALGORITHM, PENALTY, PREVIOUS_UPDATE = "nucfl-algorithm", "nucfl-penalty", "nucfl-previous-update"
EXTRA = "nucfl-extra."
CHANGE = "nucfl-change"  # in place of ARRAYS: the parameters that were sent, less the trained ones
FROZEN = "nucfl-frozen"
FOLDS = "nucfl-folds"  # the coefficients of the fit without each fold, by its name
UPDATE_NORM = "nucfl-update-norm"  # worked out by the server, unless the update is masked
EFFECTIVE_STEPS, KEEPS_STATE = "effective-steps", "keeps-state"
NPY, _ROUNDED = "numpy.ndarray", "nucfl.8-bit"  # how an array's bytes are read


def records_of(content: RecordDict, kind: type[Kind]) -> dict[str, Kind]:
    # Flower's `array_records` and its like form a reference cycle, which keeps a whole message
    # in memory until the next full garbage collection.
    return {name: record for name, record in content.items() if isinstance(record, kind)}


def to_record(arrays: Mapping[str, NDArray[Any]], rounded: Collection[str] = ()) -> ArrayRecord:
    """The arrays that `rounded` names travel in 8 bits a value, and arrive as float32."""
    return ArrayRecord(
        {k: (_encode_rounded if k in rounded else _encode)(array) for k, array in arrays.items()}
    )


def from_record(record: ArrayRecord) -> Arrays:
    """Read-only views of a record's arrays. ValueError if one is malformed."""
    return {name: _decode(array) for name, array in record.items()}


_name_of = lru_cache(str)  # NumPy is slow to spell a dtype


def _encode(array: NDArray[Any]) -> Array:
    array = np.asarray(array, order="C")
    data = b"".join([_header(array.dtype, array.shape), array.reshape(-1).view(np.uint8).data])
    return Array(_name_of(array.dtype), array.shape, NPY, data)


def _encode_rounded(array: NDArray[Any]) -> Array:
    return Array("float32", array.shape, _ROUNDED, rounding.to_bytes(array))


def _decode(array: Array) -> NDArray[Any]:
    if array.stype == _ROUNDED:
        return rounding.from_bytes(array.data, max(0, math.prod(array.shape))).reshape(array.shape)
    start = 10 + int.from_bytes(array.data[8:10], "little")
    shape, fortran, dtype = _parse_header(array.data[:start])
    if dtype.kind not in "biuf":
        raise ValueError("an array does not hold numbers")
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != len(array.data) - start:
        raise ValueError("an array's length does not match its shape")
    values = np.frombuffer(array.data, dtype, offset=start)
    return values.reshape(shape, order="F" if fortran else "C")


# Every site's arrays have the same few .npy headers, which are slow to write and to parse.
@lru_cache(maxsize=1024)
def _header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    stream = io.BytesIO()
    npy.write_array_header_1_0(stream, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return stream.getvalue()


@lru_cache(maxsize=1024)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    stream = io.BytesIO(header)
    if npy.read_magic(stream) != (1, 0):
        raise ValueError("an array has an unknown encoding")
    try:
        return npy.read_array_header_1_0(stream)
    except (TokenError, SyntaxError, TypeError) as error:
        raise ValueError("an array has a malformed header") from error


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


def size_of(content: RecordDict) -> int:
    """In bytes, without Flower's framing."""
    # Flower's own count_bytes raises on an empty value, which a site could send.
    return sum(map(size_of_values, content.values()))


def size_of_values(record: Mapping[str, object]) -> int:
    size = 0
    for key, value in record.items():
        payload = value.data if isinstance(value, Array) else value
        size += len(key) + (len(payload) if isinstance(payload, str | bytes) else 8)
    return size


def size_of_arrays(arrays: Arrays, rounded: Collection[str]) -> int:
    """That of their record, without making it."""
    size = 0
    for name, array in arrays.items():
        whole = len(_header(array.dtype, array.shape)) + array.nbytes
        size += len(name) + (rounding.count_bytes(array.size) if name in rounded else whole)
    return size
