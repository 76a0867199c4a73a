"""Print pip constraints that hold each dependency to the lower bound in pyproject.toml."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["dask"]:
    if ">=" in requirement.partition(";")[0]:
        # A constraint may not name extras.
        print(re.sub(r"\[.*\]", "", requirement).replace(">=", "==", 1))
