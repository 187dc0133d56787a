import errno

import pytest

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
