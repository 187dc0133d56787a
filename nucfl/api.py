"""`nucfl.run` and `nucfl.load`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nucfl.config.data import Data
from nucfl.config.plugins import Function, name_function
from nucfl.config.values import merge_config, nest_keys
from nucfl.engines.launch import Simulation, launch, prepare
from nucfl.errors import InputError
from nucfl.runs.folder import RunFolder
from nucfl.study.config import Source, read_values

if TYPE_CHECKING:
    from nucfl.data.memory import InMemory
    from nucfl.runs.events import Event
    from nucfl.use.predict import Model

log = logging.getLogger("nucfl")


def run(
    config: Source = None,
    out: str | PathLike[str] | None = None,
    engine: str = "auto",
    *,
    resume: bool = False,
    ray_address: str | None = None,
    data: Any = None,
    model: Function | None = None,
    on_event: Callable[[dict[str, Any]], object] | None = None,
    track: str | Sequence[str] | None = None,
) -> dict[str, Any]:
    """Simulate a federation, write its run folder, and return what summary.json holds, plus `out`.

    config: the path of a TOML file, or a dict with the same tables or with dotted keys.
    data: a DataFrame, an (x, y) pair, or a dict of them by site, in place of the config's files.
    model: a function of (shape, classes) that builds a torch.nn.Module, in place of model.name.
    on_event: gets a dict whose "event" is "started", "round", "evaluated" or "finished".
    track: "mlflow", "tensorboard", or a list of both.

    A run folder holds neither rows nor code, so a resume takes `data` and `model` again.

    >>> import nucfl
    >>> summary = nucfl.run({"rounds": 2, "data.clients": 3}, out="digits")
    >>> summary["rounds"], summary["calibrated"]["accuracy"] > 0.8
    (2, True)
    """
    from nucfl.data.memory import hold_data

    if not (on_event is None or callable(on_event)):
        raise InputError("on_event should be a function that takes one dict.")
    folder = None if out is None else Path(out)
    given = [] if data is None else hold_data(data)
    checked = prepare(_fill_config(config, given, model), (), folder, resume)

    from nucfl.runs.events import RunStarted
    from nucfl.tracking import track_run

    started: list[RunFolder] = []

    def listen(event: "Event") -> None:
        if isinstance(event, RunStarted):
            started.append(RunFolder(event.out))
        if on_event:
            on_event(_describe(event))

    simulation = Simulation(engine, ray_address, given)
    names = [track] if isinstance(track, str) else track or []
    try:
        with track_run(names, folder if resume else None) as trackers:
            finished = launch(checked, simulation, folder, resume, [*trackers, listen])
    except KeyboardInterrupt:
        if started and started[0].checkpoint_path.exists():
            log.warning(
                "Stopped. Finished rounds are saved. To continue, make the same call with "
                f"out={str(started[0].path)!r}, resume=True."
            )
        raise
    return {**finished.summary.model_dump(), "out": str(finished.out)}


def load(
    run: str | PathLike[str],
    site: str | None = None,
    *,
    model: Function | None = None,
    reading: Mapping[str, Any] | None = None,
) -> "Model":
    """Return the finished model of a run, with `classes`, `predict` and `predict_proba`.

    With `site`, it is that simulated site's own. A real site's --out folder is opened like a run.
    `model` is the function that the run was given, for a process that cannot find it by its name.
    `reading` says how to read new rows, with the keys of `predict --set`: {"data.sheet": "New"}.

    >>> import nucfl
    >>> from sklearn.datasets import load_breast_cancer
    >>> table = load_breast_cancer(as_frame=True).frame[["mean radius", "mean texture", "target"]]
    >>> study = {"data.label": "target", "data.clients": 2, "model.name": "regression"}
    >>> model = nucfl.load(nucfl.run(study, data=table)["out"])
    >>> model.classes
    ['0', '1']
    >>> model.predict({"mean radius": 20.5, "mean texture": 25})["label"].item()
    '0'
    >>> model.predict_proba(table[:3]).shape
    (3, 2)
    """
    from nucfl.use.predict import Model

    if not (reading is None or isinstance(reading, Mapping)):
        raise InputError('reading should be a dict, such as {"data.sheet": "New"}.')
    loaded = Model.load(Path(run), site, None if model is None else name_function(model))
    return loaded.reading_as(nest_keys(reading)) if reading else loaded


def _fill_config(config: Source, given: Sequence["InMemory"], model: Function | None) -> Source:
    """Return the config, with names for the arguments that it cannot hold."""
    values = read_values(config, ())
    if model is None and isinstance(section := values.get("model"), Mapping):
        model = section["name"] if callable(section.get("name")) else None
    if model is not None:
        values = merge_config(values, {"model": {"name": name_function(model)}})
    if given:
        # Both keys are set, since the config or the resumed run may name files in either.
        names = [rows.config_value for rows in given]
        source, sites = (names[0], []) if given[0].site is None else (Data().source, names)
        values = merge_config(values, {"data": {"source": source, "sites": sites}})
    return values


def _describe(event: "Event") -> dict[str, Any]:
    """Describe an event with the stored formats' keys, which stay compatible between releases."""
    from nucfl.runs.events import RoundEvaluated, RoundFinished, RunStarted

    if isinstance(event, RunStarted):
        rounds, out = event.config.rounds, str(event.out)
        return {"event": "started", "out": out, "rounds": rounds, "resumed": event.resumed}
    if isinstance(event, RoundFinished):
        return {"event": "round", **event.record.model_dump()}
    if isinstance(event, RoundEvaluated):
        return {"event": "evaluated", "round": event.round, "metrics": dict(event.metrics)}
    return {"event": "finished", **event.summary.model_dump(), "out": str(event.out)}
