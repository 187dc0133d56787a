"""Our safetensors files: arrays, with a format number and one typed JSON value as metadata."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from nucfl.errors import InputError
from nucfl.runtime.files import check_format

Metadata = TypeVar("Metadata", bound=BaseModel)


def header(number: int, metadata: BaseModel) -> dict[str, str]:
    # There is one key, because safetensors orders several at random and files must be reproducible.
    return {"nucfl": f'{{"format": {number}, "content": {metadata.model_dump_json()}}}'}


def read_tensors(
    path: Path,
    framework: str,
    number: int,
    kind: type[Metadata],
    migrations: Sequence[Callable[[dict[str, Any]], None]] = (),
) -> tuple[dict[str, Any], Metadata]:
    """`migrations` each raise the content by one format, from format 1 on."""
    if not path.is_file():
        raise InputError(f"There is no {path}. Name the folder that a run wrote.")
    try:
        with safe_open(path, framework) as file:
            stored = json.loads((file.metadata() or {})["nucfl"])
            check_format(stored["format"], number, path)
            for migrate in migrations[stored["format"] - 1 :]:
                migrate(stored["content"])
            metadata = kind.model_validate_json(json.dumps(stored["content"]))
            return {name: file.get_tensor(name) for name in list(file.keys())}, metadata
    except InputError:
        raise
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, or nucfl did not write it ({type(error).__name__}). "
            "Restore it from a copy."
        ) from error
