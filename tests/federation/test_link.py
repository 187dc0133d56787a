"""The link and the node over real gRPC and TLS on loopback, in threads, with a toy ClientApp."""

import logging
import resource
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import grpc
import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError, ObjectPushError

from nucfl.engines.federation import certificates, connection
from nucfl.engines.federation.connection import connect
from nucfl.engines.federation.kits import read_server_kit, read_site_kit
from nucfl.engines.federation.link import open_link
from nucfl.engines.federation.node import Node
from nucfl.engines.federation.packing import pack
from nucfl.engines.federation.provision import provision
from nucfl.errors import InputError, RunError


@pytest.fixture
def kits(tmp_path, port):
    provision(tmp_path / "kits", f"127.0.0.1:{port}", ["a", "b", "gone"])
    provision(tmp_path / "kits", None, [], revoke=["gone"])
    return tmp_path / "kits"


def serving(kits):
    kit = read_server_kit(kits / "server")
    return open_link(kit, kit.address, kits.parent / "link")


@pytest.fixture
def link(kits):
    with serving(kits) as link:
        yield link


def arrays(values):
    return RecordDict({"arrays": ArrayRecord([np.asarray(values)])})


def values(message):
    return message.content["arrays"].to_numpy_ndarrays()[0]


def ask(link, site, numbers):
    [node_id] = [node_id for node_id, name in link.names.items() if name == site]
    [message_id] = link.push_messages([Message(arrays(numbers), node_id, "train")])
    return message_id


def answer(link, message_id):
    deadline = time.monotonic() + 60
    while not (replies := link.pull_messages([message_id])):
        assert time.monotonic() < deadline
        link.wait(1)
    return replies[0]


def doubler(calls):
    app = ClientApp()

    @app.train()
    def train(message, context):
        calls.append(message.metadata.message_id)
        if values(message).size == 0:
            raise ValueError("patient 4711 has no blood pressure")
        return Message(arrays(2 * values(message)), reply_to=message)

    return app


@contextmanager
def running(kit, calls):
    """A node in a thread. It must end by itself, so the block has to dismiss it."""
    ended = threading.Event()

    def take_part():
        Node(read_site_kit(kit), doubler(calls), patience=20).run()
        ended.set()

    threading.Thread(target=take_part, daemon=True).start()
    yield
    assert ended.wait(60)


def test_a_12_mb_array_makes_the_round_trip_and_the_node_ends_when_dismissed(kits, link):
    numbers = np.random.default_rng(0).normal(size=1_500_000)
    with running(kits / "a", []):
        reply = answer(link, ask(link, "a", numbers))
        assert all(path.name.startswith("link.db") for path in (kits.parent / "link").iterdir())
        link.dismiss()
    np.testing.assert_array_equal(values(reply), 2 * numbers)
    assert link.names[reply.metadata.src_node_id] == "a"
    assert link.get_node_ids() == set()


def test_an_error_reply_carries_no_data_and_the_node_goes_on(kits, link, caplog):
    with running(kits / "a", []):
        failure = answer(link, ask(link, "a", []))
        success = answer(link, ask(link, "a", [1]))
        link.dismiss()
    assert "4711" not in failure.error.reason and "4711" in caplog.text
    assert values(success) == [2]


def test_a_site_that_dies_half_way_through_its_reply_gets_the_message_again(
    kits, link, monkeypatch
):
    message_id = ask(link, "a", [1, 2])
    with monkeypatch.context() as patch, connect(read_site_kit(kits / "a")) as first_life:
        patch.setattr(connection, "push_objects", lambda *_, **__: None)
        message = first_life.download(*first_life.poll())
        assert first_life.upload(pack(Message(arrays([0, 0]), reply_to=message)))
    assert link.pull_messages([message_id]) == []
    with running(kits / "a", []):
        assert list(values(answer(link, message_id))) == [2, 4]
        link.dismiss()


