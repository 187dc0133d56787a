"""model.safetensors: an ordinary state dict, whose metadata holds all else needed to predict."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import Field
from safetensors.torch import save
from torch import Tensor

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.site_correction import SiteCorrection
from nucfl.config.data import ReadOptions
from nucfl.data.schema.schema import Schema
from nucfl.evaluation.thresholds import Thresholds
from nucfl.models.trial import Probe
from nucfl.runs.folder import header, read_tensors
from nucfl.runs.migrations import migrate_model_1
from nucfl.runs.records import Scope
from nucfl.runtime.files import write_atomically

FORMAT = 2


class Card(Thresholds):
    """The metadata of a model file. Its field names are stored, so a change needs a migration."""

    model: str
    probe: Probe | None = None  # of a model that was given as a function
    data_schema: Schema
    reading: ReadOptions
    calibrator_method: str = "none"
    calibrator_values: dict[str, list[Any]] = Field(default_factory=dict)
    scope: dict[str, Scope] = Field(default_factory=dict)  # as in the summary
    # These describe the probabilities before any correction: their mean on the federation's
    # holdout, and their histograms on the holdout of the population that this model is for.
    class_mix: list[float] | None = None
    class_mix_rows: int = 0
    held_out: list[dict[int, int]] | None = None
    is_finished: bool = True  # not in a failed run's last weights
    site: str | None = None  # whose own model this is
    correction: SiteCorrection | None = None

    @property
    def calibrator(self) -> Calibrator:
        return self.federation_calibrator.model_copy(update={"correction": self.correction})

    @property
    def federation_calibrator(self) -> Calibrator:
        return Calibrator(method=self.calibrator_method, values=self.calibrator_values)


def save_model(path: Path, state_dict: Mapping[str, Tensor], card: Card) -> None:
    write_atomically(path, save(dict(state_dict), header(FORMAT, card)))


def load_model(path: Path) -> tuple[dict[str, Tensor], Card]:
    return read_tensors(path, "pt", FORMAT, Card, [partial(migrate_model_1, path)])
