import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "packages" / "gsp-agents" / "example.py"


def test_example_learns_to_meet():
    names = runpy.run_path(str(EXAMPLE))
    assert names["before"].successes.mean() < 0.3 < 0.9 < names["after"].successes.mean()