def test_a_reply_that_was_cut_off_is_sent_again_without_computing_it_again(kits, link, monkeypatch):
    push, calls = connection.push_objects, []

    def break_once(*arguments, **options):
        monkeypatch.setattr(connection, "push_objects", push)
        raise LostError

    class LostError(grpc.RpcError):
        def code(self):
            return grpc.StatusCode.DEADLINE_EXCEEDED

        def details(self):
            return ""

    monkeypatch.setattr(connection, "push_objects", break_once)
    with running(kits / "a", calls):
        message_id = ask(link, "a", [3])
        assert values(answer(link, message_id)) == [6]
        link.dismiss()
    assert calls == [message_id]


def test_a_reply_after_the_deadline_is_not_taken(kits, link):
    message_id = ask(link, "a", [1])
    with connect(read_site_kit(kits / "a")) as site:
        message = site.download(*site.poll())
        link.cancel(message_id)
        assert not site.upload(pack(Message(arrays([2]), reply_to=message)))
    assert link.pull_messages([message_id]) == []


def test_a_site_can_neither_read_nor_answer_the_message_of_another(kits, link):
    message_id = ask(link, "a", [1])
    with connect(read_site_kit(kits / "a")) as a, connect(read_site_kit(kits / "b")) as b:
        envelope, tree = a.poll()
        with pytest.raises(ObjectPullError):
            b.download(envelope, tree)
        assert not b.upload(pack(Message(arrays([9]), reply_to=envelope)))
    assert link.pull_messages([message_id]) == []


def test_a_node_finds_a_server_that_was_started_again(kits):
    with running(kits / "a", []):
        with serving(kits) as link:
            assert values(answer(link, ask(link, "a", [1]))) == [2]
        with serving(kits) as link:
            assert values(answer(link, ask(link, "a", [2]))) == [4]
            link.dismiss()


def test_strangers_are_refused_with_the_reason(kits, link, tmp_path, port):
    provision(tmp_path / "other", f"127.0.0.1:{port}", ["a"])
    strangers = {
        "its key was revoked": read_site_kit(kits / "gone"),
        "not registered": replace(read_site_kit(kits / "a"), key=certificates.new_key()),
        "not trusted by this kit's CA": read_site_kit(tmp_path / "other/a"),
    }
    for reason, kit in strangers.items():
        with pytest.raises(InputError, match=reason):
            Node(kit, doubler([]), patience=20).run()
    assert link.get_node_ids() == set()


def test_a_node_gives_up_only_when_told_to(kits):
    with pytest.raises(RunError, match="cannot be reached"):
        Node(read_site_kit(kits / "a"), doubler([]), patience=0.1).run()


def test_a_port_in_use_is_bad_input(kits, port):
    with (
        socket.create_server(("127.0.0.1", port)),
        pytest.raises(InputError, match="port is in use"),
        serving(kits),
    ):
        pass


def test_a_reply_that_the_disk_cannot_hold_stops_the_server_with_the_cause(kits):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="File too large"), serving(kits) as link:
        message_id = ask(link, "a", [1])
        with connect(read_site_kit(kits / "a")) as site:
            reply = Message(arrays(np.arange(2e6)), reply_to=site.download(*site.poll()))
            resource.setrlimit(resource.RLIMIT_FSIZE, (4 * 2**20, limits[1]))
            try:
                with pytest.raises(ObjectPushError):
                    site.upload(pack(reply))
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        link.pull_messages([message_id])


def test_a_database_that_cannot_be_written_stops_the_server_with_the_cause(kits):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(RunError, match=r"Cannot write .*link\.db"), serving(kits) as link:
        site = read_site_kit(kits / "a")
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        logging.disable()  # pytest's capture is a file too
        try:
            with pytest.raises(grpc.RpcError), connect(site):
                pass
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            logging.disable(logging.NOTSET)
        link.get_node_ids()
