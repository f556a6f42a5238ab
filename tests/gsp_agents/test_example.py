import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_example_learns_to_meet():
    names = runpy.run_path(str(ROOT / "packages/gsp-agents/example.py"))
    assert names["before"].successes.mean() < 0.3 < 0.9 < names["after"].successes.mean()


@pytest.mark.learning
def test_example_carries_the_payload():
    untrained, *trained = runpy.run_path(str(ROOT / "examples/swarm_library.py"))["history"]
    assert untrained["eval/success_rate"] == 0
    assert max(row["eval/success_rate"] for row in trained) >= 0.2
