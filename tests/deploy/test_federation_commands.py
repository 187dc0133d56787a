"""Bad input to the three commands, refused before anything connects or listens."""

import pytest
from filelock import FileLock

from nucfl.cli import main


@pytest.fixture
def nucfl(deployed, monkeypatch, capsys):
    monkeypatch.chdir(deployed.folder)

    def run(command):
        with pytest.raises(SystemExit) as ended:
            main(command.split())
        captured = capsys.readouterr()
        return ended.value.code, captured.out + captured.err

    return run


def test_provision_says_what_changed(nucfl):
    status, output = nucfl("provision --sites c,d --revoke a --out kits")
    assert status == 0
    assert "New kit for d" in output and "Kept: b, c." in output and "Revoked: a." in output


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("server kits/a", "Use it with nucfl client"),
        ("server kits/server --listen 9092", "--listen takes HOST:PORT"),
        ("server kits/server --set roundz=1", "Did you mean rounds?"),
        ("server kits/server --resume", "--out"),
        ("server kits/server --out kits", "not an empty folder"),
        ("server kits/server --set data.test_source=absent.npz", "does not exist"),
        ("client kits/a --data absent.npz", "does not exist"),
        ("client kits/a --data broken.npz", "broken.npz"),
        ("client kits/a --data empty.csv", "empty.csv"),
        ("client kits/a --data ward.csv --set data.label=outcome", "no column named outcome"),
        ("client kits/a --data a.npz --share all", "none, statistics, samples"),
        ("client kits/a --data a.npz --device cuda:99", "no device"),
        ("client kits/a --data a.npz --allow model", "MODULE:NAME"),
        ("client kits/a --data a.npz --state a.npz/state", "--state"),
    ],
)
def test_bad_input_is_named(nucfl, deployed, command, words):
    (deployed.folder / "broken.npz").write_bytes(b"PK\x03\x04 cut short")
    (deployed.folder / "empty.csv").touch()
    (deployed.folder / "ward.csv").write_text("age,diagnosis\n50,yes\n60,no\n")
    status, output = nucfl(command + " --give-up-after 0" * command.startswith("client"))
    assert status == 2 and words in output


def test_a_table_that_needs_the_servers_settings_is_not_refused(nucfl, deployed):
    (deployed.folder / "ward.csv").write_text("age,diagnosis\n50,yes\n60,no\n")
    status, output = nucfl("client kits/a --data ward.csv --give-up-after 0")
    assert status == 1 and "checked in full when they arrive" in output and "Gave up" in output


def test_one_kit_serves_one_client_at_a_time(nucfl, deployed):
    with FileLock(deployed.kits / "a/state/lock"):
        status, output = nucfl("client kits/a --data a.npz --give-up-after 0")
    assert status == 2 and "already running" in output
