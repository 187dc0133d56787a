import errno
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from nucfl.runtime import system
from nucfl.runtime.files import remove_partials, replacing_together, write_atomically

OLD = {"model": "old", "summary": "old", "plots/a.svg": "old", "plots/b.svg": "old", "notes": "own"}


def fill(folder, files):
    for name, text in files.items():
        write_atomically(folder / name, text)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_a_set_replaces_its_own_names_and_removes_only_what_it_outdates(tmp_path):
    fill(tmp_path, OLD)
    new = {"model": "new", "summary": "new", "plots/a.svg": "new"}
    with replacing_together(tmp_path / "summary", ["plots/*.svg"]) as staged:
        fill(staged, new)
        assert OLD.items() <= contents(tmp_path).items()
    assert contents(tmp_path) == new | {"notes": "own"}
    assert not list(tmp_path.glob("*.partial"))


def test_a_failure_leaves_the_old_set_whole_and_names_the_final_path(tmp_path):
    fill(tmp_path, OLD)
    with (
        pytest.raises(OSError) as caught,
        replacing_together(tmp_path / "summary", ["plots/*"]) as staged,
    ):
        fill(staged, {"model": "new"})
        raise OSError(errno.ENOSPC, "No space left on device", str(staged / "summary"))
    assert contents(tmp_path) == OLD and caught.value.filename == str(tmp_path / "summary")


def test_a_folder_in_the_way_is_found_before_anything_moves(tmp_path):
    fill(tmp_path, OLD)
    with pytest.raises(IsADirectoryError), replacing_together(tmp_path / "plots") as staged:
        fill(staged, {"model": "new", "plots": "new"})
    assert contents(tmp_path) == OLD


def test_only_nucfls_own_scratch_files_are_removed(tmp_path):
    own = {"download.partial": "own", "model.backup.partial": "own"}
    fill(tmp_path, own | {"a/b.0123abcd.partial": "", "c.0123abcd.partial/d.4567abcd.partial": ""})
    remove_partials(tmp_path)
    assert contents(tmp_path) == own


def pretend(monkeypatch, platform, version=(3, 13, 0)):
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform=platform, version_info=version))


@pytest.mark.parametrize(("platform", "busy"), [("win32", 3), ("win32", 99), ("linux", 1)])
def test_only_windows_retries_a_rename_and_not_for_ever(tmp_path, monkeypatch, platform, busy):
    def replace(path, target, true=Path.replace):
        if len(pauses) < busy:
            raise PermissionError(errno.EACCES, "Access is denied")
        return true(path, target)

    fill(tmp_path, {"model": "old"})
    pretend(monkeypatch, platform)
    monkeypatch.setattr(system, "time", SimpleNamespace(sleep=(pauses := []).append))
    monkeypatch.setattr(Path, "replace", replace)
    if busy == 3:
        fill(tmp_path, {"model": "new"})
    else:
        with pytest.raises(PermissionError):
            fill(tmp_path, {"model": "new"})
    assert contents(tmp_path) == {"model": "new" if busy == 3 else "old"}
    assert bool(pauses) == (platform == "win32") and sum(pauses) < 5


@pytest.mark.parametrize("failure", [None, errno.ENOTSUP, errno.EIO])
def test_macos_flushes_the_drive_wherever_it_can(tmp_path, monkeypatch, failure):
    def control(descriptor, command):
        calls.append(command)
        if failure:
            raise OSError(failure, "refused")

    calls = []
    pretend(monkeypatch, "darwin")
    monkeypatch.setitem(sys.modules, "fcntl", SimpleNamespace(fcntl=control, F_FULLFSYNC="full"))
    monkeypatch.setattr("os.fsync", lambda _: calls.append("plain"))
    if failure == errno.EIO:
        with pytest.raises(OSError, match="refused"):
            fill(tmp_path, {"model": "new"})
        assert contents(tmp_path) == {}
    else:
        fill(tmp_path, {"model": "new"})
        assert calls == 2 * (["full", "plain"] if failure else ["full"])  # the file and its folder


@pytest.mark.parametrize(("version", "calls"), [((3, 11, 9), 1), ((3, 12, 3), 1), ((3, 12, 4), 0)])
def test_a_private_folder_on_windows_inherits_no_readers(tmp_path, monkeypatch, version, calls):
    commands = []
    pretend(monkeypatch, "win32", version)
    done = SimpleNamespace(returncode=0)
    monkeypatch.setattr(subprocess, "run", lambda command, **_: commands.append(command) or done)
    for _ in range(2):
        system.make_private_folder(tmp_path / "home")
    assert [words[:3] for words in commands] == calls * [
        ["icacls", str(tmp_path / "home"), "/inheritance:r"]
    ]
    assert (tmp_path / "home").stat().st_mode & 0o777 == 0o700
