"""The server's own copy of the model, and any rows that the server holds."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from flwr.app import ArrayRecord, RecordDict
from torch import Tensor

from nucfl.calibration.metrics import Floats, Labels
from nucfl.calibration.query import Pool, StoredPredictions
from nucfl.config.plugins import is_custom, is_local
from nucfl.config.sections import SITE_SOURCES, Config
from nucfl.data import read_site
from nucfl.data.dataset import Dataset
from nucfl.data.dictionary.names import own_site
from nucfl.data.findings import Stop, raise_stops, unconfirmed
from nucfl.data.schema.encoder import Encoder, LazyTensor, check_augment
from nucfl.data.schema.schema import Schema
from nucfl.errors import InputError
from nucfl.models.backbones.chosen import ChosenBackbone
from nucfl.models.given import Given
from nucfl.models.network import Network, hash_arrays, infer
from nucfl.models.placing import place_network
from nucfl.models.regression import regression_of
from nucfl.models.trial import SUBJECT, probe_model, try_model
from nucfl.protocol.records import FROZEN, from_record, to_record
from nucfl.runs.checkpoint import ServerState, load_frozen, save_checkpoint, save_frozen
from nucfl.runs.folder import RunFolder
from nucfl.runtime.seeds import derive_seed
from nucfl.tasks import task_of

Labelled = tuple[Tensor | LazyTensor, Tensor]


def read_holdout(
    config: Config, test: Dataset | None, backbone: ChosenBackbone | None
) -> Dataset | None:
    """The consented holdout file, if posthoc.source names one."""
    source = config.posthoc.source
    if config.posthoc.method == "none" or source in SITE_SOURCES:
        return None
    if not Path(source).exists():
        raise InputError(
            f"posthoc.source is federated, donated or a path, and there is no {source}."
        )
    reading = config.read_options().model_copy(update={"limit": None, "is_private": False})
    reading = reading.for_site(own_site(source, reading))
    holdout = read_site(Path(source), reading, backbone, own=reading)
    is_test = test is not None and holdout.fingerprint() == test.fingerprint()
    if is_test or source in (config.data.source, config.data.test_source, *config.data.sites):
        raise InputError(
            f"posthoc.source: {source} is also used for training or evaluation. "
            "Calibration needs rows of its own."
        )
    return holdout


class ServerModel:
    def __init__(
        self,
        config: Config,
        name: str,
        schema: Schema,
        test: Dataset | None,
        holdout: Dataset | None,
        freezes: bool = True,
        backbone: ChosenBackbone | None = None,
        given: Given | None = None,
    ) -> None:
        if config.data.augment:
            check_augment(schema.shape)
        self.schema, shape, classes = schema, schema.encoded_shape, task_of(schema).outputs
        self.name, self._freezes = name, freezes
        self._test_rows, self._holdout_rows = test, holdout
        self.test = test.tensors(schema) if test is not None else None
        self.holdout = holdout.tensors(schema) if holdout is not None else None
        # Without rows the server computes next to nothing, and need not have the sites' hardware.
        device = config.training.device if self.test or self.holdout else "cpu"
        seed = derive_seed(config.seed, "model")
        make = partial(
            Network,
            name,
            shape,
            classes,
            seed=seed,
            freezes=freezes,
            backbone=backbone,
            given=given,
        )
        self.network = place_network(make, name, shape, device)
        self._encoder = Encoder(schema).to(self.network.device)
        self.record = to_record(self.network.arrays())

    def use_schema(self, schema: Schema) -> None:
        """Take one that differs only in how it scales the inputs."""
        self.schema, self._encoder = schema, Encoder(schema).to(self.network.device)

    def adopt(self, record: ArrayRecord) -> None:
        self.network.load(from_record(record))
        self.record = record

    def predict(self, rows: Labelled) -> tuple[Floats, Labels]:
        return infer(self.network.module, self._encoder, rows[0]), rows[1].numpy()

    def predict_test(self) -> StoredPredictions:
        rows = self._test_rows
        assert self.test is not None and rows is not None
        found = self._predict_rows(rows, self.test)
        return replace(found, groups=rows.groups, side_columns=rows.side_columns)

    def holdout_pool(self, note: Callable[[str], object], output: int | None = None) -> Pool | None:
        """The predictions for the server's own holdout file, if it has one."""
        if not (self.holdout and self._holdout_rows):
            return None
        found = self._predict_rows(self._holdout_rows, self.holdout)
        rows = task_of(self.schema).view(found, output)
        return Pool(lambda _: rows, len(self.schema.classes), note)

    def _predict_rows(self, rows: Dataset, tensors: Labelled) -> StoredPredictions:
        regression, outcomes = regression_of(self.network.module), rows.match_outcomes(self.schema)
        alone = infer(regression, self._encoder, tensors[0]) if regression else None
        return StoredPredictions(*self.predict(tensors), regression_logits=alone, outcomes=outcomes)

    def attachments(self) -> RecordDict:
        """What is sent only to a site that reports that it lacks it."""
        return RecordDict({FROZEN: to_record(self.network.frozen_arrays())})

    def save_first(self, state: ServerState, folder: RunFolder) -> None:
        """Write a new run's first checkpoint."""
        if state.model:
            return
        if frozen := self.network.frozen_arrays():
            save_frozen(folder.frozen_path, frozen)
        state.model = from_record(self.record)
        state.frozen_hash = hash_arrays(frozen) if self._freezes else None
        save_checkpoint(folder.checkpoint_path, state)


def start_model(
    config: Config,
    state: ServerState,
    folder: RunFolder,
    test: Dataset | None,
    holdout: Dataset | None,
    backbone: ChosenBackbone | None,
) -> ServerModel:
    """The checkpoint's model, or a new one whose code has been tried."""
    schema, name = state.data_schema, state.architecture or config.model.name
    assert schema is not None
    if not state.model:
        shape = (backbone.load().width,) if backbone else schema.encoded_shape
        freezes = not config.trains or _try_custom_code(config, schema, shape, state)
        return ServerModel(config, name, schema, test, holdout, freezes, backbone, state.given)
    model = ServerModel(
        config, name, schema, test, holdout, bool(state.frozen_hash), backbone, state.given
    )
    if model.network.frozen_arrays():
        model.network.load(load_frozen(folder.frozen_path))
    model.adopt(to_record(state.model))
    return model


def _try_custom_code(
    config: Config, schema: Schema, shape: tuple[int, ...], state: ServerState
) -> bool:
    """Refuse a user's model or loss that cannot work. Return whether its tensors can be frozen."""
    name = state.architecture or config.model.name
    if not (is_custom(name) or is_custom(config.calibration.loss)):
        return True
    size, task = config.training.batch_size, task_of(schema)
    trial = try_model(
        name,
        shape,
        task.outputs,
        task.base_loss(config.calibration),
        trains_on_one_row=any((site.examples - 1) % size == 0 for site in state.sites.values()),
        has_codes=bool(schema.codes),
    )
    stops = [Stop(problem, "bad-model", subject=SUBJECT) for problem in trial.problems]
    options = config.read_options()
    raise_stops(unconfirmed(stops, options), "model.name", options)
    if is_local(config.model.name):
        state.probe = probe_model(config.model.name, shape, task.outputs)
    return trial.can_freeze
