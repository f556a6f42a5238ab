import subprocess
import sys

import pytest
from pydantic import ValidationError

from swarm_sim import TransportConfig


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"num_robots": 1}, "num_robots"),
        ({"num_robots": 65}, "num_robots"),
        ({"num_obstacles": 13}, "num_obstacles"),
        ({"use_gate": True, "gate_min": 1.3}, "gate_min"),
        ({"use_gate": True, "gate_min": 3.5, "num_robots": 64}, "gate_min"),
        ({"use_gate": True, "gate_curriculum": 3}, "gate_curriculum"),
        ({"gate_curriculum": 1}, "use_gate"),
        ({"max_num_robot_failures": 4}, "max_num_robot_failures"),
        ({"chance_failure": float("nan")}, "chance_failure"),
        ({"action_repeat": 0}, "action_repeat"),
        ({"robots": 4}, "robots"),
    ],
)
def test_config_refuses_by_name(settings, key):
    with pytest.raises(ValidationError) as caught:
        TransportConfig(**settings)
    (error,) = caught.value.errors()
    assert key in error["loc"] or key in error["msg"]


def test_config_has_help_for_every_key():
    assert all(field.description for field in TransportConfig.model_fields.values())


def test_config_imports_nothing_heavy():
    code = "import sys; from swarm_sim import *; print({'numba', 'pettingzoo', 'gymnasium', 'torch'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
