"""The recipes, cut down to seconds and judged on held-out episodes.

Rounding differs between CPUs and sends a run its own way, so each bar lies far from both an untrained policy's figure
and a typical run's.
"""

from pathlib import Path

import pytest

from swarm_app import train

RECIPES = Path(__file__).parents[2] / "recipes"
SEED = 0


def evaluations(recipe, steps, count=2, **settings):
    """`count` of them, evenly spaced, the last at the end of the run."""
    schedule = {"num_steps": steps, "eval_interval": steps // count, "log_interval": steps}
    return train(RECIPES / f"{recipe}.yaml", **schedule, **settings, seed=SEED, device="cpu").metrics[1:]


def best(rows, name="eval/return"):
    return max(row[name] for row in rows)


def test_learning_ppo_balances_the_pole():
    """Untrained: 10 to 20. Typical: 500."""
    rows = train(
        simulator="CartPole-v1",
        learning_scheme="IPPO",
        num_steps=30_000,
        eval_episodes=10,
        eval_interval=15_000,
        log_interval=15_000,
        device="cpu",
    ).metrics
    assert best(rows[1:]) > 200


def test_learning_mappo_navigates_in_vmas():
    """Untrained: 0 or less. Typical: 1."""
    assert best(evaluations("vmas-navigation", 100_000, eval_episodes=50)) > 0.6


@pytest.mark.parametrize("scheme", ["DQN", "DDQN"])
def test_learning_balances_the_pole(scheme):
    """Untrained: 10 to 20. Typical: 200 to 500."""
    assert best(evaluations("cartpole", 12_000, learning_scheme=scheme)) > 70


@pytest.mark.parametrize("scheme", ["DDPG", "TD3", "SAC"])
def test_learning_swings_the_pendulum_up(scheme):
    """Untrained: -1,200 or less. Typical: -130."""
    assert best(evaluations("pendulum", 6400, learning_scheme=scheme)) > -600


@pytest.mark.learning
def test_learning_needs_memory_when_the_velocity_is_hidden():
    """Typical: -200 with memory, and -1,100 without."""
    remembering, plain = (
        best(evaluations("pendulum", 9600, learning_scheme=scheme, hidden_observations=[2], batch_size=32))
        for scheme in ("RDDPG", "DDPG")
    )
    assert remembering > plain + 300


@pytest.mark.learning
def test_learning_stops_the_lander_crashing():
    """Untrained, with these weights: -500 or less. Random: -200. Typical: -30."""
    assert best(evaluations("lunar-lander", 24_000, eps_dec=5e-4, eval_episodes=10)) > -140


def test_learning_follows_the_one_informed_robot_by_its_prediction():
    """Typical: 1, and 0 with the prediction zeroed."""
    (*_, scores) = evaluations("informed", 120_000, count=1, eval_episodes=20, eval_ablations=True)
    assert scores["eval/success_rate"] >= 0.8
    assert scores["eval/success_rate_zeroed"] <= 0.2
    assert scores["gsp/r2"] > 0.9


def test_learning_with_small_teams_carries_over_to_a_large_one():
    """Untrained: no success. Typical: 0.9 to 1."""
    run = train(num_robots=[3, 5], num_steps=80_000, eval_interval=80_000, eval_episodes=2, save="run", device="cpu")
    (scores,) = train(load=run.folder, eval_only=True, num_robots=24, eval_episodes=8).metrics
    assert scores["eval/success_rate"] >= 0.5


@pytest.mark.parametrize(
    "predictor",
    [{}, *(pytest.param({kind: True}, marks=pytest.mark.learning) for kind in ("recurrent", "attention"))],
    ids=["mlp", "lstm", "attention"],
)
def test_learning_carries_the_payload_and_predicts_its_turn(predictor):
    """Untrained: no success, and an R² of 0 or less. Typical: 0.9 and 0.7.

    R² peaks before the end, as a good policy leaves little turning to explain.
    """
    settings = {"num_worlds": 16, "batch_size": 128, "eps_dec": 6e-4, "gsp_lr": 2e-3, "gsp_batch_size": 64}
    rows = evaluations("transport", 36_000, count=6, **settings, **predictor, eval_episodes=20)
    assert best(rows, "eval/success_rate") >= 0.2
    assert best(rows, "gsp/r2") > 0.3
