"""model.safetensors: an ordinary state dict, whose metadata holds all else needed to predict."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field
from safetensors.torch import save
from torch import Tensor

from nucfl.calibration.calibrator import Calibrator
from nucfl.config.data import Reading
from nucfl.data.schema import Schema
from nucfl.runs.records import Scope
from nucfl.runs.tensor_files import header, read_tensors
from nucfl.runtime.files import write_atomically

FORMAT = 1


class Card(BaseModel):
    model: str
    data_schema: Schema
    reading: Reading
    calibrator_method: str = "none"
    calibrator_values: dict[str, list[Any]] = Field(default_factory=dict)
    max_error: float | None = None
    accept_threshold: float | None = None
    coverage: float | None = None
    set_threshold: float | None = None
    scope: dict[str, Scope] = Field(default_factory=dict)  # as in the summary

    @property
    def calibrator(self) -> Calibrator:
        return Calibrator(method=self.calibrator_method, values=self.calibrator_values)


def save_model(path: Path, state_dict: Mapping[str, Tensor], card: Card) -> None:
    write_atomically(path, save(dict(state_dict), header(FORMAT, card)))


def load_model(path: Path) -> tuple[dict[str, Tensor], Card]:
    return read_tensors(path, "pt", FORMAT, Card)
