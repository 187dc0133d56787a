"""The model and the methods that a plan names, as a site holds them."""

from collections.abc import Callable
from functools import partial

from flwr.app import ArrayRecord, Message

from nucfl.calibration.similarity import Similarity
from nucfl.client.backward import choose_pass
from nucfl.data.schema.encoder import Encoder
from nucfl.errors import Fault, InputError
from nucfl.models.backbones.chosen import ChosenBackbone
from nucfl.models.network import Network, hash_arrays
from nucfl.models.placing import place_network
from nucfl.protocol import records
from nucfl.protocol.messages import Plan
from nucfl.protocol.records import from_record, records_of
from nucfl.strategies.algorithms import choose_algorithm
from nucfl.tasks import task_of


class LocalModel:
    def __init__(self, plan: Plan, device: str, backbone: ChosenBackbone | None) -> None:
        self.plan, self.asked_device, schema = plan, device, plan.agreed
        self.algorithm, self.task = choose_algorithm(plan.config.strategy), task_of(schema)
        self.base_loss = self.task.base_loss(plan.config.calibration)
        make = partial(
            Network,
            plan.model,
            schema.encoded_shape,
            self.task.outputs,
            freezes=plan.frozen_hash is not None,
            backbone=backbone,
            given=plan.given,
        )
        self.network = place_network(make, plan.model, schema.encoded_shape, device)
        self.forward = choose_pass(self.network, plan.config.training.mixed_precision)
        self.encoder = Encoder(schema).to(self.network.device)
        self._array_names = set(self.network.arrays(copy=False))
        self.similarities: dict[str, Similarity] = {}
        own_hash = hash_arrays(self.network.frozen_arrays())
        self._lacks_frozen = plan.frozen_hash not in (None, own_hash)

    def load(self, message: Message) -> None:
        """Take the model that was sent. Its frozen tensors are asked for only if ours differ."""
        sent = records_of(message.content, ArrayRecord)
        if self._lacks_frozen:
            if records.FROZEN not in sent:
                text = "Asking the server for the model's frozen tensors, which differ here."
                raise InputError(text, public=Fault("needs-frozen"))
            self.network.load(from_record(sent[records.FROZEN]))
            self._lacks_frozen = hash_arrays(self.network.frozen_arrays()) != self.plan.frozen_hash
        # Otherwise sites that sign one request for a masked sum could hold different models.
        if self._lacks_frozen or set(sent[records.ARRAYS]) != self._array_names:
            raise InputError("The server sent other tensors than those of the plan's model.")
        self.network.load(from_record(sent[records.ARRAYS]))


class ModelCache:
    """The sites of one process take turns on one model."""

    def __init__(self) -> None:
        self._model: LocalModel | None = None

    def get(
        self,
        plan: Plan,
        device: str,
        backbone: ChosenBackbone | None,
        check: Callable[[LocalModel], None],
    ) -> LocalModel:
        if self._model is None or (self._model.plan, self._model.asked_device) != (plan, device):
            model = LocalModel(plan, device, backbone)
            check(model)
            self._model = model
        return self._model
