"""`nucfl check KIT`, and a site that meets a wrong certificate, over real TLS on loopback."""

import re
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256
from flwr.clientapp import ClientApp

from nucfl.cli import main
from nucfl.deploy import certificates
from nucfl.deploy.kits import read_server_kit, read_site_kit
from nucfl.deploy.link import open_link
from nucfl.deploy.node import Node, connect
from nucfl.deploy.provision import provision
from nucfl.deploy.rehearsal import check_kit
from nucfl.errors import RunError


@pytest.fixture
def kits(tmp_path, port, monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
    provision(tmp_path / "kits", f"127.0.0.1:{port}", ["a", "b", "gone"])
    provision(tmp_path / "kits", None, [], revoke=["gone"])
    return tmp_path / "kits"


@pytest.fixture
def link(kits):
    kit = read_server_kit(kits / "server")
    with open_link(kit, kit.address, kits.parent / "link") as link:
        yield link


@pytest.fixture
def check(capsys):
    def go(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["check", *map(str, arguments)])
        return ended.value.code, "".join(capsys.readouterr())

    return go


def test_a_check_names_each_step_and_does_not_join(kits, link, check):
    status, text = check(kits / "a")
    assert status == 0 and not link.get_node_ids()
    steps = re.findall(r"^(\w+): ", text, re.MULTILINE)
    assert [s for s in steps if s != "Kit"] == [
        "Proxy",
        "Address",
        "Port",
        "TLS",
        "Clock",
        "Version",
    ]
    with connect(read_site_kit(kits / "a"), "the client"):
        assert check(kits / "a")[0] == 0


def test_the_servers_kit_listens_until_every_site_has_checked(kits, check):
    lines = check_kit(kits / "server", None)
    assert next(lines).startswith("Listening") and "a, b" in next(lines)
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(list, lines)
        assert check(kits / "a")[0] == 0 and not rest.done()
        assert check(kits / "b")[0] == 0
        assert rest.result(20) == ["Every site can reach this server."]


def test_each_fault_on_the_way_is_named(kits, check, monkeypatch):
    status, text = check(kits / "a")
    assert status == 1 and "Nothing listens at" in text

    def unknown(*arguments, **options):
        raise socket.gaierror(-2, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    assert "cannot look up the name" in check(kits / "a")[1]
    assert check(kits / "a", "--set", "rounds=1")[0] == 2


def test_a_wrong_key_ca_clock_or_version_is_named(kits, link, check, monkeypatch, tmp_path, port):
    class Ahead(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(minutes=2)

    provision(tmp_path / "other", f"127.0.0.1:{port}", ["a"])
    for kit, words in {kits / "gone": "revoked", tmp_path / "other/a": "this kit's CA"}.items():
        status, text = check(kit)
        assert status == 2 and words in text and "TLS:" not in text
    monkeypatch.setattr("nucfl.deploy.fleet.__version__", "9.9")
    status, text = check(kits / "a")
    assert status == 1 and "runs nucfl 9.9" in text
    assert not link.fleet.checked  # the server goes on listening until that site has upgraded
    for module in ("node", "rehearsal"):
        monkeypatch.setattr(f"nucfl.deploy.{module}.datetime", Ahead)
    status, text = check(kits / "a")
    assert status == 1 and re.search(r"clock is 12\d s ahead", text)


@contextmanager
def answering_as(name, folder, port):
    """A TLS port that shows a certificate of its own making, and says nothing more."""
    key, now = certificates.new_key(), datetime.now(UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1).not_valid_before(now)
    shown = builder.not_valid_after(now + timedelta(9)).sign(key, SHA256())
    (pem := folder / "shown.pem").write_bytes(
        certificates.private_pem(key) + certificates.certificate_pem(shown)
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)

    def serve():
        with suppress(OSError):
            while caller := listener.accept()[0]:
                with caller, suppress(OSError):
                    context.wrap_socket(caller, server_side=True).close()

    with socket.create_server(("127.0.0.1", port)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield
        listener.shutdown(socket.SHUT_RDWR)


def test_a_site_waits_for_a_networks_portal_to_go(kits, port, tmp_path):
    portal = x509.Name.from_rfc4514_string("CN=Hotel")
    with answering_as(portal, tmp_path, port):
        node = Node(read_site_kit(kits / "a"), ClientApp(), patience=0)
        with pytest.raises(RunError, match=r"Gave up .* a network's portal"):
            node.run()


def test_a_site_waits_while_the_certificate_seems_expired(kits, monkeypatch):
    fault = ssl.SSLCertVerificationError()
    fault.verify_code, fault.verify_message = 10, "certificate has expired"
    monkeypatch.setattr("nucfl.deploy.diagnosis._certificate_error", lambda kit: fault)
    with pytest.raises(RunError, match=r"Gave up .* expired by this machine's clock"):
        Node(read_site_kit(kits / "a"), ClientApp(), patience=0).run()
