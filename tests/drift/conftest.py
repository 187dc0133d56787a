"""One finished run of three hospitals, of which one measures no lactate."""

import pytest
from wards import ward

import nucfl


@pytest.fixture(scope="session")
def hospitals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hospitals")
    tables = {"north": ward(700, 1), "south": ward(700, 2, age=68), "west": ward(300, 3)}
    tables["west"]["lactate"] = None
    for name, table in tables.items():
        table.to_csv(folder / f"{name}.csv", index=False)
    data = {"sites": [str(folder / f"{name}.csv") for name in tables], "label": "outcome"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUCFL_HOME", str(folder / "home"))
        nucfl.run({"data": data, "model": {"name": "regression"}}, folder / "run", "inline")
    return folder / "run"
