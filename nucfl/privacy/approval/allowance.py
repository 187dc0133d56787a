"""A site answers the requests that its study implies, as often as it implies them."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord
from pydantic import BaseModel
from safetensors.numpy import save

from nucfl.calibration.query import Query
from nucfl.client.gate import Job, Protection, Work
from nucfl.config.policy import SitePolicy
from nucfl.config.sections import Config
from nucfl.core import Answer, Disclosure, Request
from nucfl.errors import Fault, InputError
from nucfl.protocol.records import ARRAYS, PENALTY, records_of
from nucfl.protocol.requests import Delivery, InputMoments, LocalTraining
from nucfl.runs.stored import header, read_tensors
from nucfl.runtime.files import write_atomically
from nucfl.strategies.algorithms import ALGORITHMS, choose_algorithm
from nucfl.tasks import implied_queries

FORMAT = 1
# A resume may repeat a step with other sites present, which changes the model or the calibrator.
TRIES = 3
_KEY = "allowance"


class _Stored(BaseModel):
    """A stored reply needs no facts beside its format."""


class Allowance(Protection):
    """With no `state` folder it counts nothing, as in a simulation or under a privacy ledger."""

    def __init__(self, config: Config, policy: SitePolicy, state: Path | None) -> None:
        self._config, self._policy, self._state = config, policy, state
        implied: dict[type[Request], int] = {InputMoments: 1, LocalTraining: 1, Delivery: 1}
        implied |= {query: 0 for kind in ALGORITHMS.values() for query in kind.queries}
        implied |= dict(implied_queries(config).items())
        # How often an algorithm asks is up to its code, which the operator has allowed.
        own = choose_algorithm(config.strategy).queries
        self._times: Mapping[type[Request], int] = {
            r: n for r, n in implied.items() if r not in own
        }

    def disclose(self, request: type[Request], so_far: Disclosure, rows: int | None) -> Disclosure:
        is_implied = self._times.get(request) != 0
        return so_far if is_implied else so_far.withhold("the study does not imply it")

    def answer(self, request: Request, job: Job, work: Work) -> Answer:
        times = self._times.get(type(request), request.most_answers)
        if not self._state or times is None:
            return work(job)
        self._check_parameters(request, job.instruction.round)
        path = self._path(self._state, request, job)
        if path.exists() and (stored := read_tensors(path, "np", FORMAT, _Stored)[0]):
            return Answer(stored, remark="as it was sent before")
        asked = {*path.parent.glob("*.safetensors"), path}
        if len(asked) > TRIES * times:
            raise _refuse(request, "more often")
        answer = work(job)
        # Only sums are kept. An update is large, and its seed makes it repeat anyway.
        sums = {name: np.asarray(array, order="C") for name, array in answer.sums.items()}
        write_atomically(path, save(sums, header(FORMAT, _Stored())), mode=0o600)
        return answer

    def _check_parameters(self, request: Request, number: int) -> None:
        config = self._config
        if not 0 <= number <= config.rounds:
            raise _refuse(request, "in a later round")
        if getattr(request, "bins", config.evaluation.bins) != config.evaluation.bins:
            raise _refuse(request, "in other bins")

    def _path(self, state: Path, request: Request, job: Job) -> Path:
        """A newly approved study, or a new floor, starts with a new allowance."""
        plan = job.instruction.plan
        if _KEY not in job.memo:
            model = records_of(job.message.content, ArrayRecord).get(ARRAYS, ArrayRecord())
            job.memo[_KEY] = _hash(job.instruction.plan_json, *(a.data for a in model.values()))
        settings = self._config.model_dump_json(exclude={"training": {"device"}})
        study = _hash(settings, str(self._policy.min_rows), job.rows().digest)
        folder = state / plan.experiment / "replies" / study / f"{job.instruction.round}"
        name = _hash(job.memo[_KEY], request.model_dump_json(), *_list_guidance(request, job))
        # Each of a model's risks has its own allowance. The site has checked that it exists.
        output = request.output if isinstance(request, Query) else None
        kind = request.name if output is None else f"{request.name}-{output}"
        return folder / kind / f"{name}.safetensors"


def _list_guidance(request: Request, job: Job) -> list[str | bytes]:
    """What else decides an update: the penalty, the previous update and the algorithm's vectors."""
    if not isinstance(request, LocalTraining):
        return []
    content = job.message.content
    vectors = (own for name, own in records_of(content, ArrayRecord).items() if name != ARRAYS)
    return [str(content.get(PENALTY)), *(array.data for own in vectors for array in own.values())]


def _refuse(request: Request, how: str) -> InputError:
    return InputError(
        f"The server asks for {request.wording} {how} than the approved study implies.",
        public=Fault("not-implied"),
    )


def _hash(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()[:32]
