"""What a run gets for the settings that it does not give, and what becomes of those that it does."""

import shutil
import sys
from pathlib import Path

import pytest

from runkit import Checkpoints, Layer, UsageError, read_config, read_metrics
from runkit.sweep import runs_of
from swarm_app import train
from swarm_app.layering import compose
from swarm_app.sweep import SwarmSweep

ROOT = Path(__file__).parents[2]
TINY = {"num_worlds": 2, "max_ticks": 40, "batch_size": 8, "eval_episodes": 1, "device": "cpu"}
TINY |= {"learning_scheme": "DDQN"}


def composed(file=None, **flags):
    if isinstance(file, str):
        Path("c.yaml").write_text(file)
        file = Path("c.yaml")
    return compose(file, Layer(flags, "command line"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(**TINY, num_steps=200, save=tmp_path_factory.mktemp("defaults") / "run").folder


@pytest.fixture
def released():
    return Path(shutil.copytree(ROOT / "tests/released/formats/1/swarm", "old/run"))


def test_defaults_are_the_same_under_a_file_and_under_flags():
    config = composed("num_obstacles: 2")
    assert config.model_dump() == composed(num_obstacles=2).model_dump()
    assert (config.num_worlds, config.observation_scaling, config.gamma) == (64, "transport", 0.95)


@pytest.mark.parametrize(
    ("flags", "learner"),
    [
        ({}, "MAPPO"),
        ({"lr": 1e-3, "batch_size": 64}, "MAPPO"),
        ({"mem_size": 5000}, "MAPPO"),
        ({"mem_size": 5000, "gsp": False}, "DDQN"),
        ({"n_step": 3}, "DDQN"),
        ({"eps_min": 0.1}, "DDQN"),
        ({"custom_learner": f"{ROOT}/examples/own_parts/learner.py:Dueling"}, "DDQN"),
        ({"simulator": "argos"}, "DDQN"),
        ({"simulator": "vmas:balance"}, "MAPPO"),
        ({"simulator": "vmas:balance", "mem_size": 5000}, "DDQN"),
    ],
)
def test_defaults_choose_a_learner_that_takes_the_settings(flags, learner):
    assert composed(**flags).learning_scheme == learner


@pytest.mark.parametrize("grid", [{"n_step": [1, 3]}, {"arm": {"plain": None, "longer": {"n-step": 9}}}])
def test_defaults_give_every_arm_of_a_sweep_the_same_learner(grid):
    assert [run.config.learning_scheme for run in runs_of(SwarmSweep(), composed(grid=grid))] == ["DDQN"] * 2


def test_defaults_say_which_setting_chose_the_learner():
    assert "n_step calls for" in train(n_step=3, dry_run=True).plan["Learner"]
    with pytest.raises(UsageError, match=r"use_lstm has no effect under DDQN.*n_step calls for"):
        composed(n_step=3, use_lstm=True)


@pytest.mark.parametrize("text", ["4, 8", "4 8", '"[4, 8]"'])
def test_team_sizes_joined_into_text_are_refused_with_the_right_form(text):
    with pytest.raises(UsageError, match=r"num_robots.*\[4, 8, 16\]"):
        composed(f"num_robots: {text}")


def test_returns_do_not_improve_when_robots_fail():
    """A random policy earns about -2 a tick, and a failed robot 0."""
    failures = {"max_num_robot_failures": 3, "chance_failure": 1}
    (scores,) = train(eval_only=True, baseline="random", eval_episodes=8, **failures).metrics
    assert scores["eval/return"] < -1.5 * 4500


def test_defaults_keep_a_rollouts_size_whatever_the_number_of_worlds():
    assert [composed(num_worlds=worlds).rollout_length for worlds in (4, 64, 512)] == [256, 16, 16]
    assert composed(simulator="argos", port=[1, 2], learning_scheme="IPPO").rollout_length == 512


@pytest.mark.parametrize("simulator", ["argos", "coppeliasim"])
def test_defaults_in_an_external_simulator_predict_from_the_drive(simulator):
    config = composed(simulator=simulator, gsp=True)
    assert (config.gsp_message, config.observation_scaling, config.action_repeat) == ("drive", "transport", 20)


@pytest.mark.parametrize(("task", "learner"), [("CartPole-v1", "DDQN"), ("Pendulum-v1", "TD3")])
def test_defaults_choose_the_learner_by_the_actions(task, learner):
    config = composed(simulator=task)
    assert (config.learning_scheme, config.gamma, config.gsp) == (learner, 0.99, False)


def test_defaults_of_gsp_rl_stay_with_its_files():
    config = composed("EXP_NAME: trial\nNUM_OBSTACLES: 2\nTAU: 0.1")
    assert (config.gamma, config.num_worlds, config.action_repeat, config.prox_filter_angle_deg) == (0.99997, 1, 1, 60)
    assert (config.lr_decay_steps, config.lr_decay_episodes, config.eps_decay_episodes) == (None, None, None)
    assert config.length == (500, "episode")


@pytest.mark.parametrize("steps", [50_000, 2_000_000])
def test_schedules_follow_the_length(steps):
    config = composed(num_steps=steps)
    exploring = (config.epsilon - config.eps_min) / config.eps_dec * config.learn_every
    assert 0.3 < exploring / steps < 0.5
    assert (config.lr_decay_steps, steps / config.eval_interval) == (steps, 10)


def test_schedules_that_are_set_stay():
    config = composed("lr_decay_steps: null\neps_dec: 0.001", num_episodes=50, eval_interval=7)
    assert (config.lr_decay_steps, config.lr_decay_episodes, config.eps_decay_episodes) == (None, None, None)
    assert (config.eps_dec, config.eval_interval) == (0.001, 7)


def test_schedules_end_at_their_floor_in_either_unit(run):
    by_episodes = train(**TINY, num_episodes=20).metrics
    assert read_metrics(run)[-1]["train/epsilon"] == by_episodes[-1]["train/epsilon"] == 0.05


def test_schedules_stay_on_a_resume_and_are_worked_out_again_for_a_new_run(run):
    stored = read_config(run / "config.yaml")
    assert stored.chosen.keys() == {*TINY, "num_steps"}
    for file in (None, run / "config.yaml"):
        resumed = composed(file, load=run, num_steps=8000)
        assert (resumed.lr_decay_steps, resumed.eps_dec) == (200, stored.values["eps_dec"])
    assert composed(run / "config.yaml", num_steps=8000).lr_decay_steps == 8000
    tuned = composed(fine_tune=run, num_steps=8000, simulator="argos")
    assert (tuned.lr_decay_steps, tuned.warmup, tuned.batch_size) == (8000, 0, 8)


def test_schedules_and_learners_defaults_follow_each_arm_of_a_sweep():
    config = composed(grid={"num_steps": [2000, 4000], "learning_scheme": ["DQN", "RDDPG"]}, tau=0.5)
    runs = runs_of(SwarmSweep(), config)
    found = [(each.config.lr_decay_steps, each.config.batch_size) for each in runs]
    assert found == [(2000, 256), (2000, 32), (4000, 256), (4000, 32)]


def test_released_run_keeps_every_setting(released):
    stored = read_config(released / "config.yaml").values
    resumed = composed(load=released, num_steps=9000).model_dump(mode="json")
    assert {key for key in stored if resumed[key] != stored[key]} == {"load", "num_steps"}
    assert (resumed["prox_filter_angle_deg"], resumed["lr_decay_episodes"]) == (60, None)


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/gsp-*.yaml")), ids=lambda path: path.stem)
def test_study_runs_with_the_settings_of_its_records(recipe):
    files = recipe, ROOT / f"docs/results/{recipe.stem}/config.yaml"
    unread = {"jobs", "cuda_graphs"}
    ours, recorded = (
        [each.config.model_dump(exclude=unread) for each in runs_of(SwarmSweep(), composed(f))] for f in files
    )
    assert ours == recorded


def test_rate_reaches_td3():
    config = composed(learning_scheme="TD3", lr=1e-9, beta=0.01)
    assert (config.alpha, config.beta) == (1e-9, 0.01)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"learning_scheme": "TD3", "gsp": False, "alpha": 0.1, "beta": 0.1, "lr": 1e-9}, "lr"),
        ({"learning_scheme": "DDPG", "eps_min": 0.2}, "eps_min"),
        ({"learning_scheme": "DDPG", "alpha": 0.2}, "alpha"),
        ({"learning_scheme": "TD3", "replace_target_counter": 5}, "replace_target_counter"),
        ({"tau": 0.5}, "tau"),
        ({"noise": 0.5}, "noise"),
        ({"min_max_action": 0.5}, "min_max_action"),
        ({"burn_in": 2}, "burn_in"),
        ({"importance_exponent": 1}, "importance_exponent"),
        ({"recurrent_hidden_size": 8}, "recurrent_hidden_size"),
        ({"gsp": False, "attention": True}, "attention"),
        ({"gsp": False, "message_loss": 0.1}, "message_loss"),
        ({"neighbor_hops": 2}, "neighbor_hops"),
        ({"gsp_sequence_length": 9}, "gsp_sequence_length"),
        ({"gate_min": 3}, "gate_min"),
        ({"chance_failure": 1}, "chance_failure"),
        ({"wandb_project": "mine"}, "wandb_project"),
        ({"fine_tune_checkpoint": "best"}, "fine_tune_checkpoint"),
        ({"seeds": [1, 2], "seed": 3}, "seed"),
        ({"simulator": "argos", "max_ticks": 900}, "max_ticks"),
        ({"eval_only": True, "baseline": "random", "neighbors": True}, "neighbors"),
    ],
)
def test_unused_setting_is_refused_as_a_flag_and_in_a_file(settings, key):
    with pytest.raises(UsageError, match=f"command line: {key} has no effect"):
        composed(**settings)
    with pytest.raises(UsageError, match=f"c.yaml: {key} has no effect"):
        composed("".join(f"{name}: {value}\n" for name, value in settings.items()))


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"eval_only": True}, "lr"),
        ({"eval_only": True}, "seed"),
        ({"export_only": True, "export_onnx": "out"}, "eval_episodes"),
        ({"export_only": True, "export_onnx": "out"}, "num_steps"),
    ],
)
def test_unused_setting_is_refused_when_nothing_trains(run, settings, key):
    composed(load=run, **settings)
    with pytest.raises(UsageError, match=f"{key} has no effect"):
        composed(load=run, **settings, **{key: 7})


