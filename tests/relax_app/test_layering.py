from pathlib import Path

import pytest

from relax_app.layering import QUICKSTART, compose, storable
from run_folders import new_run
from runkit import Layer, UsageError, read_config

RECIPES = sorted((Path(__file__).parents[2] / "recipes").glob("*.yaml"))
USUAL_LENGTH = 512


def composed(file=None, **given):
    return compose(file, Layer(given, "command line"))


def saved(folder, config):
    with new_run(folder) as run:
        run.write_config(storable(config))
    return folder / "config.yaml"


def test_layering_without_data_is_the_quickstart_under_the_flags():
    config = composed(lr=0.5)
    assert (config.prompt_data, list(config.eval_prompt_data), config.lr) == ("builtin:sums", ["heldout"], 0.5)
    assert config.rollout_max_response_len < USUAL_LENGTH


@pytest.mark.parametrize("file", [None, QUICKSTART])
@pytest.mark.parametrize("data", ["own.jsonl", [{"path": "own.jsonl"}]])
def test_layering_gives_own_data_nothing_of_the_quickstarts_task(file, data):
    config = composed(file, hf_checkpoint="model", prompt_data=data)
    assert [source.path for source in config.sources()] == ["own.jsonl"]
    assert (config.eval_prompt_data, config.rm_type, config.rollout_max_response_len) == ({}, None, USUAL_LENGTH)


@pytest.mark.parametrize("file", [None, QUICKSTART])
def test_layering_gives_an_own_evaluation_alone_no_length_cap_of_the_quickstart(file):
    config = composed(file, hf_checkpoint="model", eval_only=True, eval_prompt_data={"own": "own.jsonl"})
    assert config.rollout_max_response_len == USUAL_LENGTH


def test_layering_does_not_judge_one_task_on_anothers_held_out_set():
    assert composed(QUICKSTART, prompt_data="builtin:last-digit").eval_prompt_data == {}


def test_layering_does_not_fill_a_users_file_from_the_quickstart(tmp_path):
    (tmp_path / "own.yaml").write_text("hf_checkpoint: model\n")
    with pytest.raises(UsageError, match="prompt_data"):
        composed(tmp_path / "own.yaml")


def test_layering_puts_flags_over_the_file_over_the_resumed_run(tmp_path):
    saved(tmp_path / "run", composed(seed=1, lr=1, clip_grad=1.5))
    (tmp_path / "own.yaml").write_text("lr: 2\nclip_grad: 2\n")
    config = composed(tmp_path / "own.yaml", load=tmp_path / "run", clip_grad=3)
    assert (config.seed, config.lr, config.clip_grad) == (1, 2, 3)


def test_layering_lets_one_of_a_pair_withdraw_the_other():
    config = composed(num_epoch=2, custom_rm_path="own.reward")
    assert (config.num_rollout, config.rm_type) == (None, None)


def test_layering_puts_an_algorithms_defaults_under_the_users_settings():
    config = composed(advantage_estimator="dapo", dynamic_sampling=False)
    assert (config.eps_clip_high, config.dynamic_sampling) == (0.28, False)


@pytest.mark.parametrize(("before", "after"), [("grpo", "dapo"), ("dapo", "grpo")])
def test_layering_switches_the_algorithm_of_a_saved_config_whole(tmp_path, before, after):
    file = saved(tmp_path, composed(advantage_estimator=before, eps_clip_high=0.4))
    assert composed(file, advantage_estimator=after) == composed(advantage_estimator=after, eps_clip_high=0.4)


def test_layering_expands_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    saved(tmp_path / "run", composed(seed=1))
    config = composed(load="~/run", save="~/fork", save_hf="~/out")
    assert (config.seed, config.save, config.save_hf) == (1, tmp_path / "fork", tmp_path / "out")


@pytest.mark.parametrize(
    "recipe", [path for path in RECIPES if "hf_checkpoint" in read_config(path).values], ids=lambda path: path.name
)
def test_layering_resolves_every_recipe(recipe):
    assert composed(recipe).sources()


def test_layering_keeps_a_runs_evaluation_and_reward_when_data_is_added_to_its_task(tmp_path):
    saved(tmp_path / "run", before := composed())
    config = composed(load=tmp_path / "run", prompt_data=["builtin:sums", {"path": "own.jsonl"}])
    assert (config.eval_prompt_data, config.rm_type) == (before.eval_prompt_data, before.rm_type)
    assert config.rollout_max_response_len == USUAL_LENGTH
