"""Experiment trackers, which listen to a run and can never hold it up."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from nucfl.errors import InputError, missing_extra, suggestion

if TYPE_CHECKING:
    from nucfl.runs.events import Listener
    from nucfl.tracking.tracker import Tracker

log = logging.getLogger("nucfl")

# Each is a module here, with its class, and has a folder of its name in a run that it tracks.
TRACKERS = {"mlflow": "MlflowTracker", "tensorboard": "TensorBoardTracker"}


@contextmanager
def track_run(names: Sequence[str], resumed: Path | None) -> Iterator[list["Listener"]]:
    """Yield a listener for each of `names`, and for each tracker that the `resumed` run had."""
    kinds = {name: _import_tracker(name) for name in names}
    for name in TRACKERS:
        if resumed and (resumed / name).is_dir() and name not in kinds:
            try:
                kinds[name] = _import_tracker(name)
            except InputError as error:
                log.warning(f"This run goes on without its tracker. {error}")

    from nucfl.tracking.tracker import Relay

    with ExitStack() as stack:
        yield [stack.enter_context(Relay(name, kind)) for name, kind in kinds.items()]


def _import_tracker(name: str) -> type["Tracker"]:
    if name not in TRACKERS:
        raise InputError(f"There is no tracker {name!r}. {suggestion(str(name), TRACKERS)}")
    try:
        kind: type[Tracker] = getattr(import_module(f"{__name__}.{name}"), TRACKERS[name])
    except ImportError as error:
        raise missing_extra(f"Tracking needs {name} ({error})", "tracking") from error
    return kind
