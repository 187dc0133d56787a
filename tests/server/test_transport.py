"""Deadlines and resending, on a grid whose clock and nodes the test controls."""

import gc
import weakref

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Error, Message, RecordDict
from flwr.common.constant import ErrorCode

from nucfl.engines.grid import LocalGrid
from nucfl.server import transport as transport_module
from nucfl.server.transport import Transport
from nucfl.strategies import updates


class Network(LocalGrid):
    """`outages` maps a node to when it is down. A node that goes down loses its message."""

    def __init__(self, nodes, outages):
        super().__init__(nodes)
        self.now, self.outages, self.most_out = 0.0, outages, 0

    def monotonic(self):
        return self.now

    def get_node_ids(self):
        down = {node for node, (start, end) in self.outages.items() if start <= self.now < end}
        return set(super().get_node_ids()) - down

    def wait(self, seconds):
        self.now += seconds
        self.most_out = max(self.most_out, len(self.queued) + len(self.replies))
        for key in reversed(list(self.queued)):
            message = self.queued.pop(key)
            up = message.metadata.dst_node_id in self.get_node_ids()
            content = RecordDict() if up else Error(ErrorCode.NODE_UNAVAILABLE, "gone")
            self.replies[key] = Message(content, reply_to=message)


@pytest.fixture
def network(monkeypatch):
    def make(outages, nodes=(2, 3, 4), workers=None, content=None):
        grid = Network(nodes, outages)
        monkeypatch.setattr(transport_module, "time", grid)
        transport = Transport(grid, {n: str(n) for n in nodes}, 10, workers, grid.wait, grid.cancel)

        def exchange(**options):
            messages = [Message(content or RecordDict(), node, "train") for node in nodes]
            replies = transport.exchange(messages, **options)
            return [(reply.metadata.src_node_id, reply.has_content()) for reply in replies]

        return grid, exchange

    return make


def test_a_site_that_returns_before_the_deadline_gets_the_message_again(network):
    grid, exchange = network({2: (0.05, 6)})
    assert exchange() == [(2, True), (3, True), (4, True)]
    assert 6 <= grid.now < 7


def test_silent_sites_share_one_deadline_and_then_stop_holding_rounds_up(network):
    grid, exchange = network({2: (0, 99), 3: (0, 99)})
    assert exchange() == [(2, False), (3, False), (4, True)]
    assert grid.now == pytest.approx(10, abs=0.2)
    assert exchange() == [(4, True), (2, False), (3, False)]
    assert grid.now < 11


def test_an_absent_site_is_awaited_when_the_quorum_needs_it(network):
    _, exchange = network({2: (0, 15)})
    exchange()
    assert exchange(quorum=3) == [(3, True), (4, True), (2, True)]


def test_a_messages_ttl_outlasts_the_timeout():
    grid, seen = Network([2], {}), []
    grid.push_messages = lambda sent, push=grid.push_messages: seen.extend(sent) or push(sent)
    transport = Transport(grid, {2: "a"}, 3 * 86400, wait=grid.wait)
    [reply] = transport.exchange([Message(RecordDict(), 2, "train")])
    assert seen[0].metadata.ttl > 3 * 86400 and reply.metadata.ttl > 3 * 86400


def test_few_large_replies_are_held_at_once(network):
    large = RecordDict({"arrays": ArrayRecord({"w": Array(np.zeros(40 << 20, np.uint8))})})
    grid, exchange = network({}, range(2, 52), workers=2, content=large)
    assert exchange() == [(node, True) for node in range(2, 52)]
    assert grid.most_out == 3


def test_a_folded_reply_is_freed_without_the_garbage_collector(run, monkeypatch):
    contents, most_alive = [], []

    def watching(reply, *rest, read=updates.read_metrics):
        contents.append(weakref.ref(reply.content))
        most_alive.append(sum(content() is not None for content in contents))
        return read(reply, *rest)

    monkeypatch.setattr(updates, "read_metrics", watching)
    gc.disable()
    try:
        run({"strategy.name": "scaffold"})
    finally:
        gc.enable()
    assert len(contents) == 9 and max(most_alive) <= 2


def test_the_status_of_sites_that_work_are_away_or_are_late():
    grid = Network([2, 3], {3: (0, 1e9)})
    seen = []

    def look(seconds):
        seen.append({name: own.state for name, own in transport.list_sites().items()})
        grid.wait(seconds)

    transport = Transport(grid, {2: "a", 3: "b"}, 0.05, None, look, grid.cancel)
    list(transport.exchange([Message(RecordDict(), node, "train") for node in (2, 3)]))
    assert seen[0] == {"a": "training", "b": "away"} and seen[-1] == {"a": "ready", "b": "away"}
    grid.outages = {}
    late = transport.list_sites()["b"]
    assert (late.state, late.reason) == ("late", "not connected")
