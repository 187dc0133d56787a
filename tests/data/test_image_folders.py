"""Image folders with mixed sizes, modes and stray files."""

import os

import numpy as np
import pytest
from dicom_files import scan
from PIL import Image

from nucfl.config.data import Data, ReadOptions
from nucfl.data import read_site
from nucfl.data.images import pictures
from nucfl.data.schema.merging import merge_schemas
from nucfl.data.simulation import read_simulated_data
from nucfl.errors import InputError

GREY = np.add.outer(np.arange(6) * 30, np.arange(8) * 5).astype(np.uint8)
PICTURE = Image.fromarray(GREY)


def save(path, image=PICTURE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def test_every_mode_and_size_gives_the_same_pixels(tmp_path, caplog):
    turned = Image.Exif()
    turned[0x0112] = 6
    for mode in ("L", "RGB", "RGBA", "LA", "P"):
        save(tmp_path / "cat" / f"{mode}.PNG", PICTURE.convert(mode))
    save(tmp_path / "cat" / "cmyk.tif", PICTURE.convert("RGB").convert("CMYK"))
    save(tmp_path / "cat" / "deep.png", Image.fromarray(GREY.astype(np.uint16) * 257))
    save(tmp_path / "cat" / "phone.png", PICTURE.rotate(90, expand=True), exif=turned)
    save(tmp_path / "dog " / "2024" / "big.bmp", PICTURE.resize((80, 60), Image.Resampling.NEAREST))
    for stray in (".DS_Store", "cat/._L.PNG", "cat/Thumbs.db", "cat/notes.txt"):
        (tmp_path / stray).write_bytes(b"\0")
    save(tmp_path / "__MACOSX" / "cat" / "a.png")
    dataset = read_site(tmp_path, ReadOptions())
    assert (dataset.classes, dataset.y.tolist()) == (["cat", "dog"], [0] * 8 + [1])
    np.testing.assert_array_equal(dataset.x[:8], np.broadcast_to(GREY, (8, 6, 8)))
    np.testing.assert_allclose(dataset.x[8], GREY, atol=4)
    assert "notes.txt" in caplog.text
    assert "Thumbs" not in caplog.text


def test_transparency_is_white_and_large_images_shrink(tmp_path):
    save(tmp_path / "a" / "clear.png", Image.new("RGBA", (400, 200)))
    assert read_site(tmp_path, ReadOptions()).x.shape == (1, 32, 64)
    assert read_site(tmp_path, ReadOptions(image_size=3)).x.tolist() == [[[255] * 3] * 3]


def test_grey_and_colour_sites_agree(tmp_path):
    save(tmp_path / "north" / "Cat" / "1.png", Image.new("L", (4, 4), 50))
    save(tmp_path / "south" / "cat" / "1.png", Image.new("L", (8, 8), 10))
    save(tmp_path / "south" / "dog" / "1.png", Image.new("RGB", (8, 8), (200, 0, 0)))
    north, south = (read_site(tmp_path / name, ReadOptions()) for name in ("north", "south"))
    schema = merge_schemas({"north": north.describe(), "south": south.describe()})
    assert (schema.encoded_shape, schema.classes) == ((3, 8, 8), ["cat", "dog"])
    assert north.tensors(schema)[0][:, 0, 0].tolist() == [[50, 50, 50]]
    assert south.tensors(schema)[0][:, 0, 0].tolist() == [[10, 10, 10], [200, 0, 0]]


def test_train_and_test_folders_and_a_class_called_train(tmp_path):
    for name in ("a/Train/cat/1", "a/Train/dog/1", "a/test/dog/1", "b/train/1", "b/car/1"):
        save(tmp_path / f"{name}.png")
    split = read_simulated_data(Data(source=str(tmp_path / "a"), clients=1), seed=0)
    assert (split.sites["site-0"].classes, split.test.classes) == (["cat", "dog"], ["dog"])
    assert read_site(tmp_path / "b", ReadOptions()).classes == ["car", "train"]


def test_a_link_back_to_the_folder_repeats_nothing(tmp_path):
    save(tmp_path / "cat" / "1.png")
    (tmp_path / "cat" / "up").symlink_to(tmp_path)
    assert len(read_site(tmp_path, ReadOptions())) == 1


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("cat/smith.png", lambda p: p.write_bytes(save(p).read_bytes()[:50]), "is damaged"),
        ("cat/smith.jpg", lambda p: p.write_text("hello"), "is damaged"),
        ("cat/smith.heic", lambda p: p.write_text("hello"), "convert it"),
        ("cat/smith.tif", lambda p: save(p, PICTURE.convert("F")), "32-bit"),
        ("cat/smith.tif", lambda p: save(p, save_all=True, append_images=[PICTURE]), "frames"),
        ("smith.png", save, "outside the class folders"),
    ],
)
def test_a_bad_image_is_named_only_at_its_site(tmp_path, name, write, message):
    save(tmp_path / "cat" / "good.png")
    write(tmp_path / name)
    with pytest.raises(InputError, match=f"smith.*{message}"):
        read_site(tmp_path, ReadOptions())


