"""Reading and labelling files that carry a format number."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ValidationError

from nucfl.errors import InputError
from nucfl.runtime import files

if TYPE_CHECKING:
    pass

from collections.abc import Callable, Sequence

from safetensors import SafetensorError, safe_open

Stored = TypeVar("Stored", bound=BaseModel)


class _Versioned(BaseModel, defer_build=True):
    format: object = None


def read_json(path: Path, kind: type[Stored], number: int) -> Stored:
    """Read a file whose format is at most `number`."""
    text = path.read_bytes()
    files.check_format(parse_stored(_Versioned, text, path).format, number, path)
    return parse_stored(kind, text, path)


def parse_stored(kind: type[Stored], text: bytes, path: Path) -> Stored:
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = " ".join([*map(str, problem["loc"]), problem["msg"]])
        raise InputError(f"{path} is damaged ({cause}). Restore it from a copy.") from error


def header(number: int, metadata: BaseModel) -> dict[str, str]:
    # There is one key, because safetensors orders several at random and files must be reproducible.
    return {"nucfl": f'{{"format": {number}, "content": {metadata.model_dump_json()}}}'}


def read_tensors(
    path: Path,
    framework: str,
    number: int,
    kind: type[Stored],
    migrations: Sequence[Callable[[dict[str, Any]], None]] = (),
) -> tuple[dict[str, Any], Stored]:
    """Return the arrays and the metadata. Each migration raises it by one format, from 1 on."""
    if not path.is_file():
        raise InputError(f"There is no {path}. Name the folder that a run wrote.")
    try:
        with files.under_utf8_name(path) as name, safe_open(name, framework) as file:
            stored = files.parse_json((file.metadata() or {})["nucfl"])
            files.check_format(stored["format"], number, path)
            for migrate in migrations[stored["format"] - 1 :]:
                migrate(stored["content"])
            metadata = kind.model_validate_json(json.dumps(stored["content"]))
            return {key: file.get_tensor(key) for key in list(file.keys())}, metadata
    except InputError:
        raise
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, or nucfl did not write it ({type(error).__name__}). "
            "Restore it from a copy."
        ) from error
