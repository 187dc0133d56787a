"""nucfl inside a ClientApp that has its own model, data and loop. See docs/flower-app.md."""

import re
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from torch import Tensor, nn

from nucfl.calibration.metrics import check_scores
from nucfl.calibration.posthoc.temperature import Slopes
from nucfl.calibration.query import Query, StoredPredictions
from nucfl.client.update import ContextStore, LocalUpdate, WeightedPenalty
from nucfl.core import Answer
from nucfl.errors import InputError
from nucfl.evaluation.assessment import Assessment
from nucfl.models.building import extract_logits
from nucfl.models.graph import find_leaves, find_squash
from nucfl.protocol import records
from nucfl.protocol.answers import encode_answers
from nucfl.protocol.messages import ENVELOPE, Assignment, Instruction
from nucfl.protocol.records import Arrays, records_of, to_record
from nucfl.strategies.algorithm import Algorithm, effective_steps
from nucfl.strategies.algorithms import ALGORITHMS

# What DistributedDataParallel, Opacus and torch.compile put into a parameter's name.
_WRAPPERS = re.compile(r"^(module\.)+|\b(_module|_orig_mod)\.")
_IGNORED = -100  # cross_entropy's ignore_index
_NOT_LOGITS = "these are probabilities, and it needs logits. Remove the softmax or sigmoid."


