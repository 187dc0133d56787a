"""The link and the node over real gRPC and TLS on loopback, in threads, with a toy ClientApp."""

import os
import re
import resource
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from grpc import RpcError
from processes import wait_until
from relay import Relay

from nucfl.deploy import certificates, wire
from nucfl.deploy.kits import read_server_kit, read_site_kit
from nucfl.deploy.link import open_link
from nucfl.deploy.node import Connection, Node, WithdrawnError, connect
from nucfl.deploy.provision import provision
from nucfl.deploy.wire import serialize
from nucfl.errors import InputError, RunError, SitesError
from nucfl.runtime import devices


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

    @app.query()
    def echo(message, context):
        return Message(message.content, reply_to=message)

    return app


def connected(kits, site):
    return connect(read_site_kit(kits / site), "a process of the test")


def receive(site):
    return site.download(*site.poll(), {})


@contextmanager
def running(kit, calls, **changes):
    """A node in a thread. It must end by itself, so the block has to dismiss it."""
    ended = threading.Event()

    def take_part():
        Node(replace(read_site_kit(kit), **changes), doubler(calls), patience=20).run()
        ended.set()

    threading.Thread(target=take_part, daemon=True).start()
    yield
    assert ended.wait(60)


def test_a_12_mb_array_makes_the_round_trip_and_the_node_ends_when_dismissed(kits, link):
    numbers = np.random.default_rng(0).normal(size=1_500_000)
    with running(kits / "a", []):
        reply = answer(link, ask(link, "a", numbers))
        assert not any((kits.parent / "link").iterdir())
        link.dismiss()
    np.testing.assert_array_equal(values(reply), 2 * numbers)
    assert link.names[reply.metadata.src_node_id] == "a"


def test_an_error_reply_carries_no_data_and_the_node_goes_on(kits, link, caplog):
    with running(kits / "a", []):
        failure = answer(link, ask(link, "a", []))
        success = answer(link, ask(link, "a", [1]))
        link.dismiss()
    assert "4711" not in failure.error.reason and "4711" in caplog.text
    assert values(success) == [2]


def test_a_site_whose_device_is_spoilt_reports_its_failure_and_ends(kits, link, monkeypatch):
    monkeypatch.setattr(devices, "_opened", {"cuda:0"})
    monkeypatch.setattr(devices, "_try_out", lambda device: "device-side assert triggered")
    message_id = ask(link, "a", [])
    with pytest.raises(RunError, match="cuda:0 stopped working"):
        Node(read_site_kit(kits / "a"), doubler([]), patience=20).run()
    assert answer(link, message_id).has_error()


def test_a_site_that_dies_half_way_through_its_reply_gets_the_message_again(
    kits, link, monkeypatch
):
    message_id = ask(link, "a", [1, 2])
    with monkeypatch.context() as patch, connected(kits, "a") as first_life:
        message = receive(first_life)
        patch.setattr(Connection, "_transfer", lambda *_: [])
        first_life.upload(serialize(Message(arrays([0, 0]), reply_to=message)))
        time.sleep(0.3)  # for its heartbeat to arrive
    assert link.pull_messages([message_id]) == []
    with running(kits / "a", []):
        assert list(values(answer(link, message_id))) == [2, 4]
        link.dismiss()


@pytest.mark.slow
@pytest.mark.oldest
def test_records_that_are_not_arrays_may_exceed_the_size_of_a_request(kits, link):
    large = {"bytes": np.random.default_rng(0).bytes(wire.MAX_REQUEST_BYTES + 1), "n": 3}
    content = RecordDict({"large": ConfigRecord(large), "small": ConfigRecord({"a": "b"})})
    with running(kits / "a", []):
        [message_id] = link.push_messages([Message(content, min(link.names), "query")])
        reply = answer(link, message_id)
        link.dismiss()
    assert dict(reply.content["large"]) == large and reply.content["small"]["a"] == "b"


def test_a_small_message_and_its_reply_take_one_call_each_and_only_from_their_site(
    kits, link, monkeypatch
):
    content = RecordDict({"step": ConfigRecord({"text": "b", "bytes": b"\0", "number": 3})})
    [message_id] = link.push_messages([Message(content, min(link.names), "query")])
    with connected(kits, "a") as a, connected(kits, "b") as b:
        for method in ("PullObject", "PushObject"):
            monkeypatch.setattr(a._stub, method, None)
        message = receive(a)
        reply = serialize(Message(message.content, reply_to=message))
        with pytest.raises(WithdrawnError):
            b.upload(reply)
        a.upload(reply)
    assert dict(answer(link, message_id).content["step"]) == dict(content["step"])


