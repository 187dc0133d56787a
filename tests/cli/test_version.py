import subprocess
import sys
import tomllib
from pathlib import Path

import nucfl


def test_the_package_the_command_and_pyproject_give_one_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    printed = subprocess.check_output([sys.executable, "-m", "nucfl", "--version"], text=True)
    assert printed == f"nucfl {project['version']}\n" == f"nucfl {nucfl.__version__}\n"


def test_help_loads_no_slow_library():
    code = "import sys, nucfl.cli; print({'numpy', 'pydantic', 'torch'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
