"""The tasks that need coordination, through the app."""

from pathlib import Path

import numpy as np
import pytest

from gsp_agents import OpenOptions, make_simulator
from runkit import UsageError
from swarm_app import train
from swarm_app.cli import main
from swarm_sim import Script, TransportConfig

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.mark.parametrize("recipe", ["informed", "piano-movers", "trap", "heavy-load"])
def test_coordination_recipes_defeat_the_script(recipe):
    result = train(RECIPES / f"{recipe}.yaml", eval_only=True, baseline="scripted", eval_episodes=64)
    assert result.metrics[-1]["eval/success_rate"] < 0.35


def test_coordination_the_path_reward_teaches_the_way_round_a_trap():
    """Untrained, or driving straight: 0.1 or less. Typical: 1."""
    walls = [[-3, 2.5, 0, 2.5], [0, 2.5, 0, -2.5], [0, -2.5, -3, -2.5]]
    run = {"num_steps": 250_000, "eval_interval": 125_000, "batch_size": 256, "eval_episodes": 32}
    rows = train(RECIPES / "trap.yaml", walls=walls, goal_radius=2, gsp=False, **run, seed=0, device="cpu").metrics
    assert max(row.get("eval/success_rate", 0) for row in rows) > 0.6


def test_coordination_teams_of_several_sizes_each_get_their_own_script():
    task = {"payload_shape": "bar", "walls": [[2, -5, 2, 0]], "force_sensor": True, "action_repeat": 20}
    simulator = make_simulator("builtin", num_robots=[2, 10], **task)
    environment = simulator.open(OpenOptions(worlds=16, continuous=True))
    environment.reset(0)
    step = environment.receive()
    actions = simulator.scripted_policy(continuous=True)(step)
    for size in (2, 10):
        config, own = TransportConfig(num_robots=size, **task), step.team_sizes == size
        expected = Script.of(config).act(step.observation[own, :size], config, continuous=True)
        assert np.array_equal(actions[own, :size], expected)


def test_coordination_walls_that_leave_no_way_are_refused_on_the_command_line(capsys):
    assert main(["--walls", "[[0, -5, 0, 5]]", "--dry-run"]) == 2
    assert "walls: they leave no way" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"wall_thickness": 0.5}, "wall_thickness has no effect without walls"),
        ({"informed_robots": 3, "num_robots": [2, 4]}, "cannot exceed num_robots"),
        ({"simulator": "argos", "force_sensor": True}, "force_sensor has no meaning"),
        ({"simulator": "coppeliasim", "goal_radius": 1}, "goal_radius has no meaning"),
    ],
)
def test_coordination_settings_that_cannot_act_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        train(**settings, dry_run=True)