def test_a_signature_that_was_accepted_is_refused_once_it_is_old(kits, link, monkeypatch):
    class Later(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(minutes=6)

    monkeypatch.setattr(wire, "SIGNATURE_SECONDS", 1000)
    with connected(kits, "a") as site:
        monkeypatch.setattr("nucfl.deploy.fleet.datetime", Later)
        with pytest.raises(RpcError, match="Invalid timestamp"):
            site.poll()


def test_a_reply_after_the_deadline_is_not_taken(kits, link):
    message_id = ask(link, "a", [1])
    with connected(kits, "a") as site:
        message = receive(site)
        link.cancel(message_id)
        with pytest.raises(WithdrawnError):
            site.upload(serialize(Message(arrays([2]), reply_to=message)))
    assert link.pull_messages([message_id]) == []


def test_a_message_and_its_reply_live_as_long_as_the_server_says(kits, link):
    def send_a_day_ago(hours):
        message = Message(arrays([1]), min(link.names), "train", ttl=hours * 3600)
        message.metadata.created_at -= 24 * 3600
        return link.push_messages([message])[0]

    expired, alive = send_a_day_ago(hours=12), send_a_day_ago(hours=48)
    calls = []
    with running(kits / "a", calls):
        assert values(answer(link, alive)) == [2]
        link.dismiss()
    assert "expired" in answer(link, expired).error.reason and calls == [alive]


def test_a_site_can_neither_read_nor_answer_the_message_of_another(kits, link):
    message_id = ask(link, "a", [1])
    with connected(kits, "a") as a, connected(kits, "b") as b:
        envelope, tree = a.poll()
        with pytest.raises(WithdrawnError):
            b.download(envelope, tree, {})
        with pytest.raises(WithdrawnError):
            b.upload(serialize(Message(arrays([9]), reply_to=envelope)))
    assert link.pull_messages([message_id]) == []


def test_a_second_process_with_the_same_kit_is_refused(kits, link, caplog, monkeypatch):
    monkeypatch.setattr(wire, "HOLD_SECONDS", 0.2)
    second_calls = []
    with running(kits / "a", []):
        answer(link, ask(link, "a", [1]))
        with pytest.raises(InputError, match="another process is using this site's kit"):
            Node(read_site_kit(kits / "a"), doubler(second_calls), patience=20).run()
        assert values(answer(link, ask(link, "a", [2]))) == [4]
        link.dismiss()
    assert "Refused a second process with the kit of a" in caplog.text and not second_calls


def test_a_signature_by_another_key_and_a_wrong_clock_are_refused(kits, link, monkeypatch, caplog):
    class Ahead(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(minutes=1)

    node = Node(read_site_kit(kits / "a"), doubler([]), patience=0)
    monkeypatch.setattr("nucfl.deploy.node.datetime", Ahead)
    for _ in range(2):
        with pytest.raises(RunError, match="clock differs"):
            node.run()
    assert len(re.findall(r"Refused a, whose clock is (59|60) s ahead", caplog.text)) == 1
    other = certificates.new_key()
    monkeypatch.setattr(
        "nucfl.deploy.node.sign", lambda content, _: certificates.sign(content, other)
    )
    with pytest.raises(InputError, match="another key signed"):
        node.run()
    assert link.get_node_ids() == set()


@pytest.mark.slow
@pytest.mark.oldest
def test_a_flow_that_is_dropped_silently_costs_no_training_and_few_bytes(kits, link, port):
    numbers, calls = np.random.default_rng(0).normal(size=500_000), []
    with (
        Relay(port, drop_after=6e6) as relay,  # half way through the reply
        running(kits / "a", calls, server=relay.address),
    ):
        message_id = ask(link, "a", numbers)
        np.testing.assert_array_equal(values(answer(link, message_id)), 2 * numbers)
        link.dismiss()
    assert calls == [message_id] and relay.forwarded < 9e6
    assert relay.dropped_at < relay.connected_at[-1] < relay.dropped_at + 30


@pytest.mark.slow
def test_a_link_of_400_kbit_is_not_taken_for_a_dropped_one(kits, link, port):
    reply = np.random.default_rng(0).bytes(1_200_000)  # longer in transit than any deadline
    message_id = ask(link, "a", [1])
    with Relay(port, bytes_per_second=50_000) as relay:
        kit = replace(read_site_kit(kits / "a"), server=relay.address)
        with connect(kit, "slow") as site:
            content = RecordDict({"answer": ConfigRecord({"bytes": reply})})
            site.upload(serialize(Message(content, reply_to=receive(site))))
    assert answer(link, message_id).content["answer"]["bytes"] == reply
    assert len(relay.connected_at) == 1


@pytest.mark.parametrize(
    ("variable", "scheme", "exemption"),
    [
        ("http_proxy", "http://", ("no_proxy", "127.0.0.1")),
        ("https_proxy", "", ("no_proxy", "example.org, 127.0.0.0/8")),
        ("HTTPS_PROXY", "http://", ("NO_PROXY", "127.0.0.1")),
    ],
)
def test_a_proxy_that_refuses_is_named_without_its_password(
    kits, link, monkeypatch, variable, scheme, exemption
):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as proxy:  # it has no CONNECT
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        monkeypatch.setenv(variable, f"{scheme}me:secret@127.0.0.1:{proxy.server_port}")
        with pytest.raises(RunError, match=rf"proxy in \${variable}.*501") as refusal:
            Node(read_site_kit(kits / "a"), doubler([]), patience=0).run()
        proxy.shutdown()
    assert "secret" not in str(refusal.value)
    monkeypatch.setenv(*exemption)
    with connected(kits, "a"):
        assert len(link.get_node_ids()) == 1


def test_a_proxy_of_another_kind_is_not_blamed(kits, port, monkeypatch):
    monkeypatch.setenv("grpc_proxy", f"socks5://127.0.0.1:{port}")
    monkeypatch.setenv("no_grpc_proxy", "example.org")
    with pytest.raises(RunError, match=r"reached directly, and \$grpc_proxy is not used"):
        Node(read_site_kit(kits / "a"), doubler([]), patience=0).run()


def test_an_ipv6_address_may_be_written_in_full(tmp_path, port):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    provision(tmp_path / "kits", f"[0:0:0:0:0:0:0:1]:{port}", ["a"])
    assert not provision(tmp_path / "kits", f"[::1]:{port}", []).moved
    with serving(tmp_path / "kits") as link, connected(tmp_path / "kits", "a"):
        assert len(link.get_node_ids()) == 1


def test_a_node_finds_a_server_that_was_started_again(kits):
    with running(kits / "a", []):
        with serving(kits) as link:
            assert values(answer(link, ask(link, "a", [1]))) == [2]
        with serving(kits) as link:
            assert values(answer(link, ask(link, "a", [2]))) == [4]
            link.dismiss()


def test_a_stop_ends_the_site_at_fault_and_tells_the_others_only_its_name(kits, caplog):
    caplog.set_level("INFO", "nucfl")
    entry = "Site b lacks glucose\x1b[2J.\nError: forged"
    nodes = [Node(read_site_kit(kits / name), doubler([]), patience=20) for name in "ab"]
    with ThreadPoolExecutor() as pool:
        a, b = (pool.submit(node.run) for node in nodes)
        with pytest.raises(SitesError), serving(kits) as link:
            for name in "ab":
                answer(link, ask(link, name, [1]))
            raise SitesError(entry, {"b": entry})
        told = b.exception(20)
        wait_until(lambda: "rejoins by itself" in caplog.text, "a wait for the restart")
        with serving(kits) as link:
            answer(link, ask(link, "a", [1]))
            link.dismiss({"a": "It took no part."})
        assert a.result(20) == "  It took no part."
    assert isinstance(told, InputError)
    assert "\n  Site b lacks glucose\\x1b[2J.\n  Error: forged\n" in str(told)
    after = caplog.text.partition("The server has stopped")[2]
    assert "the data of b" in after and "glucose" not in after and "be reached" not in after


def test_the_servers_own_error_stays_with_it(kits, caplog):
    caplog.set_level("INFO", "nucfl")
    with ThreadPoolExecutor() as pool:
        with pytest.raises(InputError), serving(kits) as link:
            site = pool.submit(Node(read_site_kit(kits / "a"), doubler([]), patience=0).run)
            answer(link, ask(link, "a", [1]))
            raise InputError("The test set has the class 4711.")
        assert "it has stopped" in str(site.exception(20))
    assert "has been shown why" in caplog.text and "4711" not in caplog.text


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
        with connected(kits, "a") as site:
            reply = Message(arrays(np.arange(2e6)), reply_to=receive(site))
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**17, limits[1]))
            try:
                with pytest.raises(WithdrawnError):
                    site.upload(serialize(reply))
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        link.pull_messages([message_id])
