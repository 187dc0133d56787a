"""nucfl inside a ClientApp that has its own model, data and loop. See docs/flower-app.md."""

from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from torch import Tensor, nn

from nucfl.calibration.assessment import assess
from nucfl.calibration.losses import PENALTIES
from nucfl.calibration.metrics import checked
from nucfl.calibration.similarity import Beta, Similarity
from nucfl.calibration.temperature import grid_slopes
from nucfl.config.sections import Calibration
from nucfl.errors import InputError
from nucfl.protocol import records
from nucfl.protocol.messages import ENVELOPE, read_given, read_orders
from nucfl.protocol.questions import Answers, pack_answers, read_calibrator
from nucfl.protocol.records import from_record, records_of, to_record
from nucfl.strategies.algorithm import Local, effective_steps
from nucfl.strategies.algorithms import ALGORITHMS

_STATE = "nucfl-state"


def _record(message: Message, name: str, strategy: str) -> ConfigRecord:
    if name not in records_of(message.content, ConfigRecord):
        raise InputError(f"This message did not come from {strategy}.")
    return records_of(message.content, ConfigRecord)[name]


def _received(message: Message, record: str, parameters: dict[str, nn.Parameter]) -> list[Tensor]:
    arrays = from_record(records_of(message.content, ArrayRecord)[record])
    if missing := [name for name in parameters if name not in arrays]:
        raise InputError(
            f"The server's arrays lack {missing[0]}. Send ArrayRecord(model.state_dict()), so "
            "that they are named as the model's parameters are."
        )
    return [torch.tensor(arrays[name]).to(like) for name, like in parameters.items()]


def _trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


class Penalty:
    """NUCFL's term. Make it once the model holds the weights that were sent; call it every step."""

    def __init__(self, message: Message, model: nn.Module) -> None:
        record = _record(message, records.PENALTY, "nucfl.strategies.NUCFL")
        self._settings = Calibration.model_validate(dict(record))
        parameters = _trainable(model)
        measure = None
        if records.PREVIOUS_UPDATE in message.content:
            previous = _received(message, records.PREVIOUS_UPDATE, parameters)
            similarity = Similarity(str(self._settings.weight), previous)
            pairs = [(p.detach().clone(), p) for p in parameters.values()]

            def measure() -> float:  # the model may have moved to another device since
                return similarity([start - now.detach().to(start) for start, now in pairs])

        self._beta = Beta(self._settings.weight, measure)

    def start_epoch(self) -> None:
        self._beta.start_epoch()

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(logits.device.type, enabled=False):
            weight = self._settings.scale * self._beta.next_step()
            return weight * PENALTIES[self._settings.loss](logits.float().log_softmax(1), labels)

    @property
    def beta(self) -> float:
        """The mean weight over the steps so far."""
        return self._beta.mean