def test_unused_setting_that_a_flag_put_out_of_use_only_warns(cli):
    Path("c.yaml").write_text("neighbors: true")
    code, _, errors = cli("--config", "c.yaml", "--no-gsp", "--dry-run")
    assert (code, "no effect without gsp or raw_messages: neighbors" in errors) == (0, True)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"ground_friction": 100}, "cannot move.*100 N.*60 N"),
        ({"ground_friction": [1, 60]}, "cannot move"),
        ({"wheel_traction": [0.3, 15]}, "cannot move"),
        ({"ground_friction": 40, "max_num_robot_failures": 2}, "2 robot.* left after 2 failure"),
        ({"ground_friction": 59.5, "payload_mass": 10_000}, "cannot be reached"),
        ({"learning_scheme": "TD3", "min_max_action": 1e-5}, "cannot be reached"),
    ],
)
def test_payload_that_cannot_arrive_is_refused(settings, said):
    with pytest.raises(UsageError, match=said):
        composed(**settings)


def test_payload_that_barely_moves_is_accepted_and_arrives():
    (row,) = train(eval_only=True, baseline="scripted", eval_episodes=2, ground_friction=55).metrics
    assert row["eval/success_rate"] == 1


def test_plan_gives_the_disk_that_a_checkpoint_takes(run):
    plan = train(**TINY, num_steps=200, dry_run=True).plan
    planned = float(plan["Disk"].split(" of ")[1].split(" kB")[0].replace(",", "")) * 1000
    taken = sum(file.stat().st_size for file in Checkpoints(run).read(200)[0].iterdir())
    assert 0.8 < planned / taken < 1.3


