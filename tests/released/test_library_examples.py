"""The library examples use no app, and nothing internal. `make test-dist` runs them."""

import ast
from importlib import import_module
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
OURS = ("gsp_", "relax_", "runkit", "swarm_")


@pytest.mark.parametrize(
    ("example", "packages"),
    [
        ("llm_library.py", {"relax_backends", "relax_core", "relax_dcs", "relax_rollout"}),
        ("swarm_library.py", {"gsp_agents", "gsp_buffers", "swarm_sim"}),
    ],
)
def test_library_examples_import_only_public_names(example, packages):
    nodes = list(ast.walk(ast.parse((EXAMPLES / example).read_text())))
    # After `import relax_core`, an attribute could reach any of its modules unseen.
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert [module for module in modules if module.startswith(OURS)] == []
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith(OURS)]
    assert imports
    for node in imports:
        assert node.module in packages
        assert {alias.name for alias in node.names} <= set(import_module(node.module).__all__)
