"""`nucfl.run` and `nucfl.load`."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nucfl.errors import InputError
from nucfl.runs.folder import fresh_path
from nucfl.server.experiment import Source, config_for_resume, load_config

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
    if resume and out is None:
        raise InputError("To resume, name the run's folder as out.")
    folder = fresh_path() if out is None else Path(out)
    checked = config_for_resume(folder, config) if resume else load_config(config)

    from nucfl.engines.simulation import simulate
    from nucfl.report import write_report

    summary = simulate(checked, folder, engine, resume, ray_address=ray_address)
    write_report(folder)
    return {**summary, "out": str(folder)}


def load(run: str | PathLike[str]) -> "Model":
    """The finished model of a run, with `classes` and `predict_proba`."""
    from nucfl.predict import Model

    return Model.load(Path(run))
