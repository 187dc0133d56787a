"""A whole federation on this machine, or on a Ray cluster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from nucfl.config.sections import Config
from nucfl.engines.ray_start import check_ray, is_ray_running, start_ray
from nucfl.errors import InputError, suggestion
from nucfl.runs.folder import RunFolder

if TYPE_CHECKING:
    from nucfl.data.memory import InMemory
    from nucfl.server.app import Started

ENGINES = ("auto", "ray", "inline")


@dataclass(frozen=True)
class Simulation:
    """An engine, for `launch`."""

    engine: str
    ray_address: str | None = None
    given: Sequence["InMemory"] = ()

    def __post_init__(self) -> None:
        if self.engine not in ENGINES:
            hint = suggestion(self.engine, ENGINES)
            raise InputError(f"There is no engine {self.engine!r}. {hint}")
        if self.engine == "inline" and self.ray_address:
            raise InputError("A Ray address needs the ray engine.")
        if self.engine == "ray" or self.ray_address:
            check_ray()

    @contextmanager
    def __call__(self, config: Config, folder: RunFolder) -> Iterator["Started"]:
        engine = self.engine
        if engine == "auto" and (self.ray_address or is_ray_running()):
            engine = "ray"
        # PyTorch and Ray each take seconds to start, so they do it side by side.
        load = partial(import_module, "nucfl.engines.local_run")
        with start_ray(self.ray_address, meanwhile=load) if engine == "ray" else nullcontext():
            from nucfl.engines.local_run import start_sites

            with start_sites(config, folder, self.given, engine, not self.ray_address) as started:
                yield started
