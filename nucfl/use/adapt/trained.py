"""Telling whether a file holds rows that a model was trained on.

No model's file says anything of single rows. So a real site keeps a hash of each of its own, beside
its model and in its home. Otherwise the run's files are read again, if they are where they were.
"""

import filecmp
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from safetensors.numpy import save
from torch import Tensor

from nucfl.client.rows import SiteRows, divide
from nucfl.config.given import GIVEN
from nucfl.config.sections import Config
from nucfl.config.settings import validate
from nucfl.data.dataset import Dataset
from nucfl.data.people.copies import RowHashes
from nucfl.data.people.signs import Ids
from nucfl.data.schema.schema import Schema
from nucfl.data.simulation import read_simulated_data
from nucfl.data.splits import SiteData
from nucfl.errors import InputError, visible
from nucfl.models.backbones.chosen import choose_backbone
from nucfl.runs.folder import RunFolder
from nucfl.runs.migrations import migrate_config
from nucfl.runs.model import Card, read_site_summary
from nucfl.runs.stored import header, read_tensors
from nucfl.runtime.files import write_atomically, writing
from nucfl.runtime.home import home_folder, make_home
from nucfl.tasks.identity import hash_weights
from nucfl.use.predict import Model

FORMAT = 1
RECORD = "training-rows.safetensors"
_FEWEST_ROWS = 20  # two smaller files may be equal by chance
_FALSE_STOPS = 1e-6
# Another site's patients may have these rare rows more often than this site's own do.
_MARGIN = 2
_DROPPED_BITS = 13  # of a float's 23, since a copy may have been saved with fewer digits
_FEATURES = 8  # of a backbone's. They tell rows apart, and more would differ between passes


class _Facts(BaseModel):
    weights: str  # their hash, which every model of one run shares


@dataclass(frozen=True)
class TrainingRows:
    """Hashes of the inputs in one site's file. A copy may have other labels, or none."""

    trained: Ids
    others: Ids

    @classmethod
    def of(cls, data: SiteData, schema: Schema) -> Self:
        train, *others = (
            hash_rows(rows.conform(schema), schema) if len(rows) else np.zeros(0, np.int64)
            for rows in (data.train, data.holdout, data.test)
        )
        return cls(np.sort(train), np.sort(np.concatenate(others)))

    def count_in(self, new: Ids) -> int:
        """How many of the new rows were trained on, or 0 if chance explains those that match.

        Patients with few inputs match by chance. So only rows that training had once are counted,
        and those that it had twice say how often new patients match them (Good 1953).
        """
        from scipy.special import bdtrc

        values, counts = np.unique_counts(self.trained)
        single, twice = values[counts == 1], np.count_nonzero(counts == 2)
        copies = (self.trained, np.sort(np.concatenate([self.trained, self.others])))
        is_copy = len(new) >= _FEWEST_ROWS and any(np.array_equal(np.sort(new), c) for c in copies)
        if matched := np.count_nonzero(np.isin(single, new)):
            each = _MARGIN * len(new) * 2 * (twice + 1) / (len(self.trained) * len(single))
            is_copy |= bool(bdtrc(matched - 1, len(single), -np.expm1(-each)) < _FALSE_STOPS)
        return int(np.isin(new, values).sum()) * is_copy


def hash_rows(rows: Dataset, schema: Schema) -> Ids:
    """The rows have the schema's layout."""
    x = rows.x
    if x.ndim == 2 and not (schema.backbone and schema.codes):
        values = np.asarray(x, np.float32)[:, : _FEATURES if schema.backbone else None]
        bits = np.ascontiguousarray(values).view(np.uint32) + np.uint32(1 << _DROPPED_BITS - 1)
        x = (bits >> _DROPPED_BITS << _DROPPED_BITS).view(np.float32)
    return RowHashes(replace(rows, x=x, columns=())).ids


