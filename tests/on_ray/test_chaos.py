"""The short form of `benchmarks/chaos.py`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

CHAOS = Path(__file__).parents[2] / "benchmarks" / "chaos.py"


@pytest.mark.ray
def test_chaos_survives_a_few_faults_and_a_lost_node():
    flags = ["--seeds", "0", "--faults", "4", "--node-seeds", "0"]
    result = subprocess.run([sys.executable, CHAOS, *flags], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads(result.stdout.splitlines()[-1]).items() >= {"runs": 2, "failed": 0, "faults": 5}.items()
