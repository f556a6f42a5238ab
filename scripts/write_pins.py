"""Resolve the workspace afresh and write the versions, without registry addresses, into pyproject.toml."""

import os
import re
import subprocess
import tomllib
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent
PIN_LIST = re.compile(r"constraint-dependencies = \[.*?\n\]", re.DOTALL)
# Raised by hand, as it decides which CUDA libraries fit. === rules out a +cpu build, beside which torchvision fails.
HELD = {"torch": "torch===2.13.0"}


def write(pins: list[str]) -> None:
    project = ROOT / "pyproject.toml"
    lines = "".join(f'    "{pin}",\n' for pin in pins)
    project.write_text(PIN_LIST.sub(f"constraint-dependencies = [\n{lines}]", project.read_text()))


def locked_pins() -> list[str]:
    versions = defaultdict(list)
    for package in tomllib.loads((ROOT / "uv.lock").read_text())["package"]:
        if "registry" in package["source"]:
            versions[package["name"]].append(package["version"].partition("+")[0])
    # uv lists a package's versions in rising order; the oldest suits every supported Python.
    return [HELD.get(name, f"{name}=={found[0]}") for name, found in sorted(versions.items())]


if __name__ == "__main__":
    write(list(HELD.values()))
    # Without local wheels, so that the pins cover what the public torch build needs.
    environment = {name: value for name, value in os.environ.items() if name != "UV_FIND_LINKS"}
    subprocess.run([os.environ.get("UV", "uv"), "lock", "--upgrade"], check=True, cwd=ROOT, env=environment)
    write(locked_pins())
    (ROOT / "uv.lock").unlink()
