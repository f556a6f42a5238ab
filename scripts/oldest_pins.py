"""Print every package's third-party dependencies, extras included, each pinned to its lower bound."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent

if __name__ == "__main__":
    pins = set()
    for file in (ROOT / "pyproject.toml", *ROOT.glob("packages/*/pyproject.toml")):
        project = tomllib.loads(file.read_text())["project"]
        for group in (project["dependencies"], *project.get("optional-dependencies", {}).values()):
            pins |= {
                f"{bound[1]}=={bound[3]}"
                for text in group
                if (bound := re.match(r"([\w.-]+)(\[.*\])?>=([\d.]+)", text))
                and not (ROOT / "packages" / bound[1]).exists()
            }
    # `==` would also take a CPU build of torch, which the index's torchvision does not load with.
    pins |= {pin.replace("==", "===") + ".0" for pin in pins if pin.startswith("torch==")}
    print(*sorted(pins), sep="\n")
