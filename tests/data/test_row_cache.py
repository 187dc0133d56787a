import numpy as np
import pytest

from nucfl.data.cache import FORMAT, Cache, CacheError, as_keys, cache_path, hash_key
from nucfl.data.storage import LazyRows, chunks, concatenate, transform

ROWS = np.arange(40)


def value(row):
    return bytes([row]) * 30_000


def counting_cache(fails_at=None):
    computed = []

    def compute(rows):
        if fails_at in rows:
            raise KeyboardInterrupt
        computed.extend(rows.tolist())
        return [value(row) for row in rows]

    keys = as_keys(hash_key(bytes([row])) for row in ROWS)
    return Cache(cache_path("test"), keys, compute), computed


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUCFL_CACHE", str(tmp_path / "cache"))


def test_a_stopped_pass_keeps_its_whole_batches_and_nothing_is_computed_twice():
    with pytest.raises(KeyboardInterrupt):
        counting_cache(fails_at=25)[0].fill("Test", 10)
    cache, computed = counting_cache()
    assert (cache.fill("Test", 10), cache.fill("Test", 10)) == (20, 0)
    assert cache.read(np.array([39, 0, 39])) == [value(39), value(0), value(39)]
    assert computed == list(range(20, 40))
    assert cache.path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("refill", [False, True])
@pytest.mark.parametrize("harm", ["cut", "zeros", "bit", "other", "gone"])
def test_a_damaged_cache_is_never_trusted(harm, refill):
    cache, _ = counting_cache()
    cache.fill("Test", 10)
    whole = cache.path.read_bytes()
    half = len(whole) // 2
    harmed = {
        "cut": whole[:half],
        "zeros": whole[:half] + bytes(len(whole) - half),
        "bit": whole.replace(bytes([7]) * 1000, bytes([6]) + bytes([7]) * 999, 1),
        "other": b"some other file" * 100,
    }
    cache.path.unlink() if harm == "gone" else cache.path.write_bytes(harmed[harm])
    cache, computed = counting_cache()
    if refill:
        cache.fill("Test", 10)
    assert cache.read(ROWS) == [value(row) for row in ROWS]
    assert computed == [7] if harm == "bit" else len(computed) >= 15


def test_another_format_is_left_alone(monkeypatch):
    counting_cache()[0].fill("Test", 10)
    monkeypatch.setattr("nucfl.data.cache.FORMAT", FORMAT + 1)
    assert counting_cache()[0].fill("Test", 10) == len(ROWS)


def test_a_folder_that_cannot_be_written_is_named_with_the_remedy(tmp_path):
    (tmp_path / "cache").write_text("a file in the way")
    with pytest.raises(CacheError, match="Set NUCFL_CACHE"):
        counting_cache()[0].fill("Test", 10)


def test_lazy_rows_behave_as_the_array_that_they_stand_for():
    array = np.arange(120, dtype=np.float32).reshape(20, 2, 3)
    lazy = LazyRows(array.__getitem__, np.arange(20), (2, 3), array.dtype)
    picks = np.array([19, 3, 3, 0, 7])

    def worked(rows):
        joined = concatenate([rows[picks], array[:2], rows[:0], rows[1::2]])
        return transform(joined[::-1], lambda x: x.sum(2).astype(np.int64))

    expected, found = worked(array), worked(lazy)
    assert isinstance(found, LazyRows)
    assert (found.shape, found.dtype, found.nbytes) == (expected.shape, np.int64, expected.nbytes)
    np.testing.assert_array_equal(np.concatenate(list(chunks(found, 4))), expected)
