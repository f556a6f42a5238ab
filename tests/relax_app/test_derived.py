from pathlib import Path

import pytest

from relax_app.derived import DERIVED
from relax_app.layering import compose, storable
from relax_backends import TRAIN_BACKENDS
from relax_rollout.task import with_template_defaults
from run_folders import new_run
from runkit import Layer, UsageError, read_config

JOB = {"hf_checkpoint": "model", "prompt_data": "own.jsonl"}
ASYNC = {"resource": {"actor": [1, 0], "rollout": [1, 0]}, "fully_async": True}
RELEASED = Path(__file__).parents[1] / "released/formats/1"


def composed(file=None, **given):
    return compose(file, Layer(given, "command line"))


@pytest.fixture(params=["load", "config"])
def again(request, tmp_path):
    """Store a run with some settings, then give others over it."""

    def over(first, **later):
        with new_run(tmp_path) as run:
            run.write_config(storable(composed(**JOB, **first)), derived=DERIVED)
        return (
            composed(load=tmp_path, **later)
            if request.param == "load"
            else composed(tmp_path / "config.yaml", **later)
        )

    return over


@pytest.mark.parametrize(
    ("first", "later", "key", "value"),
    [
        (ASYNC, {"max_staleness": 2}, "use_tis", True),
        (ASYNC | {"use_tis": False}, {"max_staleness": 2}, "use_tis", False),
        (ASYNC | {"max_staleness": 2}, {"max_staleness": 0}, "use_tis", False),
        (ASYNC | {"max_staleness": 2}, {"use_rollout_logprobs": True}, "use_tis", False),
        (ASYNC | {"max_staleness": 2}, {"seed": 1}, "use_tis", True),
        ({}, {"rollout_top_p": 0.9}, "keep_sampling_mask", True),
        ({"rollout_top_k": 20}, {"rollout_top_k": -1}, "keep_sampling_mask", False),
        ({"rollout_top_k": 20, "keep_sampling_mask": False}, {"rollout_top_p": 0.9}, "keep_sampling_mask", False),
        (ASYNC | {"max_staleness": 2}, {"advantage_estimator": "dppo"}, "use_tis", False),
        (
            ASYNC | {"max_staleness": 2, "advantage_estimator": "dppo"},
            {"advantage_estimator": "grpo"},
            "use_tis",
            True,
        ),
        ({"advantage_estimator": "dapo"}, {"advantage_estimator": "dr_grpo"}, "calculate_per_token_loss", False),
        ({"advantage_estimator": "dr_grpo"}, {"advantage_estimator": "grpo"}, "loss_aggregation", None),
        ({"advantage_estimator": "dapo"}, {"loss_aggregation": "sample"}, "calculate_per_token_loss", False),
        ({"advantage_estimator": "dr_grpo"}, {"advantage_estimator": "cispo"}, "calculate_per_token_loss", True),
        ({"advantage_estimator": "dr_grpo"}, {"plugins": ["math"]}, "loss_aggregation", "constant"),
        ({}, {"lora_rank": 8}, "lr", 1e-5),
        ({"lr": 1e-6}, {"lora_rank": 8}, "lr", 1e-6),
        ({"lora_rank": 8}, {"lora_rank": 0}, "lr", 1e-6),
        ({"eps_clip": 0.2}, {"advantage_estimator": "gspo"}, "eps_clip", 0.2),
        ({}, {"advantage_estimator": "gspo"}, "eps_clip", 3e-4),
    ],
)
def test_derived_values_are_worked_out_again_and_chosen_ones_stay(again, first, later, key, value):
    assert getattr(again(first, **later), key) == value


def test_sampling_masks_bound_top_p_only_where_the_backends_keep_them(monkeypatch):
    assert composed(**JOB, rollout_top_p=0.9).sampling.top_k == 512
    assert composed(**JOB, rollout_top_p=0.9, rollout_top_k=700).sampling.top_k == 700
    monkeypatch.setattr(TRAIN_BACKENDS["torch"], "supports_token_sets", False)
    assert composed(**JOB, rollout_top_p=0.9).sampling.top_k == -1
    for chosen in ({"keep_sampling_mask": True}, {"opd_teacher_load": "teacher", "opd_log_prob_top_k": 4}):
        with pytest.raises(UsageError, match="scores only the sampled tokens"):
            composed(**JOB, rollout_top_p=0.9, **chosen)


def test_a_run_records_only_what_was_chosen_as_chosen(again, tmp_path):
    resumed = storable(again({"lora_rank": 4, "seed": 42}, clip_grad=2))
    assert read_config(tmp_path / "config.yaml").chosen.keys() == {*JOB, "lora_rank", "seed"}
    assert resumed.model_fields_set == {*JOB, "lora_rank", "seed", "clip_grad"}


def test_a_released_run_keeps_its_settings_and_derives_anew_what_a_flag_changes(tmp_path):
    text = (RELEASED / "llm-lora/config.yaml").read_text().splitlines()
    old = {"lr": 1e-06, "keep_checkpoints": "null", "rollout_shuffle": "false", "apply_chat_template": "false"}
    lines = [f"{key}: {old[key]}" if (key := line.partition(":")[0]) in old else line for line in text]
    (file := tmp_path / "config.yaml").write_text("\n".join(lines))
    config = composed(file, **ASYNC, max_staleness=1)
    assert [getattr(config, key) for key in (*old, "use_tis")] == [1e-6, None, False, False, True]


def test_adapters_get_a_higher_rate_in_the_quickstart_too():
    assert composed(lora_rank=8).lr >= 10 * composed().lr


@pytest.mark.parametrize(
    ("template", "given", "limit"),
    [
        ("<|im_start|>", {}, 512),
        (None, {}, 512),
        ("<think>\n\n</think>", {}, 8192),
        ("<think>\n\n</think>", {"rollout_max_response_len": 512}, 512),
        ("<think>\n\n</think>", {"apply_chat_template_kwargs": {"enable_thinking": False}}, 512),
        ("<think>\n\n</think>", {"apply_chat_template": False}, 512),
        ("<|channel>thought", {}, 512),
        ("<|channel>thought", {"apply_chat_template_kwargs": {"enable_thinking": True}}, 8192),
    ],
)
def test_a_model_that_thinks_gets_room_to_answer(template, given, limit):
    assert with_template_defaults(composed(**JOB, **given), template).rollout_max_response_len == limit


@pytest.mark.parametrize("way_in", [{"agent_env": "env.py:Env"}, {"agent_command": "agent"}, {"agent_tools": ["a.b"]}])
def test_an_own_agent_inherits_nothing_from_the_quickstart(way_in):
    with pytest.raises(UsageError, match="hf_checkpoint: required"):
        composed(**way_in)
