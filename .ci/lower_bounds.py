"""Prints the lower bound of every dependency in pyproject.toml as an exact version, in one line for pip."""

import re
import tomllib
from pathlib import Path


def main() -> None:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["dev"]
    bounds = [re.match(r"([\w.-]+)>=([\w.]+)", requirement) for requirement in requirements]
    print(*(f"{bound[1]}=={bound[2]}" for bound in bounds if bound))


if __name__ == "__main__":
    main()
