import os
import pickle
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny_backbones as tiny
from dicom_files import save, scan

from nucfl.config.data import ReadOptions
from nucfl.config.policy import SitePolicy, plan_settings
from nucfl.config.sections import Config
from nucfl.data import storage
from nucfl.data.images import files as image_files
from nucfl.data.reading import CheckOnly, read, read_site
from nucfl.errors import InputError

READING = ReadOptions(image="file", group="patient", image_size=16)


@pytest.fixture
def manifest(tmp_path, monkeypatch):
    monkeypatch.setenv("NUCFL_CACHE", str(tmp_path / "cache"))
    return Path(tiny.write_manifest(tmp_path, "a", 4, seed=0))


@pytest.fixture
def decoded(monkeypatch):
    names, decode = [], image_files.decode_picture

    def spy(content, path, window):
        names.append(path.name)
        return decode(content, path, window)

    monkeypatch.setattr(image_files, "decode_picture", spy)
    return names


def test_each_row_gets_its_own_image_label_and_patient(manifest):
    manifest.write_text(manifest.read_text().replace("/", "\\"))
    dataset = read_site(manifest, READING)
    assert [dataset.classes[k] for k in dataset.y] == (["well"] * 3 + ["ill"] * 3) * 2
    assert len(set(dataset.groups)) == 4
    for row, pixels in enumerate(dataset.x):
        picture = tiny.picture(row, bright=row // 3 % 2).convert("RGB" if row % 3 else "L")
        expected = np.asarray(picture.convert("RGB").resize((16, 16)), int)
        assert np.abs(pixels - expected).max() <= 2


def test_a_patient_column_that_is_not_the_group_groups_the_rows(manifest):
    found, named = (
        read_site(manifest, ReadOptions(image="file", group=g)) for g in (None, "patient")
    )
    assert found.groups.tolist() == named.groups.tolist()


@pytest.mark.parametrize("backbone", [None, CheckOnly()])
@pytest.mark.parametrize("with_missing", [False, True])
def test_missing_and_damaged_files_are_listed_together(manifest, with_missing, backbone):
    folder = manifest.parent / "a"
    for name in ("1.png", "IM9"):
        (folder / name).write_bytes((folder / name).read_bytes()[:-200])
    if with_missing:
        (folder / "5.png").unlink()
    with pytest.raises(InputError) as refusal:
        read_site(manifest, READING, backbone)
    expected = ["1.png is damaged", *["5.png does not exist"] * with_missing, "IM9 is damaged"]
    first, *lines = str(refusal.value).splitlines()
    assert f"{len(expected)} of 12 images" in first
    assert all(words in line for words, line in zip(expected, lines, strict=True))
    assert "png" not in repr(refusal.value.public)


@pytest.mark.parametrize("settled", [0, 2])
def test_only_a_changed_file_is_decoded_again(manifest, decoded, settled, monkeypatch):
    monkeypatch.setattr(image_files, "_SETTLED_SECONDS", settled)
    path, black = manifest.parent / "a/IM0", np.zeros((40, 48), np.uint16)
    save(scan(black, WindowCenter=100, WindowWidth=100), path)
    before, status = read_site(manifest, READING), path.stat()
    save(scan(black + 999, WindowCenter=100, WindowWidth=100), path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = read_site(manifest, READING)
    assert decoded[12:] == ["IM0"]
    assert (before.x[0].max(), after.x[0].min()) == (0, 255)
    np.testing.assert_array_equal(before.x[1:], after.x[1:])


def test_on_windows_an_edit_that_keeps_the_size_and_dates_is_noticed(manifest, monkeypatch):
    path = manifest.parent / "a/IM0"
    before, status, stat = read_site(manifest, READING), path.stat(), Path.stat
    monkeypatch.setattr(image_files, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(image_files, "_SETTLED_SECONDS", 0)
    monkeypatch.setattr(Path, "stat", lambda p, **k: status if p == path else stat(p, **k))
    read_site(manifest, READING)
    path.write_bytes(path.read_bytes()[:-960] + bytes(960))
    assert (read_site(manifest, READING).x[0] != before.x[0]).any()


def write_ids(folder, cell, file, name="labels.csv", seed=0):
    """Twelve images, and a manifest in `folder`. Each pattern takes the row's number."""
    folder.mkdir(exist_ok=True)
    for row in range(12):
        (path := folder / file.format(row)).parent.mkdir(parents=True, exist_ok=True)
        tiny.picture(seed + row).save(path, format="PNG")
    lines = (f"{cell.format(row)},{row % 2}" for row in range(12))
    (folder / name).write_text("\n".join(["id,label", *lines]))
    return folder / name


def assert_read(dataset, seed=0):
    np.testing.assert_array_equal(dataset.x, [tiny.picture(seed + row) for row in range(12)])


@pytest.mark.parametrize(
    ("cell", "file"),
    [
        ("{:03}", "{:03}.png"),
        ("1.2.840.{}", "1.2.840.{}.PNG"),
        ("set/train/{}.png", "train/{}.png"),
        ("set\\train\\{}", "train/{}.png"),
        ("café/{}.png", "caf\udce9/{}.png"),
        ("é{}.png", "e\u0301{}.png"),
    ],
)
def test_a_path_that_can_mean_only_one_file_is_read(cell, file, tmp_path):
    dataset = read_site(write_ids(tmp_path / "set", cell, file), ReadOptions(image="id"))
    assert_read(dataset)
    assert sum("matched to the files" in note for note in dataset.notes) == 1


@pytest.mark.parametrize("folder", ["train", "images/train", "../scans"])
def test_ids_of_files_elsewhere_get_one_message_with_the_pattern_that_works(folder, tmp_path):
    manifest = write_ids(tmp_path / "set", "x{}", folder + "/x{}.png")
    with pytest.raises(InputError) as refusal:
        read_site(manifest, ReadOptions(image="id"))
    assert str(refusal.value).count("does not exist") == 1
    [pattern] = re.findall(r'(?m)^image_path = "(.*)"$', str(refusal.value))
    assert pattern == folder + "/{}.png"
    assert_read(read(manifest, ReadOptions(image="id", image_path=pattern)))


def test_an_id_of_two_files_is_not_guessed(tmp_path):
    write_ids(tmp_path / "set", "x{}", "x{}.jpg", seed=50)
    manifest = write_ids(tmp_path / "set", "x{}", "x{}.png")
    with pytest.raises(InputError, match=re.escape('one of "{}.jpg", "{}.png"')):
        read_site(manifest, ReadOptions(image="id"))


def test_a_test_manifest_is_not_given_the_training_images_of_the_same_ids(tmp_path):
    options = ReadOptions(image="id", image_path="train/{}.png")
    assert_read(read(write_ids(tmp_path, "{}", "train/{}.png", "train.csv"), options))
    assert_read(read(write_ids(tmp_path, "{}", "test/{}.png", "test.csv", 50), options), 50)


def test_a_server_cannot_say_where_a_sites_images_are():
    config = Config.model_validate({"data": {"image": "id", "image_path": "../private/{}.png"}})
    assert "image_path" not in plan_settings(config, server_evaluates=False)["data"]
    assert SitePolicy().read_options(config).image_path is None
    own = SitePolicy(own=ReadOptions(image_path="scans/{}"))
    assert own.read_options(config).image_path == "scans/{}"


def test_rows_on_the_disk_have_the_fingerprint_and_sums_of_rows_in_memory(manifest, monkeypatch):
    in_memory = read_site(manifest, READING)
    monkeypatch.setattr(storage, "RESIDENT_BYTES", 0)
    on_disk = read_site(manifest, READING)
    assert isinstance(on_disk.x, storage.LazyRows)
    on_disk = pickle.loads(pickle.dumps(on_disk))  # as it reaches a Ray worker
    assert on_disk.fingerprint() == in_memory.fingerprint()
    channels = in_memory.x.reshape(-1, 3)
    found = [(moments.mean, moments.deviation) for moments in on_disk.describe().moments]
    np.testing.assert_allclose(found, np.c_[channels.mean(0), channels.std(0)])


def test_with_no_cache_only_images_that_fit_in_memory_are_read(manifest, monkeypatch, caplog):
    (manifest.parent / "cache").write_text("a file in the way")
    assert len(read_site(manifest, READING)) == 12
    assert "read without it" in caplog.text
    monkeypatch.setattr(storage, "RESIDENT_BYTES", 0)
    with pytest.raises(InputError, match="Set NUCFL_CACHE"):
        read_site(manifest, READING)


def test_class_folders_may_hold_dicom_under_any_name(tmp_path):
    for value, name in enumerate(["ill/1.2.840.7", "ill/b.DCM", "well/IM1", "DICOMDIR"]):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        save(scan(np.full((8, 6), 50 * value, np.int16), RescaleIntercept=-50), path)
    dataset = read_site(tmp_path, ReadOptions(bounds={"pixels": [-50, 205]}))
    assert dataset.x.shape == (3, 8, 6)
    assert dataset.x[:, 0, 0].tolist() == [0, 50, 100]


def test_a_text_may_span_lines_but_may_not_be_empty_or_unclosed(tmp_path):
    path, options = tmp_path / "notes.csv", ReadOptions(text="note")
    path.write_bytes(b'label,note\r\nill,"Fever,\r\nrash, ""itch"""\r\nwell,5\' 9" tall\r\n')
    assert read_site(path, options).x.tolist() == ['Fever,\nrash, "itch"', "5' 9\" tall"]
    for rest, cause in (("well,\n", "holds no text"), ('well,"Fine\nill,Rash\n', "never closed")):
        path.write_text(f"label,note\nill,Fever\n{rest}")
        with pytest.raises(InputError, match=f"{cause}"):
            read_site(path, options)
