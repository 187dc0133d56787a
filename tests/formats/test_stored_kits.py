"""Format 1's kits, spelled out. Keys are made afresh, so none is stored and no certificate expires.

Never change this layout: add another beside it.
"""

import json

import pytest

from nucfl.deploy import certificates
from nucfl.deploy.kits import read_server_kit, read_site_kit
from nucfl.deploy.provision import provision

HOST, ADDRESS = "fl.example.org", "fl.example.org:9092"


@pytest.fixture
def keys():
    return {name: certificates.new_key() for name in ("ca", "server", "north", "revoked")}


@pytest.fixture
def stored(tmp_path, keys):
    authority = certificates.authority_certificate(keys["ca"])
    server = certificates.server_certificate(keys["server"], [HOST], authority, keys["ca"])
    members = {
        "sites": {"north": certificates.public_pem(keys["north"]).decode()},
        "revoked": {certificates.public_pem(keys["revoked"]).decode(): "south"},
    }

    def record(**values):
        return json.dumps({"format": 1, "server": ADDRESS, **values}).encode()

    files = {
        "ca.key": certificates.private_pem(keys["ca"]),
        "register.json": record(hosts=[HOST], **members),
        "server/kit.json": record(role="server", name="server", **members),
        "server/server.crt": certificates.certificate_pem(server),
        "server/server.key": certificates.private_pem(keys["server"]),
        "north/kit.json": record(role="site", name="north"),
        "north/site.key": certificates.private_pem(keys["north"]),
    }
    for folder in (".", "server", "north"):
        (tmp_path / folder).mkdir(exist_ok=True)
        files[f"{folder}/ca.crt"] = certificates.certificate_pem(authority)
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    return tmp_path


def test_stored_kits_open_whole(stored, keys):
    server, north = read_server_kit(stored / "server"), read_site_kit(stored / "north")
    assert (north.name, str(north.server), str(server.address)) == ("north", ADDRESS, ADDRESS)
    assert server.sites == {"north": certificates.public_pem(north.key)}
    assert server.revoked == {certificates.public_pem(keys["revoked"]): "south"}


def test_a_site_can_be_added_to_stored_kits(stored):
    before = read_server_kit(stored / "server")
    provision(stored, None, ["east"])
    after, east = read_server_kit(stored / "server"), read_site_kit(stored / "east")
    assert after.sites == before.sites | {"east": certificates.public_pem(east.key)}
    assert (after.revoked, after.key) == (before.revoked, before.key)
    assert east.authority == before.authority
