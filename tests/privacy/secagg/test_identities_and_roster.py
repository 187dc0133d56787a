"""Where a site's identity key comes from, and the roster that sites may compare."""

import shutil
from functools import partial

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from nucfl.cli import main
from nucfl.deploy.certificates import private_pem
from nucfl.deploy.identities import (
    make_identity,
    make_masker,
    parse_fingerprint,
    read_identity,
    read_roster,
)
from nucfl.deploy.kits import read_site_kit
from nucfl.deploy.provision import provision
from nucfl.errors import InputError


@pytest.fixture
def kits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    provision(tmp_path / "kits", "localhost:9092", ["a", "b", "c"])
    return tmp_path / "kits"


@pytest.fixture
def nucfl(kits, capsys):
    def run(command, status=0):
        with pytest.raises(SystemExit) as ended:
            main(command.split())
        output = capsys.readouterr()
        assert ended.value.code == status, output.err
        return output.err if status else output.out.strip()

    return run


@pytest.fixture
def lines(nucfl):
    return {site: nucfl(f"identity kits/{site}") for site in "abc"}


def test_a_site_makes_its_key_once_and_only_it_can_read_it(nucfl, kits, lines):
    assert nucfl("identity kits/a") == lines["a"] == f"a={read_identity(kits / 'a').public.hex()}"
    assert (read_site_kit(kits / "a").home / "identity.key").stat().st_mode & 0o777 == 0o600
    assert not list(kits.rglob("identity.key"))


def test_the_command_says_whether_it_made_the_key(kits):
    assert make_identity(kits / "a")[1].startswith("Made a new key")
    assert make_identity(kits / "a")[1].startswith("Reused the key")


def test_a_sites_first_start_makes_the_key_that_later_starts_and_a_new_kit_use(nucfl, kits):
    first = make_masker(kits / "a", kits / "a/state", False, None, None).identity.public
    assert make_masker(kits / "a", kits / "a/state", False, None, None).identity.public == first
    nucfl("provision --out kits --revoke a")
    shutil.rmtree(kits / "a", ignore_errors=True)
    nucfl("provision --out kits --sites a")
    assert nucfl("identity kits/a") == f"a={first.hex()}"


@pytest.fixture
def planted(kits):
    """The public half of a key that came with the kit of site a."""
    key = Ed25519PrivateKey.generate()
    (kits / "a/identity.key").write_bytes(private_pem(key))
    return key.public_key().public_bytes_raw()


def test_a_key_that_came_in_the_kit_is_never_used_unconfirmed(nucfl, kits, planted):
    assert "may have made it and kept a copy" in nucfl("identity kits/a", status=2)
    assert make_masker(kits / "a", kits / "a/state", False, None, None).identity.public != planted
    strict = f"client kits/a --data absent.npz --secure-aggregation --roster 3-{'0' * 64}"
    assert "--made-here" in nucfl(strict, status=2)
    assert (kits / "a/identity.key").exists() and read_identity(kits / "a").public != planted


@pytest.mark.parametrize("has_own", [False, True])
def test_a_confirmed_key_moves_out_of_the_kit(nucfl, kits, planted, has_own):
    if has_own:
        make_masker(kits / "a", kits / "a/state", False, None, None)
    assert nucfl("identity kits/a --made-here") == nucfl("identity kits/a") == f"a={planted.hex()}"
    assert not (kits / "a/identity.key").exists()


def test_at_a_terminal_the_operator_is_asked_who_made_the_key(kits, planted, monkeypatch):
    answers = [True, False]
    monkeypatch.setattr("nucfl.deploy.identities.is_at_terminal", lambda: True)
    monkeypatch.setattr("nucfl.deploy.identities.ask", lambda question: answers.pop())
    start = partial(make_masker, kits / "a", kits / "a/state", True, "3-" + "0" * 64, None)
    with pytest.raises(InputError, match="is not used"):
        start()
    assert start().identity.public == start().identity.public == planted


def test_the_fingerprint_depends_on_the_keys_and_the_minimum_and_not_their_order(nucfl, lines):
    first = nucfl("roster kits/server {a} {b} {c}".format(**lines))
    assert first.startswith("3-") and parse_fingerprint(f" {first.upper()}\n") == first
    assert nucfl("roster kits/server {c} {a} {b}".format(**lines)) == first
    assert nucfl(f"roster kits/server a={'1' * 64}") != first


def test_adding_and_revoking_a_site_keeps_the_others_keys(nucfl, kits, lines):
    nucfl("roster kits/server {a} {b} {c}".format(**lines))
    nucfl("provision --out kits --sites d")
    with pytest.raises(InputError, match="lacks d"):
        read_roster(kits / "server")
    four = nucfl(f"roster kits/server {nucfl('identity kits/d')}")
    assert four.startswith("4-") and nucfl("roster kits/server --min-cohort 4") != four
    nucfl("provision --out kits --revoke b")
    assert "from 3 to the number of sites, 3" in nucfl("roster kits/server", status=2)
    nucfl("roster kits/server --min-cohort 3")
    roster = read_roster(kits / "server")
    assert roster.keys == {site: read_identity(kits / site).public for site in "acd"}


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("identity kits/server", "Use it with nucfl server"),
        ("identity nowhere", "is not a kit"),
        ("roster kits/a {a} {b} {c}", "Use it with nucfl client"),
        ("roster kits/server {a} {b}", "no identity key for c"),
        ("roster kits/server {a} {b} {c}0", "is not a line from nucfl identity"),
        ("roster kits/server {a} {b} x{c}", "no site 'xc'"),
        ("roster kits/server {a} {b} {c} --min-cohort 2", "--min-cohort must be from 3"),
        ("roster kits/server {a} {b} {c} c=" + "0" * 64, "two different keys"),
        ("roster kits/server {a} b=" + "0" * 64 + " c=" + "0" * 64, "b, c have the same"),
    ],
)
def test_bad_input_is_named_and_writes_no_roster(nucfl, kits, lines, command, words):
    assert words in nucfl(command.format(**lines), status=2)
    assert not list(kits.rglob("roster.json"))


def test_two_sites_are_too_few(nucfl, lines):
    nucfl("provision --out kits --revoke c")
    assert "at least 3 sites" in nucfl("roster kits/server {a} {b}".format(**lines), status=2)


def test_a_missing_or_wrong_file_says_what_to_do(kits):
    with pytest.raises(InputError, match="Run nucfl identity"):
        read_identity(kits / "a")
    with pytest.raises(InputError, match="needs a roster"):
        read_roster(kits / "server")
    make_identity(kits / "a")
    shutil.copy(kits / "a/site.key", read_site_kit(kits / "a").home / "identity.key")
    with pytest.raises(InputError, match="not an Ed25519 key"):
        read_identity(kits / "a")
    with pytest.raises(InputError, match="--roster takes the fingerprint"):
        parse_fingerprint("roster.json")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--secure-aggregation", "needs --roster"),
        ("--roster {pin}", "go with --secure-aggregation"),
        ("--min-cohort 3", "go with --secure-aggregation"),
        ("--secure-aggregation --roster {pin} --min-cohort 4", "from 3 to the number of sites, 3"),
        ("--secure-aggregation --roster {pin} --min-cohort 2", "from 3 to the number of sites, 3"),
    ],
)
def test_a_sites_options_are_checked_before_it_connects(nucfl, lines, options, words):
    options = options.format(pin="3-" + "0" * 64)
    assert words in nucfl(f"client kits/a --data absent.npz {options}", status=2)
