"""Scans that would come out nearly flat in 8 bits."""

import tomllib

import numpy as np
import pytest
from dicom_files import item, save, scan
from PIL import Image

from nucfl.config.data import ReadOptions
from nucfl.data.reading import read
from nucfl.errors import InputError
from nucfl.runs.migrations import migrate_model_2

FULL = {"WindowCenter": 2048, "WindowWidth": 4096}


def noise(row, high):
    return np.random.default_rng(row).integers(high, size=(16, 16)).astype(np.uint16)


def write(folder, make, count=24):
    for row in range(count):
        (folder / "ab"[row % 2]).mkdir(exist_ok=True)
        made, path = make(row), folder / "ab"[row % 2] / f"{row:02}"
        if isinstance(made, np.ndarray):
            Image.fromarray(made).save(path.with_suffix(".png"))
        else:
            save(made, path.with_suffix(".dcm"))
    return folder


def read_folder(folder, at_site=False, **keys):
    return read(folder, ReadOptions(**keys), at_site=at_site)


@pytest.mark.parametrize(
    "make",
    [
        lambda row: noise(row, 2**10),
        lambda row: noise(row, 2**14),
        lambda row: noise(row, 2**10) + 32768,
        lambda row: scan(noise(row, 4096), WindowCenter=50, WindowWidth=100),
        lambda row: scan(noise(row, 4096), "MONOCHROME1", WindowCenter=50, WindowWidth=10),
        lambda row: scan(noise(row, 4096), WindowCenter=32768, WindowWidth=65536),
    ],
    ids=["10 bits", "14 bits", "shifted", "white", "black", "wide"],
)
def test_flat_pictures_stop_with_a_window_that_works(make, tmp_path):
    with pytest.raises(InputError, match="nearly flat") as refusal:
        read_folder(write(tmp_path, make))
    lines = tomllib.loads(str(refusal.value).partition("[data]")[2])
    assert np.ptp(read_folder(tmp_path, **lines).x, axis=(1, 2)).min() > 200
    assert len(read_folder(tmp_path, confirm=["pixels"])) == 24


@pytest.mark.parametrize("twelve", [16, 1])
def test_files_on_two_scales_stop_with_no_window_to_paste(twelve, tmp_path):
    write(tmp_path, lambda row: noise(row, 2**12 if row < twelve else 2**16))
    with pytest.raises(InputError, match=rf"{twelve} of 24 .* one scale") as refusal:
        read_folder(tmp_path)
    assert "bounds =" not in str(refusal.value)


def test_a_window_that_whitens_many_files_stops_but_one_person_does_not_decide_it(tmp_path):
    write(tmp_path, lambda row: noise(row, 1000) + 2000 * (row < 8) + 2000 * (row == 0))
    with pytest.raises(InputError, match="8 of 24"):
        read_folder(tmp_path, at_site=True, bounds={"pixels": [0, 1000]})
    [note] = read_folder(tmp_path, at_site=True, bounds={"pixels": [0, 3000]}).notes
    assert "1 of 24" in note


def test_one_picture_that_its_own_window_whitens_is_found(tmp_path):
    narrow = {"WindowCenter": 50, "WindowWidth": 100}
    write(tmp_path, lambda row: scan(noise(row, 4096), **(narrow if row == 77 else FULL)), 120)
    with pytest.raises(InputError, match=r"1 of 120 .*77\.dcm"):
        read_folder(tmp_path)


def test_sound_scans_pass(tmp_path):
    def make(row):
        spot = np.zeros((16, 16), np.uint16)
        spot[:3, :3] = noise(row, 4096)[:3, :3]
        kinds = noise(row, 2**16), scan(noise(row, 4096), **FULL), scan(noise(row, 99))
        return (*kinds, scan(spot, **FULL), scan(noise(row, 2)), 16 * spot)[row % 6]

    assert not read_folder(write(tmp_path, make)).notes


def test_a_short_voi_table_is_mended_but_not_for_a_run_or_model_that_began_without(tmp_path):
    table = item()
    table.add_new("LUTDescriptor", "US", [4096, 0, 16])
    table.add_new("LUTData", "OW", np.arange(4096, dtype="<u2").tobytes())
    write(tmp_path, lambda row: scan(noise(row, 4096), VOILUTSequence=[table]))
    assert read_folder(tmp_path, confirm=["*"]).x.max() == 16
    mended = read_folder(tmp_path)
    assert mended.x.max() == 255 and "VOI table" in mended.notes[0]
    migrate_model_2(card := {"data_schema": {"kind": "images"}, "reading": {}})
    assert read(tmp_path, ReadOptions(**card["reading"]), mended.describe()).x.max() == 16
