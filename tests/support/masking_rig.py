"""Sites, and a mock server that passes the protocol's messages to them as bytes."""

import numpy as np

from nucfl.privacy.secagg.bonawitz.encoding import Layout, Section
from nucfl.privacy.secagg.bonawitz.messages import Context, Identity, IdentityRoster, Slot
from nucfl.privacy.secagg.bonawitz.server import Cohort, Collector, Unmasker
from nucfl.privacy.secagg.bonawitz.site import Input, Masker
from nucfl.privacy.secagg.bonawitz.store import DiskSlots
from nucfl.privacy.secagg.bonawitz.values import sha256

STEPS = ["advertise", "share", "mask", "confirm", "unmask"]
MODEL = sha256(b"the model")
LAYOUT = Layout(
    sections=(
        Section(name="change", shape=(33,), kind="short-change", total_weight=1000),
        Section(name="control", shape=(5,), kind="vector", total_weight=1000),
        Section(name="bins", shape=(2, 3), kind="statistic"),
    )
)


def sent(value):
    return type(value).from_bytes(value.to_bytes())


class MockServer:
    def __init__(self, folder, names="abcde", min_cohort=3):
        self.folder, self.names = folder, list(names)
        self.identities = {name: Identity.generate(name) for name in names}
        keys = {name: identity.public for name, identity in self.identities.items()}
        self.roster = IdentityRoster(keys=keys, min_cohort=min_cohort)
        self.pinned = self.roster.fingerprint
        self.site_minimum = {}
        rng = np.random.default_rng(0)
        self.rows = {name: int(rng.integers(10, 100)) for name in names}
        self.inputs = {
            name: {part.name: rng.normal(size=part.shape) for part in LAYOUT.sections}
            for name in names
        }
        self.vectors = {}
        self.begin()

    def begin(self, attempt=0, round=1, **changes):
        fields = {
            "roster": self.roster.fingerprint,
            "slot": Slot(run="run", round=round, question="update"),
            "attempt": attempt,
            "invited": self.names,
            "min_cohort": self.roster.min_cohort,
            "request": MODEL,
            "layout": LAYOUT,
        }
        self.context = Context(**fields | changes)
        self.collector, self.unmasker = Collector(self.roster, self.context), None

    def site(self, name):
        """A new object each time, so every step is answered as after a restart."""
        store = DiskSlots(self.folder / name)
        return Masker(self.identities[name], self.pinned, store, self.site_minimum.get(name, 3))

    def request(self, step, name):
        if step in ("confirm", "unmask"):
            self.unmasker = self.unmasker or Unmasker(sent(self.collector.cohort()))
            return getattr(self.unmasker, f"{step}_request")()
        return getattr(self.collector, f"{step}_request")(*([name] if step == "mask" else []))

    def ask(self, step, name, request=None, model=MODEL):
        request = sent(request or self.request(step, name))
        if step != "mask":
            return sent(getattr(self.site(name), step)(request))
        weights = {"change": self.rows[name], "control": self.rows[name]}
        return self.site(name).mask(request, model, lambda: Input(self.inputs[name], weights))[0]

    def play(self, step, names=None):
        for name in self.names if names is None else names:
            reply = self.ask(step, name)
            if step == "mask":
                self.vectors[name] = reply
            half = self.collector if step in STEPS[:3] else self.unmasker
            kind = ["keys", "sealed", "vector", "confirmation", "shares"][STEPS.index(step)]
            getattr(half, f"add_{kind}")(name, reply)

    def play_until(self, step=None):
        for earlier in STEPS[: STEPS.index(step) if step else None]:
            self.play(earlier)

    def restart(self):
        """Forget everything but the stored cohort and masked sum."""
        self.unmasker = Unmasker(Cohort.from_bytes(self.collector.cohort().to_bytes()))

    def open(self):
        return self.unmasker.open(self.collector.total.copy())

    def assert_sum_of(self, names):
        total = self.open()
        for key, scale in [("change", 2**27), ("control", 2**50)]:
            plain = sum(self.rows[name] * self.inputs[name][key] for name in names)
            assert np.abs(total[key] - plain).max() <= 1000 * len(names) / (2 * scale)
        plain = sum(self.inputs[name]["bins"] for name in names)
        np.testing.assert_allclose(total["bins"], plain, rtol=0, atol=1e-14)
