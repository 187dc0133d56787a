from pathlib import Path

import pytest

from nucfl.compare.sweep import jobs_of, read_sweep
from nucfl.errors import InputError

EXAMPLES = [
    path
    for folder in ("paper", "study")
    for path in sorted((Path(__file__).parents[2] / "examples" / folder).glob("*.toml"))
]
METHODS = '[methods.plain]\ncalibration.loss = "none"\n[methods.NUCFL]\n'


@pytest.fixture
def cells_of(tmp_path):
    def read(text, *assignments):
        (tmp_path / "sweep.toml").write_text(text)
        return read_sweep(tmp_path / "sweep.toml", assignments)

    return read


def test_settings_grid_methods_and_seeds_multiply(cells_of, tmp_path):
    cells = cells_of(
        f"""
        seeds = [3, 4]
        base = {{ rounds = 7, training.epochs = 9 }}
        settings.own.data.source = "rows.npz"
        settings.bundled.rounds = 8
        grid = {{ "training.epochs" = [1, 2], data.alpha = [0.1, 1, 5] }}
        {METHODS}
        """
    )
    assert len({jobs_of(cell, tmp_path)[0].folder for cell in cells}) == len(cells) == 48
    first, last = cells[0].trained, cells[-1].trained
    assert cells[0].setting == "own, training.epochs=1, data.alpha=0.1"
    assert (first.seed, first.rounds, first.training.epochs) == (3, 7, 1)
    assert (first.data.source, first.calibration.loss) == (str(tmp_path / "rows.npz"), "none")
    assert (last.seed, last.rounds, last.data.alpha, last.calibration.loss) == (4, 8, 5, "dca")


def test_training_has_no_posthoc_step_and_variants_change_nothing_else(cells_of):
    cell = cells_of(f'posthoc.T = {{}}\nposthoc.F.method = "fedcal"\n{METHODS}')[0]
    configs = [cell.trained, *cell.variants.values()]
    assert [config.posthoc.method for config in configs] == ["none", "auto", "fedcal"]
    assert len({config.model_dump_json(exclude={"posthoc"}) for config in configs}) == 1


def test_without_variants_the_configs_own_step_is_the_variant(cells_of):
    assert list(cells_of(METHODS)[0].variants) == ["calibration"]
    assert not cells_of(METHODS, "posthoc.method=none")[0].variants


def test_set_overrides_the_base_and_narrows_the_grid_and_seeds(cells_of):
    text = f"seeds = [0, 1]\nbase.rounds = 9\ngrid.data.alpha = [0.1, 1]\n{METHODS}"
    cells = cells_of(text, "rounds=2", "data.alpha=1", "seeds=[5]")
    assert [(c.setting, c.seed, c.trained.rounds) for c in cells] == [("data.alpha=1", 5, 2)] * 2
    with pytest.raises(InputError, match=r"would undo methods\.plain"):
        cells_of(text, "calibration.loss=mdca")


def test_names_cannot_leave_the_folder_or_share_one(cells_of, tmp_path):
    names = ["..", "../x", "/x", "a b", "a-b", "A-B", "x" * 300, "x" * 301, "β"]
    cells = cells_of("".join(f'[methods."{name}"]\n' for name in names).replace("β", r"\u03b2"))
    folders = [jobs_of(cell, tmp_path)[0].folder.parents[1].resolve() for cell in cells]
    assert {folder.parent for folder in folders} == {tmp_path / "runs" / "base"}
    assert len({folder.name.lower() for folder in folders}) == len(names)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "methods is missing"),
        (f"sedes = [1]\n{METHODS}", "Did you mean seeds"),
        (f"seeds = [1, 1]\n{METHODS}", "twice"),
        (f"seeds = []\n{METHODS}", "seeds"),
        (f"base.seed = 1\n{METHODS}", r"Use seeds = \["),
        (f"grid.rounds = 3\n{METHODS}", "grid.rounds should be a list"),
        (f"grid.rounds = [3, 3]\n{METHODS}", "twice"),
        (f"grid.rounds = [3, 0]\n{METHODS}", "rounds=0, methods.plain: rounds = 0"),
        (f"{METHODS}training.epoch = 2", "methods.NUCFL: .* Did you mean training.epochs"),
        (f'posthoc.V.method = "vector"\n{METHODS}', "posthoc.V: .* a holdout file of pooled rows"),
        (f'{METHODS}[methods.c]\nweight_from = "NUCLF"', "Did you mean NUCFL"),
        (f'{METHODS}weight_from = "NUCFL"', "weight of its own"),
        (f'{METHODS}weight_from = "plain"\ncalibration.weight = 1', "keep one"),
        (f'{METHODS}weight_from = "plain"', "plain has no weight to lend"),
        (f'{METHODS}[methods.c]\nweight_from = "NUCFL"\ncalibration.loss = "brier"', "takes no"),
    ],
)
def test_a_bad_sweep_names_the_place_and_the_cause(cells_of, text, cause):
    with pytest.raises(InputError, match=cause):
        cells_of(text)


def test_a_variant_can_be_kept_to_some_methods(cells_of):
    text = METHODS + '[posthoc.F]\nmethod = "fedcal"\nonly = ["%s"]'
    assert [list(cell.variants) for cell in cells_of(text % "plain")] == [["F"], []]
    with pytest.raises(InputError, match="only should list"):
        cells_of(text % "absent")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_no_example_sweep_trains_one_model_under_two_names(path):
    cells = read_sweep(path, ["seeds=[0]"])
    runs = {(cell.setting, cell.trained.model_dump_json(), cell.weight_from) for cell in cells}
    assert len(runs) == len(cells) > 1
