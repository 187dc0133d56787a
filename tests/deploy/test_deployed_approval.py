"""The three ways to approve a study, with real processes."""

import os
import pty
import subprocess
import sys
from functools import partial

import pytest
from deployment import SETTINGS
from processes import Process

from nucfl import InputError
from nucfl.runtime.home import make_home


def at_terminal(terminal, command, folder, environment, log):
    with log.open("w") as file:
        child = subprocess.Popen(
            command, cwd=folder, env=environment, stdin=terminal, stdout=file, stderr=file
        )
    return Process(child.pid, child.poll, log)


def write_study(folder):
    pairs = (setting.split("=") for setting in SETTINGS)
    lines = (f"{key} = {value if value.isdecimal() else repr(value)}" for key, value in pairs)
    (folder / "study.toml").write_text("\n".join(lines))
    return "study.toml"


@pytest.mark.slow
def test_a_file_a_command_and_a_terminal_each_approve_and_a_no_is_told(deployed):
    keyboard, terminal = pty.openpty()
    a = deployed.site("a", approve=write_study(deployed.folder))
    b = deployed.site("b", approve=None)
    arguments = "client", "kits/c", "--data", "c.npz", "--allow", "held_model:small"
    command = [sys.executable, "-m", "nucfl", *arguments]
    c = deployed.start(command, partial(at_terminal, terminal), HOLD="hold-c")
    server = deployed.server("strategy.min_clients=3", "rounds=2")

    a.says("rounds: 2, in place of 4")
    b.says("nucfl approve")
    c.says("Approve this study? [y/N]")
    server.says("Waiting for b to approve the study.")
    os.write(keyboard, b"n\n")
    for name in "ab":
        (approval := deployed.nucfl("approve", f"kits/{name}")).exits_with(0)
        assert "What will leave this site:" in approval.output
    server.exits_with(1)
    assert "c: its operator declined the study" in server.output
    assert " sent " not in deployed.sent("c")

    server = deployed.server()
    c.says("rounds: 4, in place of 30")
    b.says("rounds: 4, in place of 2")
    os.write(keyboard, b"y\n")
    deployed.nucfl("approve", "kits/b").exits_with(0)
    for process in (server, a, b, c):
        process.exits_with(0)
    assert deployed.taking_part() == ["abc"] * 4
    assert a.output.count("waits for approval") == 1
    os.close(keyboard), os.close(terminal)


def test_the_image_needs_its_home_mounted(monkeypatch):
    monkeypatch.setenv("NUCFL_HOME_IS_MOUNT", "1")
    with pytest.raises(InputError, match="Mount a lasting folder"):
        make_home()
