"""What each kind of process imports. Every module on these paths adds to the start of a run or a worker."""

import subprocess
import sys

import pytest

HEAVY = {"torch", "transformers", "datasets", "pyarrow", "sympy", "aiohttp", "jinja2", "PIL"}
CONFIGS = "from relax_rollout import AgentConfig, DataConfig, FilterConfig, RewardConfig"


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        (CONFIGS, {"cloudpickle", "relax_rollout.data.loading", "relax_rollout.rewards.rules"}),
        ("from relax_rollout import Rewards, load_data", set()),
        ("import relax_rollout.rewards.worker, relax_rollout.rewards.algebra", {"asyncio", "numpy", "pydantic"}),
        ("import relax_rollout.rewards.conventions", {"asyncio", "pydantic"}),
    ],
    ids=["configs", "data and rewards", "worker", "worker with a custom reward"],
)
def test_imports_leave_out_what_is_not_needed(code, unwanted):
    modules = subprocess.check_output([sys.executable, "-c", f"import sys; {code}; print(*sys.modules)"], text=True)
    assert "relax_rollout" in modules.split()
    assert (HEAVY | unwanted).intersection(modules.split()) == set()
