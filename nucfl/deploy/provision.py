"""Making kits, and later adding or revoking a site.

The authority's key and the register stay beside the kits and inside none of them, so a
participant's folder may be moved away and a stolen server kit can issue nothing.
"""

import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from filelock import FileLock
from pydantic import BaseModel, Field

from nucfl.deploy import certificates, kits
from nucfl.deploy.address import Address, as_ip
from nucfl.deploy.certificates import Key, certificate_pem, new_key, private_pem, public_pem
from nucfl.errors import InputError, suggestion
from nucfl.runtime.files import PARTIAL, writing
from nucfl.runtime.system import make_private_folder, rename

SERVER = "server"
AUTHORITY_KEY = "ca.key"
REGISTER = "register.json"
RESERVED = (SERVER, AUTHORITY_KEY, kits.AUTHORITY, REGISTER)


class Register(BaseModel):
    format: int = kits.FORMAT
    server: str
    hosts: list[str] = Field(default_factory=list)
    sites: dict[str, str] = Field(default_factory=dict)
    revoked: dict[str, str] = Field(default_factory=dict)


@dataclass(frozen=True)
class KitChanges:
    added: list[str]
    kept: list[str]
    revoked: list[str]
    moved: bool


def provision(
    out: Path, server: str | None, sites: Sequence[str], revoke: Sequence[str] = ()
) -> KitChanges:
    """Bring the kits in `out` up to date. A site that is not named is left as it is."""
    _plan(out, server, sites, revoke)  # bad input should not leave a folder behind
    with writing(out):
        make_private_folder(out)
        with FileLock(out / ".lock"):
            register, changes = _plan(out, server, sites, revoke)
            _write(out, register, changes)
    return changes


def _plan(
    out: Path, server: str | None, sites: Sequence[str], revoke: Sequence[str]
) -> tuple[Register, KitChanges]:
    address = None if server is None else Address.parse(server, "--server")
    if address and (ip := as_ip(address.host)) and ip.is_unspecified:
        raise InputError(f"--server is where sites find the server, so it cannot be {ip}.")
    if (out / REGISTER).exists():
        register = kits.read_record(out / REGISTER, Register)
    elif address and sites:
        register = Register(server=str(address))
    else:
        raise InputError(f"{out} holds no kits yet, so give --server HOST:PORT and --sites a,b,c.")

    moved = address is not None and address != Address.parse(register.server, REGISTER)
    if address:
        register.server = str(address)
        register.hosts = list(dict.fromkeys([*register.hosts, address.host]))
    for name in revoke:
        if name not in register.sites and name not in register.revoked.values():
            hint = suggestion(name, register.sites)
            raise InputError(f"--revoke: there is no site {name!r}. {hint}")
    revoked = [name for name in register.sites if name in revoke]
    for name in revoked:
        register.revoked[register.sites.pop(name)] = name

    kept = list(register.sites)
    added = [name for name in sites if name not in kept and name not in revoke]
    _check_names([*kept, *added])
    if not kept and not added:
        raise InputError("That would revoke every site. Add another with --sites first.")
    for name in [SERVER, *added]:
        _check_free(out, name)
    return register, KitChanges(added, kept, revoked, moved)


def _check_names(names: Sequence[str]) -> None:
    seen: set[str] = set()
    for name in names:
        if not re.fullmatch(r"[^\W_][\w.-]{0,63}", name) or name.lower() in RESERVED:
            raise InputError(
                f"--sites: {name!r} cannot name a site. Use up to 64 letters, digits, dots, "
                f"hyphens and underscores, starting with a letter or digit, and not {SERVER!r}."
            )
        if name.lower() in seen:  # some file systems ignore letter case
            raise InputError(f"--sites: {name!r} is there twice. Give each site its own name.")
        seen.add(name.lower())


def _check_free(out: Path, name: str) -> None:
    """A kit may replace nothing but an earlier kit from this same authority."""
    folder = out / name
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not (is_free or _is_kit(folder)):
        raise InputError(f"{folder} exists and is not one of these kits. Move it, or change --out.")


def _is_kit(folder: Path) -> bool:
    ours, theirs = folder.parent / kits.AUTHORITY, folder / kits.AUTHORITY
    return ours.is_file() and theirs.is_file() and ours.read_bytes() == theirs.read_bytes()


def _write(out: Path, register: Register, changes: KitChanges) -> None:
    """The register is written after the sites' kits, so a rerun completes an interrupted one."""
    authority, authority_key = _authority(out)
    trust = {kits.AUTHORITY: certificate_pem(authority)}
    for name in [*changes.added, *changes.kept]:
        site = kits.KitManifest(role="site", name=name, server=register.server)
        if name in changes.added:
            key = new_key()
            _write_kit(out / name, {**trust, kits.SITE_KEY: private_pem(key), kits.MANIFEST: site})
            register.sites[name] = public_pem(key).decode()
        elif changes.moved and _is_kit(out / name):
            kits.write_file(out / name / kits.MANIFEST, site)
    kits.write_file(out / REGISTER, register)

    server = kits.ServerManifest(role="server", name=SERVER, **register.model_dump())
    identity = _server_identity(out / SERVER, register.hosts, authority, authority_key)
    _write_kit(out / SERVER, {**trust, **identity, kits.MANIFEST: server})


def _authority(out: Path) -> tuple[x509.Certificate, Key]:
    if not (out / REGISTER).exists() and not (out / kits.AUTHORITY).exists():
        if not (out / AUTHORITY_KEY).exists():
            kits.write_file(out / AUTHORITY_KEY, private_pem(new_key()))
        certificate = certificates.authority_certificate(kits.read_key(out / AUTHORITY_KEY))
        kits.write_file(out / kits.AUTHORITY, certificate_pem(certificate))
    return kits.read_certificate(out / kits.AUTHORITY), kits.read_key(out / AUTHORITY_KEY)


def _server_identity(
    folder: Path, hosts: list[str], authority: x509.Certificate, authority_key: Key
) -> dict[str, bytes]:
    """Return a new key and certificate for the server, unless those in `folder` are still good."""
    key_path, path = folder / kits.SERVER_KEY, folder / kits.SERVER_CERTIFICATE
    is_issued = key_path.exists() and path.exists()
    if is_issued and certificates.is_still_valid(kits.read_certificate(path), hosts):
        return {}
    key = kits.read_key(key_path) if is_issued else new_key()
    certificate = certificates.server_certificate(key, hosts, authority, authority_key)
    return {key_path.name: private_pem(key), path.name: certificate_pem(certificate)}


def _write_kit(folder: Path, files: Mapping[str, bytes | BaseModel]) -> None:
    if folder.exists():
        for name, content in files.items():
            kits.write_file(folder / name, content)
        return
    with tempfile.TemporaryDirectory(suffix=PARTIAL, prefix=".", dir=folder.parent) as scratch:
        staged = Path(scratch) / folder.name
        make_private_folder(staged)
        _write_kit(staged, files)
        rename(staged, folder)
