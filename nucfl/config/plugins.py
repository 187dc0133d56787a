"""A user's own model, loss or algorithm, named as `module:name`."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from nucfl.config.functions import find_function, is_local
from nucfl.errors import Fault, InputError, suggestion


def is_custom(name: str) -> bool:
    return ":" in name


def look_up(key: str, name: str, built_in: Mapping[str, Any]) -> Any:
    """What the config key `key` means by `name`."""
    if name in built_in:
        return built_in[name]
    if is_local(name):
        return find_function(name)
    if not is_custom(name):
        raise InputError(
            f"{key}: there is no {name!r}. {suggestion(name, built_in)} "
            "Your own is written module:name."
        )
    module, _, attribute = name.partition(":")
    try:
        return getattr(import_module(module), attribute)
    except Exception as error:  # importing runs the user's code, which may raise anything
        raise InputError(
            f"{key}: cannot import {name} ({type(error).__name__}: {error}). "
            "Put the module in the working folder or on PYTHONPATH.",
            public=Fault("bad-model", key),
        ) from error
