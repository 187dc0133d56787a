"""Arrays: .npz, idx and the built-in sets."""

import gzip
import pickle
import struct
from contextlib import suppress
from urllib.error import URLError

import numpy as np
import pytest
from sklearn.datasets import load_digits
from torchvision import datasets

from nucfl.config.data import Data, ReadOptions
from nucfl.data import arrays, read, read_site
from nucfl.data.simulation import read_simulated_data
from nucfl.errors import InputError

X = np.random.default_rng(0).integers(0, 256, (12, 5, 4), dtype=np.uint8)
Y = np.arange(12) % 3


def npz(folder, name="a.npz", **content):
    np.savez(folder / name, **content)
    return folder / name


def write_idx(path, array):
    content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def write_mnist(folder, suffix="", train="train", test="t10k"):
    folder.mkdir(parents=True, exist_ok=True)
    for prefix, rows in ((train, slice(8)), (test, slice(8, None))):
        write_idx(folder / f"{prefix}-images-idx3-ubyte{suffix}", X[rows])
        write_idx(folder / f"{prefix}-labels-idx1-ubyte{suffix}", Y[rows].astype(np.uint8))


def one_site(**settings):
    federation = read_simulated_data(Data(clients=1, **settings), seed=0)
    return federation.sites["site-0"], federation.test


def test_digits_are_scikit_learns():
    site, test = one_site()
    assert test is None
    np.testing.assert_array_equal(site.x, load_digits().images)
    np.testing.assert_array_equal(site.y, load_digits().target)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_folder_with_test_set_and_writers(tmp_path, suffix):
    write_mnist(tmp_path, suffix)
    np.savez(tmp_path / "writers.npz", train_writer=[7, 7, 3, 3, 3, 9, 7, 3])
    federation = read_simulated_data(Data(source=str(tmp_path), partition="natural"), seed=0)
    for site, rows in zip(federation.sites.values(), ([2, 3, 4, 7], [0, 1, 6], [5]), strict=True):
        np.testing.assert_array_equal(site.x, X[rows])
    np.testing.assert_array_equal(federation.test.x, X[8:])


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_truncated_idx_is_refused(tmp_path, suffix):
    write_mnist(tmp_path, suffix)
    path = tmp_path / f"train-images-idx3-ubyte{suffix}"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(InputError, match="cut short"):
        read_site(tmp_path, ReadOptions())


def test_medmnist_keys(tmp_path):
    parts = {"train": slice(6), "val": slice(6, 8), "test": slice(8, None)}
    content = {f"{part}_images": X[rows] for part, rows in parts.items()}
    content |= {f"{part}_labels": Y[rows, None] for part, rows in parts.items()}
    path = npz(tmp_path, **content)
    site, test = one_site(source=str(path))
    np.testing.assert_array_equal(site.x, X[:6])
    np.testing.assert_array_equal(test.y, Y[8:])
    assert read(path, ReadOptions(), test=True).fingerprint() == test.fingerprint()


def test_test_npz_takes_the_training_files_classes_and_no_limit(tmp_path):
    npz(tmp_path, "train.npz", x=X, y=Y, classes=["dog", "cat", "ant"])
    npz(tmp_path, "test.npz", x=X, y=Y)
    site, test = one_site(source=str(tmp_path), limit=5)
    assert (len(site), len(test)) == (5, 12)
    assert list(test.classes) == ["dog", "cat", "ant"]


