"""The server's own copy of the model, and any rows that the server holds."""

from pathlib import Path

from flwr.app import ArrayRecord
from torch import Tensor

from nucfl.calibration.metrics import Floats, Labels
from nucfl.calibration.pool import StoredPredictions
from nucfl.config.sections import SITE_SOURCES, Config
from nucfl.data import read_site
from nucfl.data.dataset import Dataset
from nucfl.data.schema.encoder import Encoder, check_augment
from nucfl.data.schema.schema import Schema
from nucfl.data.storage.tensors import LazyTensor
from nucfl.errors import InputError
from nucfl.models.backbones.chosen import ChosenBackbone
from nucfl.models.network import Network, infer
from nucfl.protocol.records import from_record, to_record
from nucfl.runtime.devices import choose_device
from nucfl.runtime.seeds import derive_seed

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
    reading = config.read_options().model_copy(update={"limit": None})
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
        schema: Schema,
        test: Dataset | None,
        holdout: Dataset | None,
        freezes: bool = True,
        backbone: ChosenBackbone | None = None,
    ) -> None:
        if config.data.augment:
            check_augment(schema.shape)
        self.schema, shape, classes = schema, schema.encoded_shape, len(schema.classes)
        self._test_rows = test
        self.test = test.tensors(schema) if test is not None else None
        self.holdout = holdout.tensors(schema) if holdout is not None else None
        # Without rows the server computes next to nothing, and need not have the sites' hardware.
        device = choose_device(config.training.device if self.test or self.holdout else "cpu")
        seed = derive_seed(config.seed, "model")
        self.network = Network(config.model.name, shape, classes, device, seed, freezes, backbone)
        self._encoder = Encoder(schema).to(device)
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
        return StoredPredictions(*self.predict(self.test), rows.groups, rows.side_columns)
