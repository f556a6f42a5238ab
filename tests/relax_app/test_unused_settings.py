import pytest

from relax_app.layering import compose, storable
from relax_core import InputError
from run_folders import new_run
from runkit import Layer

JOB = {"hf_checkpoint": "model", "prompt_data": "own.jsonl"}
EVALS = {"eval_prompt_data": {"test": "test.jsonl"}}
RAY = {"resource": {"actor": [1, 0], "rollout": [1, 0]}}


def composed(file=None, **given):
    return compose(file, Layer(given, "command line"))


@pytest.mark.parametrize(
    ("setting", "idle_under", "used_under"),
    [
        ({"kl_loss_type": "k3"}, {}, {"kl_loss_coef": 0.1}),
        ({"ref_load": "other"}, {}, {"kl_coef": 0.1}),
        ({"lambd": 0.9}, {}, {"advantage_estimator": "ppo"}),
        ({"sapo_tau_neg": 2}, {}, {"advantage_estimator": "sapo"}),
        ({"eps_clip_high": 0.3}, {"advantage_estimator": "sapo"}, {}),
        ({"disable_grpo_std_normalization": True}, {"advantage_estimator": "ppo"}, {}),
        (
            {"disable_grpo_std_normalization": True},
            {"advantage_estimator": "dr_grpo"},
            {"advantage_estimator": "gdpo"},
        ),
        ({"eps_clip": 0.3}, {"advantage_estimator": "rloo"}, {"advantage_estimator": "cispo"}),
        ({"eps_clip_c": 3}, {"advantage_estimator": "cispo"}, {"advantage_estimator": "dr_grpo"}),
        ({"dppo_mask_low": 0.1}, {}, {"advantage_estimator": "dppo"}),
        ({"use_tis": True}, {"advantage_estimator": "dppo"}, {}),
        ({"use_rollout_logprobs": True}, {"advantage_estimator": "rloo"}, {}),
        ({"gamma": 0.9}, {}, {"advantage_estimator": "reinforce_plus_plus"}),
        ({"lambd": 0.9}, {"advantage_estimator": "reinforce_plus_plus"}, {"advantage_estimator": "ppo"}),
        ({"loss_aggregation": "sample"}, {"calculate_per_token_loss": True}, {"advantage_estimator": "dapo"}),
        ({"batch_std_normalization": True}, {"normalize_advantages": True}, {}),
        ({"use_opsm": True}, {}, {"global_batch_size": 32}),
        ({"use_opsm": True}, {}, {"use_rollout_logprobs": True}),
        ({"opsm_delta": 0.1}, {}, {"use_opsm": True, "global_batch_size": 32}),
        ({"ref_update_interval": 5}, {}, {"kl_coef": 0.1}),
        ({"overlong_buffer_len": 8}, {}, {"advantage_estimator": "dapo"}),
        ({"use_routing_replay": True}, {}, {"global_batch_size": 32}),
        ({"use_routing_replay": True}, {}, {"use_rollout_routing_replay": True}),
        ({"adam_beta2": 0.95}, {"optimizer": "sgd"}, {}),
        ({"min_lr": 1e-7}, {}, {"lr_decay_style": "cosine"}),
        ({"max_sampling_rounds": 2}, {}, {"dynamic_sampling": True}),
        ({"wandb_project": "mine"}, {}, {"use_wandb": True}),
        ({"max_restarts": 1}, {}, RAY),
        ({"eval_interval": 5}, {}, EVALS),
        ({"eval_top_p": 0.9}, EVALS, EVALS | {"eval_temperature": 0.6}),
        ({"eval_pass_reward": 0.5}, EVALS, EVALS | {"n_samples_per_eval_prompt": 4}),
        ({"lr": 1e-3}, EVALS | {"eval_only": True}, {}),
        ({"rollout_temperature": 0.5}, EVALS | {"eval_only": True}, {}),
    ],
)
def test_a_chosen_setting_takes_effect_or_is_refused(setting, idle_under, used_under):
    ((name, value),) = setting.items()
    with pytest.raises(InputError, match=f"command line: {name} "):
        composed(**JOB, **idle_under, **setting)
    assert getattr(composed(**JOB, **used_under, **setting), name) == value


def test_a_files_setting_is_refused_unless_a_flag_made_it_idle(tmp_path, caplog):
    (file := tmp_path / "job.yaml").write_text("lambd: 0.9\n")
    with pytest.raises(InputError, match=r"job\.yaml: lambd needs a critic"):
        composed(file, **JOB)
    file.write_text("advantage_estimator: ppo\nlambd: 0.9\n")
    composed(file, **JOB, advantage_estimator="grpo")
    assert "job.yaml: lambd needs a critic" in caplog.text


def test_another_trainers_script_gets_a_warning(caplog):
    composed(**JOB, ref_load="other", balance_data=True)
    assert "ref_load needs a KL term" in caplog.text


def test_an_export_takes_the_runs_own_settings_and_refuses_new_ones(tmp_path, caplog):
    with new_run(tmp_path) as run:
        run.write_config(storable(composed(**JOB, lr=0.1)))
    export = {"load": tmp_path, "export_only": True, "save_hf": "out"}
    assert composed(**export, lr=0.1, dtype="bfloat16").dtype == "bfloat16"
    assert not caplog.text
    with pytest.raises(InputError, match="lr has no effect on an export"):
        composed(**export, lr=0.2)
