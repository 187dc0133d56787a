"""A kit is the folder that one participant needs to take part."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, TypeVar

from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from pydantic import BaseModel, Field

from nucfl.deploy.address import Address
from nucfl.deploy.certificates import Key, certificate_pem, private_pem
from nucfl.errors import InputError
from nucfl.runtime.files import check_format, parse_json, write_atomically, writing
from nucfl.runtime.home import home_folder

FORMAT = 1
MANIFEST = "kit.json"
AUTHORITY = "ca.crt"
SERVER_CERTIFICATE = "server.crt"
SERVER_KEY = "server.key"
SITE_KEY = "site.key"

Parsed = TypeVar("Parsed")
Model = TypeVar("Model", bound=BaseModel)


class KitManifest(BaseModel):
    format: int = FORMAT
    role: Literal["server", "site"]
    name: str
    server: str


class ServerManifest(KitManifest):
    sites: dict[str, str] = Field(default_factory=dict)  # public keys by site name
    revoked: dict[str, str] = Field(default_factory=dict)  # site names by public key


@dataclass(frozen=True)
class ServerKit:
    folder: Path
    address: Address
    authority: bytes
    certificate: bytes
    key: bytes
    sites: dict[str, bytes]
    revoked: dict[bytes, str]


@dataclass(frozen=True)
class SiteKit:
    name: str
    server: Address
    authority: bytes
    key: Key

    @property
    def home(self) -> Path:
        """This site's folder in this federation, outside the kit. A replaced kit has the same."""
        federation = hashlib.sha256(self.authority).hexdigest()[:16]
        return home_folder() / "sites" / f"{self.name}-{federation}"


def read_server_kit(folder: Path) -> ServerKit:
    manifest = _read_manifest(folder, "server")
    certificate, key = read_certificate(folder / SERVER_CERTIFICATE), read_key(folder / SERVER_KEY)
    if certificate.public_key() != key.public_key():
        raise InputError(f"The key and certificate in {folder} do not match. Copy the kit again.")
    if certificate.not_valid_after_utc < datetime.now(UTC):
        raise InputError(
            f"The certificate in {folder} expired on {certificate.not_valid_after_utc:%Y-%m-%d}. "
            "Run nucfl provision again to renew it; the sites keep their kits."
        )
    return ServerKit(
        folder=folder,
        address=Address.parse(manifest.server, f"server in {folder / MANIFEST}"),
        authority=certificate_pem(read_certificate(folder / AUTHORITY)),
        certificate=certificate_pem(certificate),
        key=private_pem(key),
        sites={name: public.encode() for name, public in manifest.sites.items()},
        revoked={public.encode(): name for public, name in manifest.revoked.items()},
    )


def read_site_kit(folder: Path) -> SiteKit:
    manifest = _read_manifest(folder, "site")
    return SiteKit(
        name=manifest.name,
        server=Address.parse(manifest.server, f"server in {folder / MANIFEST}"),
        authority=certificate_pem(read_certificate(folder / AUTHORITY)),
        key=read_key(folder / SITE_KEY),
    )


def read_certificate(path: Path) -> x509.Certificate:
    return read_file(path, x509.load_pem_x509_certificate)


def read_key(path: Path) -> Key:
    key = read_file(path, lambda pem: load_pem_private_key(pem, password=None))
    if not isinstance(key, Key):
        raise InputError(f"{path} is not an elliptic-curve key. Use the one in the original kit.")
    return key


def read_record(path: Path, model: type[Model]) -> Model:
    values = read_file(path, lambda content: dict(parse_json(content)))
    check_format(values.get("format"), FORMAT, path)
    return read_file(path, model.model_validate_json)


def read_role(folder: Path) -> str:
    return _read_manifest(folder).role


def _read_manifest(folder: Path, role: str | None = None) -> ServerManifest:
    """Read either kind. A site's has no tables of keys, so they are empty."""
    if not (folder / MANIFEST).exists():
        example = "KITS/server" if role == "server" else "KITS/SITE"
        raise InputError(
            f"{folder} is not a kit: it has no {MANIFEST}. "
            f"Give one of the folders that nucfl provision wrote, as in {example}."
        )
    manifest = read_record(folder / MANIFEST, ServerManifest)
    if role not in (None, manifest.role):
        command = "server" if manifest.role == "server" else "client"
        raise InputError(f"{folder} is a {manifest.role}'s kit. Use it with nucfl {command}.")
    return manifest


def read_file(path: Path, parse: Callable[[bytes], Parsed]) -> Parsed:
    try:
        return parse(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged. Copy it again from the original.") from error


def write_file(path: Path, content: bytes | BaseModel) -> None:
    """Write a record as JSON. A private key is readable by its owner alone."""
    if isinstance(content, BaseModel):
        content = content.model_dump_json(indent=2).encode() + b"\n"
    with writing(path):
        write_atomically(path, content, 0o600 if path.suffix == ".key" else 0o666)
