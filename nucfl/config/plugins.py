"""A user's own model, loss or algorithm. Only its name is ever stored.

One that can be imported is named `module:name`. A model's function from a notebook's cell or a
script, or a lambda, is named `<name>:token`, which stands for it in this process alone.
"""

import copy
import re
import secrets
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from nucfl.errors import Fault, InputError, suggestion

Function = Callable[..., Any]

_FUNCTIONS: dict[str, Function] = {}


def is_custom(name: str) -> bool:
    return ":" in name


def look_up(key: str, name: str, built_in: Mapping[str, Any]) -> Any:
    """Return the object that `name`, the value of the config key `key`, stands for."""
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


def is_local(name: str) -> bool:
    return bool(re.fullmatch(r"<.*>:\w+", name))


def name_function(function: object) -> str:
    # A torch.nn.Module is callable too, but it cannot make a model for each site.
    if not callable(function) or (hasattr(function, "forward") and not isinstance(function, type)):
        raise InputError(
            "The model should be a function of (shape, classes) that builds a torch.nn.Module, "
            f"not a {type(function).__name__}. For a model that exists already, pass "
            "lambda shape, classes: net."
        )
    home, label = getattr(function, "__module__", ""), getattr(function, "__name__", "function")
    module = sys.modules.get(home)
    importable = home != "__main__" and getattr(module, "__spec__", None)
    if importable and getattr(module, label, None) is function:
        return f"{home}:{label}"
    name = f"<{label.strip('<>')}>:{secrets.token_hex(4)}"
    _FUNCTIONS[name] = function
    return name


def find_function(name: str) -> Function:
    """Return the function. A later process finds it by name in its own notebook or script."""
    label = name[1 : name.rindex(">")]
    function = _FUNCTIONS.get(name, getattr(sys.modules.get("__main__"), label, None))
    if not callable(function):
        raise InputError(
            f"model.name: {name} stands for a function that was given to nucfl.run, and a run "
            "stores no code. Pass it again, as model= to nucfl.load or nucfl.run. For the command "
            "line, move it into a module, and resume the run once from Python with it as model=.",
            public=Fault("bad-model", "model.name"),
        )
    # Each call makes a copy, since the function may return one module that sites must not share.
    return lambda shape, classes: copy.deepcopy(function(shape, classes))


def export_functions(name: str) -> dict[str, Function]:
    """Return the functions that another process needs in order to find the model `name`."""
    return {name: find_function(name)} if is_local(name) else {}


def import_functions(functions: Mapping[str, Function]) -> None:
    _FUNCTIONS.update(functions)
