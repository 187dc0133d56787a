"""Provisioning: what kits hold, and what running it again may and may not change."""

import json
import shutil
import stat
from datetime import timedelta

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError

from nucfl.deploy import certificates
from nucfl.deploy.address import Address
from nucfl.deploy.kits import read_server_kit, read_site_kit
from nucfl.deploy.provision import provision
from nucfl.errors import InputError
from nucfl.runtime.files import write_atomically

SERVER = "fl.example.org:9092"


@pytest.fixture
def kits(tmp_path):
    provision(tmp_path / "kits", SERVER, ["a", "b"])
    return tmp_path / "kits"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def verify(kits, host):
    """Check the server's certificate as site a would, by the web's own rules."""
    authority = x509.load_pem_x509_certificate(read_site_kit(kits / "a").authority)
    certificate = x509.load_pem_x509_certificate(read_server_kit(kits / "server").certificate)
    verifier = PolicyBuilder().store(Store([authority])).build_server_verifier(x509.DNSName(host))
    return verifier.verify(certificate, [])


def test_each_kit_holds_only_its_own_key_and_nobody_else_can_read_it(kits):
    keys = sorted(
        path for path in kits.rglob("*") if path.is_file() and b"PRIVATE" in path.read_bytes()
    )
    assert [path.relative_to(kits).as_posix() for path in keys] == [
        "a/site.key",
        "b/site.key",
        "ca.key",
        "server/server.key",
    ]
    assert {stat.S_IMODE(path.stat().st_mode) for path in keys} == {0o600}
    assert len({path.read_bytes() for path in keys}) == 4


def test_the_certificate_is_good_for_the_servers_name_alone(kits):
    assert len(verify(kits, "fl.example.org")) == 2
    with pytest.raises(VerificationError):
        verify(kits, "other.example.org")


def test_adding_a_site_disturbs_no_other(kits):
    before = {name: contents(kits / name) for name in ("a", "b", "server")}
    changes = provision(kits, SERVER, ["c"])
    assert (changes.added, changes.kept) == (["c"], ["a", "b"])
    assert contents(kits / "a") == before["a"] and contents(kits / "b") == before["b"]
    assert contents(kits / "server")["server.crt"] == before["server"]["server.crt"]
    server = read_server_kit(kits / "server")
    assert server.sites == {
        name: certificates.public_pem(read_site_kit(kits / name).key) for name in "abc"
    }


def test_a_kit_that_was_handed_out_stays_valid(kits, tmp_path):
    shutil.move(kits / "b", tmp_path / "b")
    provision(kits, SERVER, ["a", "b", "c"])
    key = certificates.public_pem(read_site_kit(tmp_path / "b").key)
    assert read_server_kit(kits / "server").sites["b"] == key


def test_a_revoked_key_stays_revoked_when_its_site_returns(kits):
    old = certificates.public_pem(read_site_kit(kits / "b").key)
    provision(kits, SERVER, ["a", "b"], revoke=["b"])
    assert list(read_server_kit(kits / "server").sites) == ["a"]
    provision(kits, None, ["b"])
    server = read_server_kit(kits / "server")
    assert server.revoked == {old: "b"}
    assert server.sites["b"] == certificates.public_pem(read_site_kit(kits / "b").key) != old


def test_a_server_that_moves_keeps_its_old_name_and_the_sites_keep_their_keys(kits):
    key = (kits / "a/site.key").read_bytes()
    assert provision(kits, "new.example.org:443", []).moved
    assert read_site_kit(kits / "a").server == Address("new.example.org", 443)
    assert (kits / "a/site.key").read_bytes() == key
    assert verify(kits, "new.example.org") and verify(kits, "fl.example.org")


def test_an_expired_certificate_is_refused_and_provisioning_again_renews_it(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(certificates, "SERVER_LIFE", timedelta(hours=1))
        provision(tmp_path, SERVER, ["a"])
    with pytest.raises(InputError, match="expired"):
        read_server_kit(tmp_path / "server")
    provision(tmp_path, None, [])
    assert verify(tmp_path, "fl.example.org")


def test_a_full_disk_leaves_no_half_built_kit(kits, monkeypatch):
    def fail_at_the_manifest(path, *arguments):
        if path.name == "kit.json":
            raise OSError(28, "No space left on device", str(path))
        write_atomically(path, *arguments)

    before = set(kits.rglob("*"))
    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space left"):
        patch.setattr("nucfl.deploy.kits.write_atomically", fail_at_the_manifest)
        provision(kits, SERVER, ["c"])
    assert set(kits.rglob("*")) == before
    assert provision(kits, SERVER, ["c"]).added == ["c"]


@pytest.mark.parametrize(
    ("server", "sites", "words"),
    [
        ("fl.example.org", ["a"], "HOST:PORT"),
        ("https://fl.example.org:1", ["a"], "HOST:PORT"),
        ("fl.example.org:70000", ["a"], "HOST:PORT"),
        ("0.0.0.0:9092", ["a"], "where sites find"),
        (SERVER, ["a", "A"], "twice"),
        (SERVER, ["a", "a"], "twice"),
        (SERVER, ["Server"], "cannot name"),
        (SERVER, ["../a"], "cannot name"),
        (SERVER, [], "--sites"),
        (None, ["a"], "--server"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, server, sites, words):
    with pytest.raises(InputError, match=words):
        provision(tmp_path / "kits", server, sites)
    assert not (tmp_path / "kits").exists()


def test_it_will_not_write_into_a_folder_that_is_not_a_kit(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not one of these kits"):
        provision(tmp_path, SERVER, ["a"])


@pytest.mark.parametrize(
    ("names", "words"), [(["bb"], "Did you mean b"), (["a", "b"], "every site")]
)
def test_a_mistaken_revocation_is_refused(kits, names, words):
    with pytest.raises(InputError, match=words):
        provision(kits, None, [], revoke=names)


def test_the_wrong_folder_a_damaged_file_and_a_newer_format_are_named(kits):
    with pytest.raises(InputError, match="not a kit"):
        read_site_kit(kits)
    with pytest.raises(InputError, match="Use it with nucfl server"):
        read_site_kit(kits / "server")
    (kits / "a/site.key").write_text("cut short")
    with pytest.raises(InputError, match=r"site\.key is damaged"):
        read_site_kit(kits / "a")
    (kits / "b/kit.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="format 2"):
        read_site_kit(kits / "b")


@pytest.mark.parametrize(
    ("public", "bound"),
    [
        (SERVER, "0.0.0.0:9092"),
        ("[2001:db8::1]:1", "[::]:1"),
        ("localhost:1", "127.0.0.1:1"),
        ("127.0.0.1:1", "127.0.0.1:1"),
    ],
)
def test_only_a_kit_for_other_hosts_opens_the_port_to_them(public, bound):
    assert str(Address.parse(public, "--server").listening()) == bound
