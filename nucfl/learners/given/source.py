"""The finished model that model.source names, and what it settles in a study."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from torch import Tensor

from nucfl.config.outcomes import WORDS
from nucfl.config.sections import Config
from nucfl.data.schema.naming import column_key
from nucfl.data.schema.schema import Schema
from nucfl.errors import InputError, NoSourceError
from nucfl.models.backbones.module import split_backbone
from nucfl.models.given import Given, hash_model
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import Card, load_model

# These were about the first run's sites, and those that are ignored are no inputs anyway.
_NOT_TAKEN = {"site_column", "site_map", "limit", "ignore"}
# With other values of these, the same weights would be another model.
_FIXED = ("inputs", "classes", "categories", "bounds", "codes", "image_size")


@dataclass(frozen=True)
class Source:
    path: Path  # of its file
    card: Card
    weights: dict[str, Tensor]  # of its architecture, without a frozen backbone's
    schema: Schema
    given: Given
    hash: str
    backbone: dict[str, Any]  # the keys of [model] that name it, if it has one


def open_source(name: str) -> Source:
    """`name` is that of a run's folder, a site's folder or a model's file."""
    folder = RunFolder(path := Path(name))
    path = path if path.is_file() else folder.model_path
    if not path.is_file():
        cause = "has not finished" if folder.checkpoint_path.exists() else "holds no finished model"
        raise NoSourceError(
            f"model.source: {name} {cause if folder.path.exists() else 'does not exist'}. Name a "
            "finished run's folder, a site's folder, or a model.safetensors."
        )
    stamp = path.stat()
    return _open(path, stamp.st_size, stamp.st_mtime_ns, stamp.st_ctime_ns)


@lru_cache(maxsize=1)
def _open(path: Path, *stamp: int) -> Source:
    """`stamp` is only part of the cache's key, so that a file that has changed is read again."""
    state, card = load_model(path)
    if not card.is_finished:
        raise InputError(f"model.source: {path} is from a run that has not finished.")
    if outcome := card.data_schema.outcome:
        raise InputError(
            f"model.source: {path} predicts {WORDS[outcome.kind]}, and a given model predicts one "
            "class a row. nucfl adapt measures and corrects it at a new site."
        )
    weights, backbone = split_backbone(state) if card.data_schema.backbone else (state, {})
    if card.given:  # it was itself given once, and its calibrators come first
        weights = {name.removeprefix("model."): tensor for name, tensor in weights.items()}
    earlier = card.given.calibrators if card.given else []
    is_calibrated = card.calibrator_method != "none" or card.correction
    given = Given(calibrators=[*earlier, card.calibrator] if is_calibrated else earlier)
    # A floor of 0 would say that this run began before there were floors. One of 1 changes nothing.
    changes = {"min_rows": card.data_schema.min_rows or 1, "rare_classes": [], "is_grouped": False}
    schema = card.data_schema.model_copy(update=changes)
    return Source(path, card, weights, schema, given, hash_model(weights, schema, given), backbone)


def source_of(config: Config) -> Source:
    source = open_source(str(config.model.source))
    _check_hash(source, config.model.source_hash)
    return source


def _check_hash(source: Source, expected: str | None) -> None:
    if expected != source.hash:
        raise InputError(
            f"model.source: {source.path} (hash {source.hash[:12]}) is not the model that this "
            f"study began with or names in model.source_hash ({str(expected)[:12]}). Restore it, "
            "or start a new run without that key."
        )


def fill_from_source(values: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """`values` with the model's own as defaults. `config` is what they come to by themselves."""
    source = open_source(str(config.model.source))
    card, schema = source.card, source.schema
    _check_hash(source, config.model.source_hash or source.hash)
    model = {"source_hash": source.hash, "architecture": _name_code(source, config)}
    model |= {"risk_column": schema.risk_column} if schema.risk_column else {}
    reading = _read_as(source)
    for key in (key for key in _FIXED if key in config.data.model_fields_set):
        own, usual = getattr(config.data, key), reading.get(key)
        if key == "inputs":
            own, usual = sorted(map(column_key, own)), sorted(usual or ())
        if own and own != usual and not schema.risk_column:
            raise InputError(
                f"data.{key} is part of the model in {source.path}, which has "
                f"{usual or 'none'}. Remove it from the study."
            )
    data = reading | dict(values.get("data", {}))
    if config.data.confirm:
        data["confirm"] = list(dict.fromkeys([*reading.get("confirm", []), *config.data.confirm]))
    positive = {} if card.positive is None else {"positive": schema.classes[card.positive]}
    return {
        **values,
        "model": source.backbone | dict(values["model"]) | model,
        "data": data,
        "evaluation": positive | dict(values.get("evaluation", {})),
    }


def _name_code(source: Source, config: Config) -> str:
    """A function that was given to `nucfl.run` has no name that another process knows."""
    card, named = source.card, config.model.architecture
    if card.probe and not named:
        raise InputError(
            f"model.source: {source.path} was trained with a function that was given to nucfl.run. "
            'Put it in a module, and set model.architecture = "module:name".'
        )
    if card.probe and named:
        card.probe.check(named)
    elif named not in (None, card.model):
        raise InputError(
            f"{source.path} names its own model, {card.model}. Remove model.architecture."
        )
    return named or card.model


def _read_as(source: Source) -> dict[str, Any]:
    """The keys of [data] under which a file gives the inputs that the model had in training."""
    card, schema = source.card, source.schema
    # A site's own mapping converts that site's values, and would spoil any other's.
    left_out = _NOT_TAKEN | ({"map", "image_path"} if card.site else set())
    keys = card.reading.model_dump(exclude=left_out, exclude_defaults=True, by_alias=True)
    keys["classes"] = schema.classes
    if schema.columns and not schema.risk_column:
        keys["inputs"] = [column.name for column in schema.columns if column.kind != "empty"]
        coded = [c.name for c in schema.columns if c.categories and c.coded_by_value]
        keys["categorical"] = list(dict.fromkeys([*keys.get("categorical", []), *coded]))
    if schema.risk_column:
        keys.pop("inputs", None)
    if schema.kind == "images" and not schema.backbone:
        keys.setdefault("image_size", max(schema.shape[:2]))
    return keys