def record_training(rows: SiteRows, weights: Mapping[str, Tensor], card: Card) -> dict[str, bytes]:
    """Write a real site's record into its home, and return the copy for its model's folder."""
    if not len(rows.data.train):
        return {}
    facts = _Facts(weights=hash_weights(weights))
    arrays: dict[str, NDArray[np.int64]] = vars(TrainingRows.of(rows.data, card.data_schema))
    content = save(arrays, header(FORMAT, facts))
    path = make_home() / "trained" / facts.weights[:32] / f"{card.identity.model_id}.safetensors"
    with writing(path):
        write_atomically(path, content, mode=0o600)
    return {RECORD: content}


def find_origin(run: Path) -> str | None:
    """The path of the simulation or of the real site's file that this folder's model came from."""
    folder = RunFolder(run)
    if folder.site_path.is_file():
        return read_site_summary(run).data
    return visible(run.resolve()) if folder.config_path.is_file() else None


def count_trained(model: Model, new: Dataset, path: Path, run: Path, out: Path) -> int:
    """How many of the rows in `path` the model in the folder `run` is known to be trained on."""
    schema, origin = model.card.data_schema, find_origin(run)
    weights = model.state_dict()
    if model.card.given:  # it wraps the weights that another run trained
        weights = {name.removeprefix("model."): tensor for name, tensor in weights.items()}
    known = list(_read_records(hash_weights(weights), (run, out)))
    files: Sequence[Path] = ()
    # Files that have moved, or that can no longer be read as they were, show no more than bytes.
    with suppress(InputError):
        if origin and RunFolder(Path(origin)).config_path.is_file():
            if config := _read_training_config(Path(origin)):
                named = map(Path, config.data.sites or [config.data.source])
                files = [
                    p for p in named if p.exists() and not config.evaluation.is_external(p.stem)
                ]
                known += _read_simulation(config, files, schema) if files else []
        elif origin and not (known or model.card.given) and Path(origin).exists():
            whole = model.read((files := [Path(origin)])[0], keep="inputs")
            known.append(TrainingRows(np.sort(hash_rows(whole, schema)), np.zeros(0, np.int64)))
    hashes = hash_rows(new, schema)
    if not known:
        return len(new) * any(p.samefile(path) or filecmp.cmp(p, path, False) for p in files)
    return max(own.count_in(hashes) for own in known)


def _read_training_config(run: Path) -> Config | None:
    """That of the run which trained the weights. A given model's was an earlier one, or none."""
    seen = set()
    while RunFolder(run).config_path.is_file() and run.resolve() not in seen:
        seen.add(run.resolve())
        config = validate(Config, migrate_config(RunFolder(run).config_values()))
        if config.model.name != GIVEN:
            return config
        if not config.model.source:
            break
        source = Path(config.model.source)
        run = source.parent if source.is_file() else source
        run = Path(find_origin(run) or run)
    return None


def _read_records(weights: str, folders: Sequence[Path]) -> Iterator[TrainingRows]:
    """A folder's record may have moved with an earlier model, or be inside with another outcome."""
    paths = [*(home_folder() / "trained" / weights[:32]).glob("*.safetensors")]
    paths += [p for one in folders for depth in range(3) for p in one.glob("*/" * depth + RECORD)]
    for path in paths:
        arrays, facts = read_tensors(path, "np", FORMAT, _Facts)
        if facts.weights == weights:
            yield TrainingRows(**arrays)


def _read_simulation(config: Config, files: Sequence[Path], schema: Schema) -> list[TrainingRows]:
    """Each site's rows, and all of them together, since a file may hold several sites' or parts."""
    sites = [str(path) for path in files] if config.data.sites else []
    source = config.data.model_copy(update={"sites": sites, "test_source": None})
    backbone, options = choose_backbone(config, schema), config.read_options()
    data = read_simulated_data(source, config.seed, backbone, options=options)
    if data.test or config.data.test_source:  # the sites then kept no test rows
        config = config.model_copy(update={"data": source.model_copy(update={"test": 0})})
    known = [TrainingRows.of(divide(rows, n, config), schema) for n, rows in data.sites.items()]
    parts = zip(*((own.trained, own.others) for own in known), strict=True)
    return [*known, TrainingRows(*(np.sort(np.concatenate(part)) for part in parts))]
