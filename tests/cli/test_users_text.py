"""Names stay text on the screen, and input past a limit gets one line."""

import errno
import logging
import os
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import nucfl
from nucfl.cli import main
from nucfl.errors import visible
from nucfl.runtime.terminal import word_command

TITLE, FORGED = "\x1b]0;title\x07", "\nError: forged"
QUICK = ["--engine=inline", "--set=rounds=1", "--set=training.epochs=1", "--set=model.name=linear"]


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def go(status, *arguments):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        said = "".join(capsys.readouterr())
        assert ended.value.code == status, said
        assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]|^Error: forged", said, re.M)
        return said

    return go


def patients(seed, rows=300):
    rng = np.random.default_rng(seed)
    ill = rng.random(rows) < 0.4
    columns = {
        f"x{TITLE}{FORGED}": rng.normal(2 * ill).round(2),
        "[bold]ward[/]": rng.choice([f"a{TITLE}", "[/red]\u202eb\x9b"], rows),
        "label": np.where(ill, f"ill{TITLE}{FORGED}", "[/]well"),
    }
    return pd.DataFrame(columns)


@pytest.mark.slow
def test_no_command_lets_a_name_act_on_the_terminal_or_start_a_line(command, monkeypatch):
    files = [f"a{FORGED}.csv", f"b{TITLE}.csv", "new.csv"]
    for seed, name in enumerate(files):
        patients(seed).to_csv(name, index=False)
    assert r"ill\x1b]0;title\x07" in command(0, "check", files[0])
    said = command(0, "run", "--out=run", *QUICK, f"--set=data.sites={files[0]},{files[1]}")
    assert "Round 1/1" in said
    command(0, "predict", "run", "new.csv", "--out=p.csv", "--explain")
    assert f"ill{TITLE} Error: forged" in set(pd.read_csv("p.csv")["label"])  # a file is exact
    command(0, "audit", "p.csv")
    command(0, "monitor", "run", "new.csv")
    command(0, "adapt", "run", "new.csv", "--out=own")
    with monkeypatch.context() as patch:
        patch.setattr(sys.stdout, "isatty", lambda: True)
        assert "[/]well" in command(0, "predict", "run", "new.csv")

    bad = patients(3).astype(str)
    bad.iloc[7, 0] = f"7{TITLE}"
    bad.to_csv("bad.csv", index=False)
    assert r"x\x1b]0;title\x07\nError: forged" in command(2, "predict", "run", "bad.csv")
    Path("study.toml").write_text('[data]\nlabel = "y\\nError: forged"')
    command(2, "check", "new.csv", "study.toml")


def test_ordinary_text_in_any_script_is_left_alone():
    assert visible(text := "Größe 血压 می\u200cرود C:\\new") == text
    assert visible("a\tb\r\x00" + os.fsdecode(b"\xe9")) == r"a\tb\r\x00\xe9"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8_train_and_are_spelt_out_in_predictions(command, monkeypatch):
    # pytest would keep the log's raw records, which its workers cannot send.
    monkeypatch.setattr(logging.getLogger("nucfl"), "propagate", False)
    rng, odd = np.random.default_rng(0), os.fsdecode(b"a\xe9")
    for label in range(2):
        Path(f"scans/{label}").mkdir(parents=True)
        for number in range(30):
            pixels = rng.integers(0, 200, (8, 8), np.uint8) + 50 * label
            Image.fromarray(pixels).save(f"scans/{label}/{odd}{number}.png")
    command(0, "run", "--out", odd, *QUICK, "--set=data.source=scans", "--set=data.clients=2")
    assert r"0/a\xe90.png" in command(0, "predict", odd, "scans")
    command(0, "predict", odd, "scans", "--out", f"{odd}.csv")
    assert pd.read_csv(f"{odd}.csv")["file"][0] == r"0/a\xe90.png"
    Path("scans").rename(f"{odd}-scans")
    command(0, "monitor", odd, f"{odd}-scans")
    command(0, "adapt", odd, f"{odd}-scans", "--out", f"{odd}-own")
    np.savez(f"{odd}.npz", logits=rng.normal(size=(50, 2)), labels=rng.integers(0, 2, 50))
    command(0, "audit", f"{odd}.npz")

    patients(0).to_csv(f"{odd}-site.csv", index=False)
    assert r"a\xe9-site.csv is usable" in command(0, "check", f"{odd}-site.csv")
    said = command(2, "run", *QUICK, f"--set=data.source={odd}-site.csv")
    assert r"a\xe9-site.csv" in said and "not UTF-8" in said


DEEP = 2000
PAST_LIMITS = {
    "rounds = " + "[" * DEEP + "]" * DEEP: "deeper",
    "rounds = " + "[" * 40 + "]" * 40: "deeper",
    "rounds = " + "{a=" * DEEP + "1" + "}" * DEEP: "deeper",
    "data.label_map = {" + ".".join(["a"] * 100_000) + " = 1}": "deeper",
    "rounds = " + "9" * 5000: "digits",
    "rounds = 0x" + "f" * 5000: "digits",
    "training.lr = " + "9" * 400: "digits",
}


@pytest.mark.parametrize("line", PAST_LIMITS, ids=range(len(PAST_LIMITS)))
def test_a_config_past_a_limit_gets_one_short_line(command, line):
    Path("study.toml").write_text(line)
    for arguments in (["run", "study.toml"], ["run", "--set", line]):
        said = command(2, *arguments)
        assert PAST_LIMITS[line] in said and len(said) < 120


def test_a_config_that_holds_itself_is_refused():
    config = {"data": {}}
    config["data"]["label_map"] = config
    with pytest.raises(nucfl.InputError, match="deeper"):
        nucfl.run(config)


@pytest.mark.parametrize("text", ["[" * 100_000, '{"format": ' + "9" * 5000 + "}"], ids=[0, 1])
def test_json_past_a_limit_is_called_damaged(command, text):
    command(0, "provision", "--server=localhost:9092", "--sites=a")
    for name in ("a/kit.json", "server/kit.json", "register.json"):
        Path("kits", name).write_text(text)
    for arguments in ("client kits/a --data=a", "server kits/server", "provision"):
        assert "is damaged" in command(2, *arguments.split())
    Path(".p.csv.nucfl").write_text(text)
    assert "is damaged" in command(2, "predict", "run", "new.csv", "--out=p.csv")


def test_a_client_on_a_full_disk_names_the_file(command, monkeypatch):
    def fill(path, mode="r", *more, true=Path.open, **options):
        if path.name == "sent.log" and mode == "a":
            raise OSError(errno.ENOSPC, "No space left on device")
        return true(path, mode, *more, **options)

    command(0, "provision", "--server=localhost:9092", "--sites=a")
    patients(0).to_csv("a.csv", index=False)
    monkeypatch.setattr(Path, "open", fill)
    said = command(2, "client", "kits/a", "--data=a.csv", "--give-up-after=0")
    assert "sent.log: No space left" in said


def test_help_has_no_stray_backslash(command):
    said = command(0, "client", "--help")
    assert "[required]" in said and "\\" not in said


def test_a_command_is_quoted_for_the_systems_shell(monkeypatch):
    words, variables = ["nucfl", "run", r"C:\my runs\1", "a&b"], {"PYTHONPATH": "it's"}
    monkeypatch.setattr(sys, "platform", "win32")
    expected = r"""$env:PYTHONPATH='it''s'; nucfl run "C:\my runs\1" "a&b" """.strip()
    assert word_command(words, variables) == expected