def test_empty_and_oversized_folders(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="holds no data"):
        read_site(tmp_path, ReadOptions())
    save(tmp_path / "cat" / "1.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(InputError, match="million pixels"):
        read_site(tmp_path, ReadOptions())


def test_an_image_is_known_by_its_content(tmp_path):
    save(tmp_path / "cat" / "named.png")
    save(tmp_path / "cat" / "unnamed", format="PNG")
    made = scan(GREY, WindowCenter=128, WindowWidth=256)
    made.save_as(tmp_path / "cat" / "whole", enforce_file_format=True)
    whole = (tmp_path / "cat" / "whole").read_bytes()
    (tmp_path / "cat" / "marked").write_bytes(whole[128:])
    (tmp_path / "cat" / "1.2.840.5").write_bytes(whole[132:])
    del made.file_meta
    for is_implicit in (False, True):
        made.save_as(tmp_path / "cat" / f"bare-{is_implicit}", implicit_vr=is_implicit)
    options = ReadOptions()
    np.testing.assert_array_equal(read_site(tmp_path, options).x, np.broadcast_to(GREY, (7, 6, 8)))
    # A run that an earlier release began keeps the rows that it had.
    assert len(read_site(tmp_path, ReadOptions(confirm=["*"]))) == 2


@pytest.mark.parametrize("name", ["head.nii.gz", "slide.svs", "more.zip", "1.dcm.gz"])
def test_images_in_a_format_that_is_not_read_are_not_just_skipped(tmp_path, name):
    save(tmp_path / "cat" / "1.png")
    for harmless in ("download.zip", "cat/labels.csv.gz"):
        (tmp_path / harmless).write_bytes(b"\0")
    assert len(read_site(tmp_path, ReadOptions())) == 1
    (tmp_path / "cat" / name).write_bytes(b"\0")
    with pytest.raises(InputError, match=f"not read: cat/{name}"):
        read_site(tmp_path, ReadOptions())
    assert len(read_site(tmp_path, ReadOptions(confirm=["pixels"]))) == 1


def test_names_that_are_not_utf_8_are_read_as_windows_wrote_them(tmp_path):
    save(tmp_path / os.fsdecode(b"caf\xe9/ren\xe9/a\xe9.png"))
    save(tmp_path / "café/ann/b.png", PICTURE.rotate(180))
    save(tmp_path / "tea/bob/c.png", PICTURE.rotate(90))
    dataset = read_site(tmp_path, ReadOptions(group="folder"))
    assert (dataset.describe().classes, dataset.y.tolist()) == (["café", "tea"], [0, 0, 1])


def test_a_lack_of_memory_is_one_line_that_names_the_file(tmp_path, monkeypatch):
    def run_out(*_):
        raise MemoryError

    path = save(tmp_path / "cat" / "huge.png", PICTURE.convert("RGBA"))
    monkeypatch.setattr(pictures.Image, "alpha_composite", run_out)
    monkeypatch.setenv("NUCFL_CACHE", str(tmp_path / ".cache"))
    with pytest.raises(InputError, match=f"^There is not enough memory to read {path}[^\n]*$"):
        read_site(tmp_path, ReadOptions())