class _NamedParameters:
    """The trainable parameters that a user's model shares with the server, by the server's names.

    Others, such as a BatchNorm that stays at the site, are left alone.
    """

    def __init__(self, message: Message, model: nn.Module) -> None:
        own = {name: p for name, p in model.named_parameters() if p.requires_grad}
        unwrapped = {_WRAPPERS.sub("", name): name for name in own}
        received = records_of(message.content, ArrayRecord).items()
        theirs = (record for name, record in received if not name.startswith("nucfl-"))
        sent = {key: array for record in theirs for key, array in record.items()}
        shared = {}
        for key, array in sent.items():
            name = key if key in own else unwrapped.get(_WRAPPERS.sub("", key))
            if name and tuple(array.shape) == own[name].shape:
                shared[name] = key
        self.are_named = bool(shared)
        self.by_name = {shared[n]: p for n, p in own.items() if n in shared} if shared else own

    @property
    def weights(self) -> Tensor:
        return torch.cat([parameter.detach().reshape(-1) for parameter in self.by_name.values()])

    def split(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([parameter.numel() for parameter in self.by_name.values()])
        return [part.view(p.shape) for part, p in zip(parts, self.by_name.values(), strict=True)]

    def to_vector(self, arrays: Arrays) -> Tensor:
        if missing := [name for name in self.by_name if name not in arrays]:
            raise InputError(
                f"The server's arrays lack {missing[0]}. Send ArrayRecord(model.state_dict()), so "
                "that they are named as the model's parameters are."
            )
        return torch.cat(
            [torch.tensor(arrays[n]).to(p).reshape(-1) for n, p in self.by_name.items()]
        )

    def to_arrays(self, vector: Tensor) -> Arrays:
        parts = (part.cpu().numpy() for part in self.split(vector))
        return dict(zip(self.by_name, parts, strict=True))


class Penalty:
    """NUCFL's term. Make it once the model holds the weights that were sent; call it every step.

    >>> import torch
    >>> from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
    >>> from flwr.clientapp import ClientApp
    >>> from nucfl.client import Penalty
    >>> app, x, y = ClientApp(), torch.randn(32, 4), torch.arange(32) % 3
    >>> @app.train()
    ... def train(message, context):
    ...     model = torch.nn.Linear(4, 3)
    ...     model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    ...     optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ...     penalty = Penalty(message, model)
    ...     for epoch in range(3):
    ...         penalty.start_epoch()
    ...         optimizer.zero_grad()
    ...         logits = model(x)
    ...         (torch.nn.functional.cross_entropy(logits, y) + penalty(logits, y)).backward()
    ...         optimizer.step()
    ...     content = RecordDict({"arrays": ArrayRecord(model.state_dict())})
    ...     content["metrics"] = MetricRecord({"num-examples": len(y)})
    ...     return Message(content, reply_to=message)
    """

    def __init__(self, message: Message, model: nn.Module) -> None:
        if records.PENALTY not in message.content:
            raise InputError("This message did not come from nucfl.strategies.NUCFL.")
        parameters = _NamedParameters(message, model)
        self._unchecked: nn.Module | None = model
        if isinstance(message.content[records.PENALTY]["weight"], str) and not parameters.are_named:
            parameters.to_vector({})  # say now what round 2 would
        self._penalty = WeightedPenalty(message, parameters, parameters.weights)

    def start_epoch(self) -> None:
        self._penalty.beta.start_epoch()

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        output, (logits, labels) = logits, to_rows(logits, labels)
        if self._unchecked is not None:
            _check_output(self._unchecked, extract_logits(output), logits)
            self._unchecked = None if len(labels) > 1 else self._unchecked
        weight = self._penalty.next_weight()
        if not len(labels):  # every label was the one to ignore
            return logits.sum()
        with torch.autocast(logits.device.type, enabled=False):
            return weight * self._penalty.method(logits.float().log_softmax(1), labels)

    @property
    def beta(self) -> float:
        """The mean weight over the steps so far."""
        return self._penalty.beta.mean


def _check_output(model: nn.Module, output: Tensor, rows: Tensor) -> None:
    """Refuse what one batch proves to be wrong. One row's logits may add up to 1 by chance."""
    # After a tanh the outputs are still the logits that the app's own loss trains.
    if find_squash(output) not in (None, "tanh") or (len(rows) > 1 and are_probabilities(rows)):
        raise InputError(f"Penalty: {_NOT_LOGITS}")
    # An app may train other modules beside `model`, so only layers that this one holds count.
    unregistered = find_leaves(output).keys() - set(map(id, model.parameters()))
    for name, held in (item for layer in model.modules() for item in vars(layer).items()):
        items = held.values() if isinstance(held, dict) else held
        layers = items if isinstance(held, dict | list | tuple) else ()
        own = (p for layer in layers if isinstance(layer, nn.Module) for p in layer.parameters())
        if unregistered.intersection(map(id, own)):
            raise InputError(
                f"Penalty: the model's {name} holds layers that it has not registered, so they are "
                "neither sent nor averaged. Use nn.ModuleList or nn.ModuleDict."
            )


class Correction:
    """The site's half of nucfl's FedProx, FedNova, Scaffold or FedDyn, for a fresh SGD.

    >>> import torch
    >>> from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
    >>> from flwr.clientapp import ClientApp
    >>> from nucfl.client import Correction
    >>> app, x, y = ClientApp(), torch.randn(32, 4), torch.arange(32) % 3
    >>> @app.train()
    ... def train(message, context):
    ...     model = torch.nn.Linear(4, 3)
    ...     model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    ...     optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ...     correction = Correction(message, context, model, optimizer, len(y))
    ...     for epoch in range(3):
    ...         optimizer.zero_grad()
    ...         torch.nn.functional.cross_entropy(model(x), y).backward()
    ...         correction.step()
    ...         optimizer.step()
    ...     content = RecordDict({"arrays": ArrayRecord(model.state_dict())})
    ...     content["metrics"] = MetricRecord({"num-examples": len(y)})
    ...     correction.finish(content)
    ...     return Message(content, reply_to=message)
    """

    def __init__(
        self,
        message: Message,
        context: Context,
        model: nn.Module,
        optimizer: torch.optim.SGD,
        examples: int,
    ) -> None:
        if not isinstance(examples, int | np.integer) or examples < 1:
            raise InputError("Correction's examples is the number of training rows, from 1 up.")
        assignment = Assignment.read(message)
        kind = ALGORITHMS.get(assignment.algorithm, Algorithm)
        self._algorithm = algorithm = kind.model_validate_json(assignment.settings)
        self._momentum, lr = _read_plain_sgd(optimizer)
        self._parameters, self._steps = _NamedParameters(message, model), 0
        start, store = self._parameters.weights, ContextStore(context)
        self._update = LocalUpdate(
            message, assignment, algorithm, self._parameters, start, store, "", examples, lr
        )
        # The server cannot tell a frozen parameter from another, and expects a value for each.
        self._frozen = {
            key: np.zeros(array.shape, np.float32)
            for name, extra in records_of(message.content, ArrayRecord).items()
            if name.startswith(records.EXTRA)
            for key, array in extra.items()
            if key not in self._parameters.by_name
        }

    def step(self) -> None:
        """Call between `loss.backward()` and `optimizer.step()`."""
        self._steps += 1
        if self._update.correct:
            weights = self._parameters.weights
            self._update.correct(change := torch.zeros_like(weights), weights)
            parts = self._parameters.split(change)
            for parameter, part in zip(self._parameters.by_name.values(), parts, strict=True):
                parameter.grad = part if parameter.grad is None else parameter.grad.add_(part)

    def finish(self, content: RecordDict) -> None:
        """Add the algorithm's part to the content of the reply, and keep its state."""
        if not self._steps and type(self._algorithm) is not Algorithm:
            raise InputError("Call Correction.step() between each backward() and optimizer.step().")
        extras, metrics = self._update.conclude(effective_steps(self._steps, self._momentum))
        for name, vector in extras.items():
            content[records.EXTRA + name] = to_record(
                self._frozen | self._parameters.to_arrays(vector)
            )
        content[records.ALGORITHM] = MetricRecord({**metrics})


def _read_plain_sgd(optimizer: torch.optim.Optimizer) -> tuple[float, float]:
    """The momentum and the rate. The algorithms' formulas hold for no other optimiser."""
    if isinstance(optimizer, torch.optim.SGD) and not optimizer.state:
        groups = optimizer.param_groups
        settings = {(group["momentum"], group["lr"]) for group in groups}
        if len(settings) == 1 and not any(g["nesterov"] or g["dampening"] for g in groups):
            return settings.pop()
    raise InputError("Correction needs a new SGD with one rate, and no Nesterov or dampening.")


def answer(message: Message, holdout: tuple[Any, Any], test: tuple[Any, Any]) -> Message:
    """Reply to `nucfl.strategies.calibrate` with sums over two separate (logits, labels) pairs.

    >>> from flwr.clientapp import ClientApp
    >>> from nucfl.client import answer
    >>> app = ClientApp()
    >>> holdout = test = [[2.0, 0.0]] * 400, [0, 0, 0, 1] * 100  # real ones must not share rows
    >>> @app.query("calibrate")
    ... def reply(message, context):
    ...     return answer(message, holdout, test)
    """
    if ENVELOPE not in message.content:
        raise InputError("This message did not come from nucfl.strategies.calibrate.")
    answers = {}
    # These two alone, so that a server cannot get samples out of a user's app.
    for query in Instruction.read(message).parse_requests(
        {q.name: q for q in (Slopes, Assessment)}
    ):
        assert isinstance(query, Query)
        if predictions := _read_pair(*(test if query.split == "test" else holdout)):
            classes = {"classes": str(predictions.logits.shape[1])}
            answers[query.name] = Answer(query.compute(predictions), details=classes)
    return Message(encode_answers(answers), reply_to=message)


def _read_pair(logits: Any, labels: Any) -> StoredPredictions | None:
    if not len(labels := torch.atleast_1d(torch.as_tensor(labels))):
        return None
    if isinstance(logits, np.ndarray | list):
        logits = torch.tensor(np.asarray(logits, np.float64))
    logits, labels = to_rows(logits, labels)
    if len(labels) > 1 and are_probabilities(logits):
        raise InputError(f"answer: {_NOT_LOGITS}")
    return StoredPredictions(*check_scores(logits, labels, "logits")) if len(labels) else None


def to_rows(output: Any, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Rows x classes and class numbers, from any shapes that PyTorch's cross-entropies take."""
    logits = extract_logits(output)
    given = f"logits of shape {tuple(logits.shape)} and labels of shape {tuple(labels.shape)}"
    if logits.numel() == labels.numel() and (logits.ndim < 2 or logits.shape[1] == 1):
        logits = F.pad(logits.reshape(-1, 1), (1, 0))  # one logit z for two classes is (0, z)
    elif logits.ndim == 1 and labels.numel() == 1:
        logits = logits[None]
    elif logits.ndim >= 2 and logits.select(1, 0).squeeze().shape == labels.squeeze().shape:
        logits = logits.movedim(1, -1).flatten(0, -2)
    else:
        one_hot = (
            " For one-hot labels, pass labels.argmax(1)." if logits.shape == labels.shape else ""
        )
        raise InputError(f"There must be one label for each row, but there are {given}.{one_hot}")
    labels = labels.reshape(-1).to(logits.device)
    classes = labels.long()
    if not ((classes == labels) & (classes >= 0) & (classes < logits.shape[1])).all():
        if not (ignored := labels == _IGNORED).any():
            raise InputError(f"Labels must be whole numbers from 0 to {logits.shape[1] - 1}.")
        return to_rows(logits[~ignored], labels[~ignored])
    return logits, classes


def are_probabilities(logits: Tensor) -> bool:
    sums = logits.sum(1)
    return bool((logits >= 0).all()) and torch.allclose(sums, torch.ones_like(sums), atol=1e-3)
