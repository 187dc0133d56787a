from pathlib import Path

import pytest

from nucfl import InputError
from nucfl.compare.sweep import read_sweep

SWEEP = '[methods.a]\n[methods.b]\nrounds = 2\n[posthoc.F]\nmethod = "fedcal"\nonly = ["%s"]'


def test_a_variant_can_be_kept_to_some_methods(tmp_path):
    (path := tmp_path / "sweep.toml").write_text(SWEEP % "a")
    assert [list(cell.variants) for cell in read_sweep(path)] == [["F"], []]
    path.write_text(SWEEP % "c")
    with pytest.raises(InputError, match="only should list"):
        read_sweep(path)


@pytest.mark.parametrize(
    "name, cells",
    [("main", 36), ("heterogeneity", 18), ("algorithms", 90), ("cnn", 18), ("alexnet", 18)],
)
def test_the_small_studys_sweeps_are_valid(name, cells):
    assert len(read_sweep(Path(__file__).parents[2] / f"examples/study/{name}.toml")) == cells
