"""Each site's own identity key, and the roster of those keys that sites may compare.

A key lives in the site's home and never in its kit. The coordinator makes the kits, and one who
held the sites' identity keys could stand between them.
"""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import BaseModel

from nucfl.deploy import kits
from nucfl.deploy.certificates import private_pem
from nucfl.errors import InputError, listing, suggestion
from nucfl.privacy.approval.record import ask, is_at_terminal
from nucfl.privacy.secagg.bonawitz.messages import MIN_COHORT, Identity, IdentityRoster
from nucfl.privacy.secagg.bonawitz.site import Masker
from nucfl.privacy.secagg.bonawitz.store import DiskSlots
from nucfl.runtime.home import make_home

IDENTITY_KEY = "identity.key"
ROSTER = "roster.json"

log = logging.getLogger("nucfl")


class _RosterFile(BaseModel):
    format: int = kits.FORMAT
    roster: IdentityRoster


def make_identity(kit: Path, made_here: bool = False) -> tuple[str, str]:
    """The work of `nucfl identity`. Return the site's roster entry, and how it came by its key."""
    site = kits.read_site_kit(kit)
    path = site.home / IDENTITY_KEY
    if _take_from_kit(kit, made_here):
        story = f"Moved the kit's key to {path}."
    else:
        story = f"Made a new key in {path}." if _make_key(site) else f"Reused the key in {path}."
    advice = "Keep that file to yourself. The line above is public."
    return f"{site.name}={read_identity(kit).public.hex()}", f"{story} {advice}"


def read_identity(kit: Path) -> Identity:
    site = kits.read_site_kit(kit)
    if not (path := site.home / IDENTITY_KEY).exists():
        raise InputError(
            f"There is no {path}. Run nucfl identity {kit} as the client's user, with its "
            "NUCFL_HOME, and send the line that it prints to the coordinator."
        )
    return Identity(site.name, _read_key(path))


def _read_key(path: Path) -> Ed25519PrivateKey:
    key = kits.read_file(path, lambda pem: serialization.load_pem_private_key(pem, password=None))
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(f"{path} is not an Ed25519 key. Restore the one that nucfl identity made.")
    return key


def _make_key(site: kits.SiteKit) -> bool:
    """False if the site has one already."""
    if is_new := not (site.home / IDENTITY_KEY).exists():
        _save_key(site, Ed25519PrivateKey.generate())
    return is_new


def _save_key(site: kits.SiteKit, key: Ed25519PrivateKey) -> None:
    make_home()
    kits.write_file(site.home / IDENTITY_KEY, private_pem(key))


def _take_from_kit(kit: Path, is_confirmed: bool) -> bool:
    """Move a key that an earlier nucfl left in the kit, if the operator says who made it."""
    site, found = kits.read_site_kit(kit), kit / IDENTITY_KEY
    own = site.home / IDENTITY_KEY
    if not found.exists():
        return False
    key = _read_key(found)
    if own.exists() and _read_key(own).public_key() == key.public_key():
        return False  # it was confirmed before, and the kit could not be written to
    question = f"Did you make {found} yourself, after you were given the kit? [y/N] "
    if not (is_confirmed or (is_at_terminal() and ask(question))):
        raise InputError(
            f"{found} is not used, because whoever handed over the kit may have made it and kept "
            f"a copy. If you made it yourself, run nucfl identity {kit} --made-here. Otherwise "
            f"delete it, run nucfl identity {kit}, and send the new line to the coordinator."
        )
    if own.exists():
        log.warning("It replaces the key in %s, so other sites will be asked to approve it.", own)
    _save_key(site, key)
    try:
        found.unlink()
    except OSError as error:
        log.warning("Delete %s, which could not be removed: %s.", found, error.strerror)
    return True


