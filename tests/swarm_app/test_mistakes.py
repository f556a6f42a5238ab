import shutil
from pathlib import Path

import pytest

from runkit import read_metrics


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("LEARNING_SHEME: DQN", "learning_sheme: unknown key; did you mean learning_scheme?"),
        ("LEARNING_SCHEME: A2C", "learning_scheme"),
        ("GAMMA: 1.5", "gamma"),
        ("LR: fast", "lr"),
        ("LR: .nan", "lr"),
        ("BATCH_SIZE: true", "batch_size"),
        ("NUM_ROBOTS: 65", "num_robots"),
        ("hidden_sizes: [64, 0]", "hidden_sizes[1]"),
        ("mem_size: 10\nlearning_scheme: DDQN", "mem_size"),
        ("mem_size: 1000000000000", "mem_size"),
        ("mem_size: 1000\nnum_worlds: 65536\nnum_robots: 16\nn_step: 1000\nglobal_knowledge: true", "num_worlds"),
        ("hidden_sizes: [1000000, 1000000]", "hidden_sizes[0]"),
        ("recurrent_hidden_size: 1000000", "recurrent_hidden_size"),
        ("gsp_batch_size: 100000000000", "gsp_batch_size"),
        ("recurrent: true\nattention: true", "recurrent and attention"),
        ("num_steps: 5\nnum_episodes: 5", "num_steps and num_episodes"),
        ("device: cuda:99", "device"),
        ("eval_only: true", "eval_only"),
        ("hidden_observations: [1]", "hidden_observations"),
        ("simulator: CartPol-v1", "CartPole"),
        ("simulator: no_such_module:Task-v0", "simulator"),
        ("simulator: Pendulum-v1\nlearning_scheme: DDQN", "learning_scheme: DDQN needs discrete actions"),
        ("simulator: CartPole-v1\ngsp: true", "gsp"),
        ("simulator: CartPole-v1\nnum_robots: 8", "num_robots"),
        ("simulator: CartPole-v1\nhidden_observations: [4]", "hidden_observations"),
        ("simulator: CartPole-v1\nsimulator_arguments: {wind: 1}", "simulator_arguments"),
        ("simulator: argos\npayload_shape: prism", "payload_shape has no meaning"),
        ("payload_shape: prisms", "did you mean prism?"),
        ("payload_mass: true", "payload_mass"),
        ("gsp: true\ngsp_target: velocity", "Set broadcast or neighbors"),
        ("custom_reward: reward.py", "should be file.py:name"),
        ("custom_arguments: {reward: {weight: 1}}", "custom_reward is not set"),
        ("simulator: pettingzoo:sisl/pursoot-v6", "pursoot"),
        ("simulator: pettingzoo:sisl/pursuit-v6\nsimulator_arguments: {wind: 1}", "simulator_arguments"),
        ("export_onnx: c.yaml/policy", "export_onnx"),
        ("load: nowhere", "nowhere is not a run folder"),
    ],
)
def test_mistake_exits_2_names_the_key_and_writes_nothing(cli, text, said):
    Path("c.yaml").write_text(text)
    code, _, errors = cli("--config", "c.yaml")
    assert code == 2
    assert said in errors
    assert [path.name for path in Path().iterdir()] == ["c.yaml"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--save", "run"], "already holds a run"),
        (["--load", "run", "--gamma", 0.5], "gamma"),
        (["--load", "run", "--num-obstacles", 2], "num_obstacles"),
        (["--load", "run", "--eval-only", "--num-robots", 6, "--no-pooling"], "does not fit"),
        (["--load", "run", "--eval-only", "--checkpoint", 7], "no checkpoint for step 7"),
    ],
)
def test_mistake_leaves_a_saved_run_whole(cli, copy_of_run, flags, said):
    copy_of_run("run", "--num-steps", 100)
    before = read_metrics("run"), Path("run/config.yaml").read_text()
    code, _, errors = cli(*flags)
    assert code == 2
    assert said in errors
    assert (read_metrics("run"), Path("run/config.yaml").read_text()) == before


def test_mistake_of_loading_another_kind_of_folder(cli):
    cli("--eval-episodes", 1, "--eval-only", "--baseline", "random", "--save", "scores")
    shutil.copytree(Path(__file__).parents[1] / "released/formats/1/llm-lora", "llm")
    for folder, said in (("scores", "--config scores/config.yaml"), ("llm", "not a run of train-swarm")):
        code, _, errors = cli("--load", folder, "--num-steps", 800)
        assert code == 2
        assert said in errors
