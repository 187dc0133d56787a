"""Print each dependency pinned to the oldest version that pyproject.toml allows, but PyTorch."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in map(Requirement, project["dependencies"]):
    if not requirement.name.startswith("torch"):
        [oldest] = (bound.version for bound in requirement.specifier if bound.operator == ">=")
        print(f"{requirement.name}=={oldest}")