def reward_in(folder, name="reward.py", value=1):
    file = Path(folder, name)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"def f(observation, action, step):\n    return step.reward * {value}\n")
    return file.resolve()


@pytest.mark.parametrize(
    ("reference", "file"),
    [("reward.py:f", "reward.py"), ("my_reward:f", "my_reward.py"), ("my_parts.reward:f", "my_parts/reward.py")],
)
def test_own_code_is_the_same_file_from_another_folder(monkeypatch, reference, file):
    monkeypatch.setattr(sys, "path", list(sys.path))
    reward_in("first", file)
    reward_in("second", file, value="float('nan')")
    monkeypatch.chdir("first")
    folder = train(**TINY, num_steps=20, custom_reward=reference).folder.resolve()
    assert read_config(folder / "config.yaml").values["custom_reward"].startswith(f"{Path.cwd()}/")
    monkeypatch.chdir("../second")
    assert train(load=folder, num_steps=40).metrics[-1]["step"] == 40


@pytest.mark.parametrize("module", ["by_file.py", "by_module"])
def test_own_gymnasium_task_is_the_same_from_another_folder(monkeypatch, module):
    monkeypatch.setattr(sys, "path", list(sys.path))
    stem = module.removesuffix(".py")
    for folder, limit in (("first", 3), ("second", 5)):
        Path(folder).mkdir()
        Path(folder, f"{stem}.py").write_text(
            "import gymnasium\n"
            f"gymnasium.register('{stem}-v0', 'gymnasium.envs.classic_control:CartPoleEnv', max_episode_steps={limit})"
        )
    monkeypatch.chdir("first")
    folder = train(simulator=f"{module}:{stem}-v0", num_steps=20, eval_episodes=2).folder.resolve()
    del sys.modules[stem]
    monkeypatch.chdir("../second")
    assert read_config(folder / "config.yaml").values["simulator"] == f"{folder.parents[1]}/{stem}.py:{stem}-v0"
    assert train(load=folder, num_steps=40).metrics[-1]["eval/return"] == 3