class Correction:
    """The site's half of nucfl's FedProx, FedNova, Scaffold or FedDyn, for a fresh SGD."""

    def __init__(
        self,
        message: Message,
        context: Context,
        model: nn.Module,
        optimizer: torch.optim.SGD,
        examples: int,
    ) -> None:
        record = _record(message, records.ALGORITHM, "one of nucfl's strategies")
        kind = ALGORITHMS.get(str(record["name"]), ALGORITHMS["fedavg"])
        self._algorithm = kind.model_validate_json(str(record["settings"]))
        self._momentum, lr = _plain_sgd(optimizer)
        self._parameters = _trainable(model)
        self._context, self._steps = context, 0
        self._round = _number(
            records_of(message.content, ConfigRecord)[records.CONFIG]["server-round"]
        )
        # The server cannot tell a frozen parameter from another, and expects a value for each.
        self._frozen = {
            key: np.zeros(array.shape, np.float32)
            for name, extra in records_of(message.content, ArrayRecord).items()
            if name.startswith(records.EXTRA)
            for key, array in extra.items()
            if key not in self._parameters
        }
        start = self._weights()
        self._accepted = _number(record["last-accepted-round"])
        self._local = Local(
            start=start,
            received={
                name.removeprefix(records.EXTRA): _flat(_received(message, name, self._parameters))
                for name in message.content
                if name.startswith(records.EXTRA)
            },
            state={key: torch.tensor(array).to(start) for key, array in self._state().items()},
            relative_size=examples / (_number(record["mean-examples"]) or examples),
            lr=lr,
        )
        self._correct = self._algorithm.correction(self._local)

    def step(self) -> None:
        """Call between `loss.backward()` and `optimizer.step()`."""
        self._steps += 1
        if self._correct:
            self._correct(change := torch.zeros_like(self._local.start), self._weights())
            for name, part in self._split(change).items():
                parameter = self._parameters[name]
                parameter.grad = part if parameter.grad is None else parameter.grad.add_(part)

    def finish(self, content: RecordDict) -> None:
        """Add the algorithm's part to the content of the reply, and keep its state."""
        steps = effective_steps(self._steps, self._momentum)
        kept, extras = self._algorithm.conclude(self._local, self._weights(), steps)
        state, accepted = self._context.state, f"{_STATE}.{self._accepted}"
        for key in [key for key in state if key.startswith(_STATE) and key != accepted]:
            del state[key]
        state[f"{_STATE}.{self._round}"] = to_record({k: v.cpu().numpy() for k, v in kept.items()})
        for key, vector in extras.items():
            parts = {name: part.cpu().numpy() for name, part in self._split(vector).items()}
            content[records.EXTRA + key] = to_record(self._frozen | parts)
        content[records.ALGORITHM] = MetricRecord({records.EFFECTIVE_STEPS: steps})

    def _state(self) -> records.Arrays:
        if not (self._algorithm.keeps_site_state and self._accepted):
            return {}
        record = self._context.state.get(f"{_STATE}.{self._accepted}")
        if not isinstance(record, ArrayRecord):
            raise InputError(
                f"This node has lost its state of round {self._accepted}, as Flower's Context "
                "does on a restart. Start again, or use nucfl client, which keeps it on disk."
            )
        return from_record(record)

    def _weights(self) -> Tensor:
        return _flat([parameter.detach() for parameter in self._parameters.values()])

    def _split(self, vector: Tensor) -> dict[str, Tensor]:
        parts = vector.split([parameter.numel() for parameter in self._parameters.values()])
        pairs = zip(self._parameters.items(), parts, strict=True)
        return {name: part.view(like.shape) for (name, like), part in pairs}


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _number(value: object) -> float:
    assert isinstance(value, int | float)
    return value


def _plain_sgd(optimizer: torch.optim.Optimizer) -> tuple[float, float]:
    """Momentum and rate. The algorithms' formulas hold for nothing fancier."""
    if isinstance(optimizer, torch.optim.SGD) and not optimizer.state:
        groups = optimizer.param_groups
        settings = {(group["momentum"], group["lr"]) for group in groups}
        if len(settings) == 1 and not any(g["nesterov"] or g["dampening"] for g in groups):
            return settings.pop()
    raise InputError("Correction needs a new SGD with one rate, and no Nesterov or dampening.")


def answer(message: Message, holdout: tuple[Any, Any], test: tuple[Any, Any]) -> Message:
    """Reply to `nucfl.strategies.calibrate` with sums over two separate (logits, labels) pairs."""
    _record(message, ENVELOPE, "nucfl.strategies.calibrate")
    questions, given = read_orders(message).questions, read_given(message)
    answers: Answers = {}
    if "slopes" in questions and len(holdout[1]):
        slopes = grid_slopes(*checked(*holdout, "logits"))
        answers["slopes"] = {"slopes": slopes, "rows": np.array(float(len(holdout[1])))}
    if "assessment" in questions and len(test[1]):
        logits, labels = checked(*test, "logits")
        bins, calibrator = int(given["bins"]), read_calibrator(given)
        answers["assessment"] = assess(logits, labels, bins, calibrator, np.zeros(2))
    content = RecordDict({ENVELOPE: ConfigRecord({"answers": pack_answers(answers)})})
    return Message(content, reply_to=message)
