"""Prints each dependency in pyproject.toml pinned to its lower bound, as a constraints file for pip."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    if ">=" not in requirement:
        sys.exit(f"{requirement} has no lower bound in pyproject.toml.")
    print(requirement.replace(">=", "=="))
