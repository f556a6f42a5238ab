import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = " ".join((ROOT / "docs/architecture.md").read_text().split())


def source(path):
    (found,) = ROOT.glob(f"packages/*/src/{path.rstrip('/')}")
    return found


def test_architecture_names_files_and_methods_that_exist():
    for path in re.findall(r"`((?:relax|gsp|swarm)_\w+/[\w/.]*)`", PAGE):
        source(path)
    walk = re.findall(r"`(\w+)\.(\w+)` in `([\w/]+\.py)`", PAGE)
    assert len(walk) > 10
    for name, method, path in walk:
        (owner,) = [node for node in ast.parse(source(path).read_text()).body if getattr(node, "name", "") == name]
        assert method in [getattr(node, "name", "") for node in owner.body], f"{name}.{method}"
