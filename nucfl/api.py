"""`nucfl.run` and `nucfl.load`."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nucfl.engines.launch import launch, prepare
from nucfl.server.experiment import Source

if TYPE_CHECKING:
    from nucfl.predict import Model


def run(
    config: Source = None,
    out: str | PathLike[str] | None = None,
    engine: str = "ray",
    *,
    resume: bool = False,
    ray_address: str | None = None,
) -> dict[str, Any]:
    """Simulate a federation, write its run folder, and return what summary.json holds, plus `out`.

    `config` is the path of a TOML file, or a dict with the same tables or with dotted keys.
    """
    folder = None if out is None else Path(out)
    checked = prepare(config, (), folder, resume)

    from nucfl.engines.simulation import Simulation

    finished = launch(checked, Simulation(engine, ray_address), folder, resume)
    return {**finished.summary.model_dump(), "out": str(finished.out)}


def load(run: str | PathLike[str], site: str | None = None) -> "Model":
    """The finished model of a run, with `classes` and `predict_proba`.

    With `site`, that simulated site's own. A real site's --out folder is opened like a run.
    """
    from nucfl.predict import Model

    return Model.load(Path(run), site)
