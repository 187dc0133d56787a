"""Real sites that mask, with a way to interfere in any step of any round."""

import json

import pytest
from flwr.app import Array, Error, Message
from real_sites import RealSites

from nucfl.privacy.secagg.bonawitz.messages import IdentityRoster
from nucfl.privacy.secagg.bonawitz.site import Masker
from nucfl.privacy.secagg.bonawitz.store import DiskSlots
from nucfl.privacy.secagg.wire import StepRequests
from nucfl.protocol.faults import NO_REPLY
from nucfl.protocol.messages import Instruction

MASKED = {"privacy.secure_aggregation": True}
UPDATES = {"privacy.secure_aggregation": "updates"}
STEPS = ["advertise", "share", "mask", "confirm", "unmask"]


@pytest.fixture
def sites(base, tmp_path):
    return MaskedSites(base["data"]["sites"], tmp_path / "state")


@pytest.fixture
def default_sites(base, tmp_path):
    return DefaultSites(base["data"]["sites"], tmp_path / "state")


def step_of(message):
    text = Instruction.read(message).step
    return StepRequests.model_validate_json(text) if text else None


def edit_requests(message, change):
    asked = step_of(message)
    bodies = {label: json.loads(text) for label, text in asked.by_sum.items()}
    for body in bodies.values():
        change(body)
    texts = {label: json.dumps(body) for label, body in bodies.items()}
    message.content["nucfl"]["step"] = asked.model_copy(update={"by_sum": texts}).model_dump_json()


def recorded(sites):
    """Every byte of every reply, with numbers as text."""
    parts = []
    for _, _, reply in sites.exchanged:
        for value in (value for record in reply.content.values() for value in record.values()):
            value = value.data if isinstance(value, Array) else value
            parts.append(value if isinstance(value, bytes) else str(value).encode())
    return b"".join(parts)


class Killed(BaseException):
    """The server's process ends here."""


class DefaultSites(RealSites):
    """`before(site, round, step, message)` may edit the message, or return True to lose it."""

    def __init__(self, paths, folder):
        self.before = lambda *_: False
        super().__init__(paths, folder)

    def drop(self, names, number, step):
        """From that step until the end of that round."""
        gone = set()

        def before(name, now, current, message):
            if name in names and (now, current) == (number, step):
                gone.add(name)
            return now == number and name in gone

        self.before = before

    def kill_server(self, number, step, at):
        def before(name, now, current, message):
            if (name, now, current) == (at, number, step):
                self.before = lambda *_: False
                self.queued.clear()
                raise Killed

        self.before = before

    def _handle(self, message, context):
        if asked := step_of(message):
            number, step = Instruction.read(message).round, asked.step
            if self.before(self.names[context.node_id], number, step, message):
                return Message(Error(NO_REPLY, "not connected"), reply_to=message)
        return super()._handle(message, context)


class MaskedSites(DefaultSites):
    """They were started with --secure-aggregation, and a roster that they compared."""

    def __init__(self, paths, folder):
        super().__init__(paths, folder)
        self.identities = IdentityRoster(keys={name: key.public for name, key in self.keys.items()})
        for name in self.paths:
            self.start(name)

    def start(self, name, min_cohort=3, **policy):
        if self.identities:
            pinned, slots = self.identities.fingerprint, DiskSlots(self.folder / name)
            self.maskers[name] = Masker(self.keys[name], pinned, slots, min_cohort)
        super().start(name, secure_aggregation=True, **policy)
