"""The site's half of a round, and the state that it keeps, whoever runs the training loop."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Protocol

from flwr.app import ArrayRecord, ConfigRecord, Context, Message
from pydantic import BaseModel
from safetensors.numpy import save
from torch import Tensor

from nucfl.calibration.penalties import PENALTIES
from nucfl.calibration.similarity import Beta, Similarity
from nucfl.config.sections import Calibration
from nucfl.errors import Fault, InputError
from nucfl.models.network import as_tensor
from nucfl.protocol import records
from nucfl.protocol.messages import Assignment
from nucfl.protocol.records import Arrays, from_record, records_of, to_record
from nucfl.runs.stored import header, read_tensors
from nucfl.runtime.files import write_atomically
from nucfl.strategies.algorithm import Algorithm, Local

FORMAT = 1
STATE_PREFIX = "nucfl-state."
_OWED = "nucfl-owed."


class StateStore(Protocol):
    """A token names one attempt at one round. Only the server knows which attempt counted."""

    def load(self, experiment: str, token: str) -> Arrays: ...

    def save(self, experiment: str, token: str, state: Arrays, accepted: str | None) -> None: ...


class _Label(BaseModel):
    token: str


class DiskStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, experiment: str, token: str) -> Arrays:
        try:
            return read_tensors(self._path(experiment, token), "np", FORMAT, _Label)[0]
        except InputError as error:
            raise InputError(str(error), public=Fault("state-lost")) from error

    def save(self, experiment: str, token: str, state: Arrays, accepted: str | None) -> None:
        path = self._path(experiment, token)
        write_atomically(path, save(state, header(FORMAT, _Label(token=token))), mode=0o600)
        # A late message may be handled after a newer one, so only older rounds are safe to delete.
        for other in path.parent.glob("*-*.safetensors*"):
            if accepted and _round_of(other.name) < _round_of(accepted):
                other.unlink()

    def _path(self, experiment: str, token: str) -> Path:
        return self._folder / experiment / f"{token}.safetensors"


@dataclass(frozen=True)
class ContextStore:
    """State in Flower's Context, for a node or worker that has no disk of its own."""

    context: Context
    keeps_accepted: bool = True

    def load(self, experiment: str, token: str) -> Arrays:
        record = self.context.state.get(STATE_PREFIX + token)
        if not isinstance(record, ArrayRecord):
            raise InputError(
                f"This node has lost its state of round {_round_of(token)}, as Flower's Context "
                "does on a restart. Start again, or use nucfl client, which keeps it on disk.",
                public=Fault("state-lost"),
            )
        return from_record(record)

    def save(self, experiment: str, token: str, state: Arrays, accepted: str | None) -> None:
        kept = f"{STATE_PREFIX}{accepted}" if self.keeps_accepted else None
        for key in [k for k in self.context.state if k.startswith(STATE_PREFIX) and k != kept]:
            del self.context.state[key]
        self.context.state[STATE_PREFIX + token] = to_record(state)


def _round_of(name: str) -> int:
    return int(name.partition("-")[0])


class Parameters(Protocol):
    """A model's trainable parameters as one vector."""

    @property
    def weights(self) -> Tensor: ...

    def split(self, flat: Tensor) -> list[Tensor]: ...

    def to_vector(self, arrays: Arrays) -> Tensor: ...

    def to_arrays(self, vector: Tensor) -> Arrays: ...


def read_vector(message: Message, name: str, parameters: Parameters) -> Tensor:
    return parameters.to_vector(from_record(records_of(message.content, ArrayRecord)[name]))


@lru_cache(maxsize=1, typed=True)  # the simulated sites of a round all get the same settings
def _parse_penalty(**settings: object) -> Calibration:
    return Calibration.model_validate(settings)


class WeightedPenalty:
    """NUCFL's penalty and its weight at each step. A message with no penalty gives a weight of 0.

    `similarities` may be shared by the sites of one process, which then embed an update once.
    """

    def __init__(
        self,
        message: Message,
        parameters: Parameters,
        start: Tensor,
        similarities: dict[str, Similarity] | None = None,
    ) -> None:
        record = records_of(message.content, ConfigRecord).get(records.PENALTY)
        settings = _parse_penalty(**(record or {"weight": 0.0, "factor": 1.0}))
        self.method = PENALTIES[settings.loss]
        self._scale = settings.scale * float(settings.own_settings["factor"])
        key = Assignment.read(message).attempt if similarities is not None else ""
        cache = {} if similarities is None else similarities

        def measure() -> float:
            if key not in cache:
                previous = read_vector(message, records.PREVIOUS_UPDATE, parameters).to(start)
                cache.clear()
                cache[key] = Similarity(str(settings.weight), parameters.split(previous))
            return cache[key](parameters.split(start - parameters.weights.to(start)))

        has_previous = records.PREVIOUS_UPDATE in message.content
        self.beta = Beta(settings.weight, measure if has_previous else None, settings.reverse)

    def next_weight(self) -> float:
        return self._scale * self.beta.next_step()


class LocalUpdate:
    """The algorithm's part: what it starts from, its correction, and what it keeps and sends."""

    def __init__(
        self,
        message: Message,
        assignment: Assignment,
        algorithm: Algorithm,
        parameters: Parameters,
        start: Tensor,
        store: StateStore,
        experiment: str,
        examples: int,
        lr: float,
    ) -> None:
        self._assignment = assignment
        self._algorithm, self._parameters = algorithm, parameters
        self._store, self._experiment = store, experiment
        state = store.load(experiment, assignment.accepted) if assignment.accepted else {}
        tensors = {name: as_tensor(array).to(start) for name, array in state.items()}
        self._owed = {name: tensors.pop(name) for name in state if name.startswith(_OWED)}
        self.local = Local(
            start=start,
            received={
                name.removeprefix(records.EXTRA): read_vector(message, name, parameters)
                for name in message.content
                if name.startswith(records.EXTRA)
            },
            state=tensors,
            relative_size=examples / (assignment.mean_examples or examples),
            lr=lr,
        )
        self.correct = algorithm.correction(self.local)

    def conclude(
        self, effective_steps: float, round_off: Callable[[Tensor], Tensor] | None = None
    ) -> tuple[dict[str, Tensor], dict[str, float]]:
        """Save the algorithm's state, and return its extra vectors and its metrics.

        The server's state adds up the extras, and must stay the sum of the sites' states. So what
        `round_off` takes from one is saved, and sent with the next.
        """
        kept, extras = self._algorithm.conclude(
            self.local, self._parameters.weights, effective_steps
        )
        if round_off:
            exact = {name: own + self._owed.get(_OWED + name, 0.0) for name, own in extras.items()}
            extras = {name: round_off(own) for name, own in exact.items()}
            kept = kept and kept | {_OWED + name: exact[name] - extras[name] for name in extras}
        if kept:
            state = {name: tensor.cpu().numpy() for name, tensor in kept.items()}
            self._store.save(
                self._experiment, self._assignment.attempt, state, self._assignment.accepted
            )
        metrics = {records.EFFECTIVE_STEPS: effective_steps, records.KEEPS_STATE: int(bool(kept))}
        return extras, metrics