def test_labels_may_be_text_floats_or_mapped(tmp_path):
    text = read_site(npz(tmp_path, x=X, y=np.array(["b", "a", "c"])[Y]), ReadOptions())
    assert [text.classes[k] for k in text.y[:3]] == ["b", "a", "c"]
    numbers = npz(tmp_path, x=X, y=np.array([10.0, 2.0, -1.0])[Y])
    assert read_site(numbers, ReadOptions()).classes == ["-1", "2", "10"]
    merged = read_site(numbers, ReadOptions(label_map={"10": "ill", "2.0": "ill", "-1": "well"}))
    assert [merged.classes[k] for k in merged.y[:3]] == ["ill", "ill", "well"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"images": X}, "needs the arrays x and y"),
        ({"x": X, "y": Y[:5]}, "one label a row"),
        ({"x": X, "y": np.eye(3)[Y]}, "one-hot"),
        ({"x": X, "y": Y + 0.5}, "not whole numbers"),
        ({"x": X, "y": np.full(12, np.inf)}, "not whole numbers"),
        ({"x": X, "y": Y, "classes": ["a", "b"]}, "from 0 to 1"),
        ({"x": X, "y": Y, "classes": ["a", "b", "a"]}, "twice"),
        ({"x": X[:0], "y": Y[:0]}, "no rows"),
        ({"x": Y, "y": Y}, "shape"),
        ({"x": np.where(X[3, 0, 0] == X, np.nan, X), "y": Y}, "not a finite number"),
        ({"x": np.full((12, 2), 1e300), "y": Y}, "not a finite number"),
        ({"x": X.astype(object), "y": Y}, "never unpickled"),
        ({"x": X, "y": Y, "writer": [1]}, "writers"),
    ],
)
def test_bad_npz(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_site(npz(tmp_path, **content), ReadOptions())


def test_missing_foreign_and_oversized_files(tmp_path, monkeypatch):
    path = npz(tmp_path, "north.npz", x=X, y=Y)
    with pytest.raises(InputError, match=r"Did you mean north\.npz"):
        read_site(tmp_path / "nort.npz", ReadOptions())
    (tmp_path / "b.npz").write_bytes(pickle.dumps([1]))
    with pytest.raises(InputError, match=r"not an \.npz"):
        read_site(tmp_path / "b.npz", ReadOptions())
    monkeypatch.setattr(arrays, "MAX_ARRAY_BYTES", 100)
    with pytest.raises(InputError, match="the limit"):
        read_site(path, ReadOptions())


@pytest.mark.slow
def test_any_damaged_byte_is_an_input_error_or_harmless(tmp_path):
    path = npz(tmp_path, x=X[:2, 0], y=Y[:2])
    whole, expected = path.read_bytes(), read_site(path, ReadOptions()).fingerprint()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x61]) + whole[place + 1 :])
        with suppress(InputError):
            assert read_site(path, ReadOptions()).fingerprint() == expected


def test_mnist_comes_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUCFL_DATA", str(tmp_path))
    write_mnist(tmp_path / "MNIST" / "raw")
    site, test = one_site(source="mnist")
    np.testing.assert_array_equal(site.x, X[:8])
    assert (len(test), list(site.classes)) == (4, list("0123456789"))


def test_emnist_is_turned_upright_and_its_letters_count_from_one(tmp_path, monkeypatch):
    monkeypatch.setenv("NUCFL_DATA", str(tmp_path))
    raw = tmp_path / "EMNIST" / "raw"
    write_mnist(raw, train="emnist-letters-train", test="emnist-letters-test")
    for part, rows in (("train", 8), ("test", 4)):
        write_idx(raw / f"emnist-letters-{part}-labels-idx1-ubyte", np.full(rows, 26, np.uint8))
    site, _ = one_site(source="emnist", emnist_split="letters")
    np.testing.assert_array_equal(site.x[0], X[0].T)
    assert (len(site.classes), site.classes[site.y[0]]) == (26, "z")


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist", "emnist", "cifar10", "cifar100"])
def test_download_without_a_network(tmp_path, monkeypatch, name):
    def offline(*args, **kwargs):
        raise URLError("no route")

    monkeypatch.setenv("NUCFL_DATA", str(tmp_path))
    for module in (datasets.mnist, datasets.cifar):
        monkeypatch.setattr(module, "download_and_extract_archive", offline)
    with pytest.raises(InputError, match=f"Cannot download {name}.*no route.*NUCFL_DATA"):
        one_site(source=name)


def test_the_bundled_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    from nucfl.data.simulation import read_built_in

    ours, theirs = read_built_in("digits", "")[0], load_digits()
    assert np.array_equal(ours.x, theirs.images) and np.array_equal(ours.y, theirs.target)