@pytest.mark.parametrize("change", [{"warmup": 5}, {"epsilon": 0.9}])
def test_a_resume_refuses_a_change_to_a_phase_that_is_over(change):
    folder = train(**TINY, num_steps=40).folder
    with pytest.raises(UsageError, match=f"{next(iter(change))} has no effect"):
        train(load=folder, num_steps=80, **change)


def test_own_code_may_be_named_again_only_once_it_has_moved():
    first, second = reward_in("first"), reward_in("second")
    folder = train(**TINY, num_steps=20, custom_reward="first/reward.py:f").folder
    composed(load=folder, custom_reward="first/reward.py:f")
    with pytest.raises(UsageError, match=r"custom_reward: .* cannot change"):
        composed(load=folder, custom_reward=f"{second}:f")
    first.unlink()
    assert composed(load=folder, custom_reward=f"{second}:f").custom_reward == f"{second}:f"


def test_own_code_of_a_released_run_is_found_near_it_or_asked_for(released):
    config = released / "config.yaml"
    config.write_text(config.read_text().replace("custom_reward: null", "custom_reward: reward.py:f"))
    near = reward_in("old")
    Path("elsewhere").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("elsewhere")
        assert composed(load=near.parent / "run").custom_reward == f"{near}:f"
        reward_in(".")
        with pytest.raises(UsageError, match="may be"):
            composed(load=near.parent / "run")
        assert composed(load=near.parent / "run", custom_reward=f"{near}:f").custom_reward == f"{near}:f"