def make_roster(kit: Path, entries: Sequence[str], min_cohort: int | None = None) -> IdentityRoster:
    """Bring the roster in a server's kit up to date. Sites that are not named keep their keys."""
    sites = list(kits.read_server_kit(kit).sites)
    keys = _parse_entries(entries, sites)
    if (kit / ROSTER).exists():
        earlier = kits.read_record(kit / ROSTER, _RosterFile).roster
        keys = {name: key for name, key in earlier.keys.items() if name in sites} | keys
        min_cohort = earlier.min_cohort if min_cohort is None else min_cohort
    min_cohort = MIN_COHORT if min_cohort is None else min_cohort

    if len(sites) < MIN_COHORT:
        raise InputError(
            f"Secure aggregation needs at least {MIN_COHORT} sites, and {kit} has {len(sites)}. "
            "With two, each could work out the other's update from the sum."
        )
    if missing := [name for name in sites if name not in keys]:
        raise InputError(
            f"There is no identity key for {listing(missing)}. Each site runs nucfl identity on "
            "its own kit and sends you the line that it prints."
        )
    _check_min_cohort(min_cohort, len(sites))
    if twins := [name for name, key in keys.items() if list(keys.values()).count(key) > 1]:
        raise InputError(f"{listing(twins)} have the same identity key. Each needs its own.")
    roster = IdentityRoster(keys=dict(sorted(keys.items())), min_cohort=min_cohort)
    kits.write_file(kit / ROSTER, _RosterFile(roster=roster))
    return roster


def read_roster(kit: Path) -> IdentityRoster:
    sites = kits.read_server_kit(kit).sites
    if not (kit / ROSTER).exists():
        raise InputError(
            f"privacy.secure_aggregation = true needs a roster, and {kit} has none. Each site "
            f"runs nucfl identity on its own kit; give their lines to nucfl roster {kit}."
        )
    roster = kits.read_record(kit / ROSTER, _RosterFile).roster
    if missing := [name for name in sites if name not in roster.keys]:
        raise InputError(
            f"The roster in {kit} lacks {listing(missing)}. Give each such site's line from "
            f"nucfl identity to nucfl roster {kit}, and have all sites pin the new fingerprint."
        )
    return roster


def make_masker(
    kit: Path, state: Path, is_required: bool, roster: str | None, min_cohort: int | None
) -> Masker:
    """Return the masker that the options of `nucfl client` ask for. By default it pins nothing."""
    if not is_required:
        if roster is not None or min_cohort is not None:
            raise InputError("--roster and --min-cohort go with --secure-aggregation. Add it.")
        if _make_key(site := kits.read_site_kit(kit)):
            log.info("Made this site's identity key in %s.", site.home)
        return Masker(read_identity(kit), None, DiskSlots(state))
    _take_from_kit(kit, is_confirmed=False)
    identity = read_identity(kit)
    if roster is None:
        raise InputError(
            "--secure-aggregation needs --roster, with the fingerprint that the coordinator got "
            "from nucfl roster. Check with the other sites that they were given the same one."
        )
    pinned = parse_fingerprint(roster)
    min_cohort = MIN_COHORT if min_cohort is None else min_cohort
    _check_min_cohort(min_cohort, sites=int(pinned.partition("-")[0]))
    return Masker(identity, pinned, DiskSlots(state), min_cohort)


def parse_fingerprint(text: str) -> str:
    fingerprint = text.strip().lower()
    if not re.fullmatch(r"[1-9][0-9]*-[0-9a-f]{64}", fingerprint):
        raise InputError(
            "--roster takes the fingerprint that nucfl roster printed: the number of sites, a "
            f"hyphen and 64 hexadecimal digits. It got {text!r}."
        )
    return fingerprint


def _check_min_cohort(min_cohort: int, sites: int) -> None:
    if not MIN_COHORT <= min_cohort <= sites:
        raise InputError(
            f"--min-cohort must be from {MIN_COHORT} to the number of sites, {sites}, "
            f"but is {min_cohort}."
        )


def _parse_entries(entries: Sequence[str], sites: list[str]) -> dict[str, bytes]:
    keys: dict[str, bytes] = {}
    for entry in entries:
        name, _, key = entry.strip().partition("=")
        if not re.fullmatch(r"[0-9a-fA-F]{64}", key):
            raise InputError(
                f"{entry!r} is not a line from nucfl identity, which is a site's name, an equals "
                "sign and 64 hexadecimal digits."
            )
        if name not in sites:
            raise InputError(f"The server's kit has no site {name!r}. {suggestion(name, sites)}")
        if keys.setdefault(name, bytes.fromhex(key)) != bytes.fromhex(key):
            raise InputError(f"{name} is given two different keys. Ask that site which is right.")
    return keys
