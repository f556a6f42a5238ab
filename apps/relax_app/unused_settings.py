"""A setting that would have no effect is refused if it was chosen for this run, and gets a warning if inherited."""

import logging
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from relax_app.config import TrainConfig
from relax_app.grid import set_by_every_arm
from relax_backends import EngineConfig, LoraConfig, MegatronConfig, SglangConfig, TrainerConfig
from relax_core import (
    BUILT_IN,
    CRITIC_SETTINGS,
    AlgorithmConfig,
    ClusterConfig,
    EvalConfig,
    InputError,
    PromptSamplerConfig,
)
from relax_rollout import AgentConfig, FilterConfig, RewardConfig
from runkit import Layer, WandbConfig

logger = logging.getLogger(__name__)

_MODES = ("eval_only", "export_only")
_FOR_EXPORT = {
    *("load", "save_hf", "overwrite", "checkpoint", "dry_run", *_MODES),
    *("hf_checkpoint", "adapter_base", "chat_template", "device", "dtype", "lora_export", "rollout_stop_token_ids"),
}
_FOR_TRAINING = {
    *TrainerConfig.model_fields,
    *AlgorithmConfig.model_fields,
    *FilterConfig.model_fields,
    *MegatronConfig.model_fields,
    *ClusterConfig.model_fields,
    *WandbConfig.model_fields,
    *("prompt_data", "rollout_shuffle", "ref_load", "num_rollout", "num_epoch", "save_interval", "keep_checkpoints"),
    *("rollout_batch_size", "n_samples_per_prompt", "global_batch_size", "over_sampling_batch_size"),
    *("max_sampling_rounds", "rollout_top_p", "rollout_top_k", "max_staleness", "partial_rollout"),
    *PromptSamplerConfig.model_fields,
    *("keep_sampling_mask", "eval_interval", "skip_eval_before_train", "fine_tune_checkpoint"),
} - {"plugins", "service_start_timeout"}
_FOR_EVALUATION_SETS = {
    *EvalConfig.model_fields,
    *("eval_input_key", "eval_label_key", "eval_max_prompts", "eval_subset"),
}
_FOR_SAMPLING = {
    *AlgorithmConfig.model_fields,
    *FilterConfig.model_fields,
    *PromptSamplerConfig.model_fields,
    *("over_sampling_batch_size", "max_sampling_rounds", "rollout_top_p", "rollout_top_k"),
    *("keep_sampling_mask", "max_staleness", "partial_rollout"),
} - {"plugins"}
_FOR_GENERATION = {
    *RewardConfig.model_fields,
    *AgentConfig.model_fields,
    *EngineConfig.model_fields,
    *SglangConfig.model_fields,
    *EvalConfig.model_fields,
    *("rollout_backend", "rollout_max_response_len", "rollout_temperature", "rollout_stop", "max_reward_error_share"),
    *("offload_train", "service_port", "delta_sync"),
} - {"rollout_max_context_len", "agent_tools", "eval_interval", "skip_eval_before_train"}
_FOR_TIS = ("tis_clip", "tis_clip_low", "tis_level", "tis_mode")
_CLIP_AS_PPO = [name for name in BUILT_IN if name not in ("sapo", "cispo", "dppo", "rloo")]
# Settings, and the only built-in estimators that read them.
_READ_BY: dict[tuple[str, ...], Collection[str]] = {
    ("eps_clip", "eps_clip_high"): (*_CLIP_AS_PPO, "cispo"),
    ("eps_clip_c",): _CLIP_AS_PPO,
    ("sapo_tau_pos", "sapo_tau_neg"): ("sapo",),
    ("dppo_mask_low", "dppo_mask_high", "dppo_kl_coef"): ("dppo",),
    ("disable_grpo_std_normalization",): ("grpo", "dapo", "gspo", "sapo", "cispo", "gdpo"),
}


class _Unused(NamedTuple):
    names: Collection[str]
    reason: str
    causes: Collection[str]
    """The settings that decide it. If a later layer gives one of them, an earlier layer's `names` are inherited."""


def refuse_unused(config: TrainConfig, layers: list[Layer], varied: Collection[str]) -> None:
    """Check what the settings alone decide. `varied` names the settings that a sweep's arms or tests change."""
    refused, inherited = {}, {}
    for unused in _unused(config):
        for name in _changed(config, unused.names):
            index = max(index for index, layer in enumerate(layers) if name in layer.values)
            later = {*varied, *(key for layer in layers[index + 1 :] for key in layer.values)}
            message = f"{layers[index].origin}: {name} {unused.reason}"
            if name in config.chosen_for_this_run and later.isdisjoint(unused.causes):
                refused[name] = message
            elif unused.causes != _MODES:  # That an evaluation ignores training settings needs no warning.
                inherited[name] = message
    _report(refused, {} if config.is_sweep else inherited)  # A sweep warns for each arm instead.


def refuse_unused_with_model(config: TrainConfig, reasons: Mapping[str, str]) -> None:
    """Check what only the plan can tell. `reasons` says why each of some settings has no effect."""
    if not config.lora_rank:  # An adapter given as the model sets the rank, so the settings alone cannot tell.
        reasons = {**reasons, **dict.fromkeys(LoraConfig.model_fields, "it needs --lora-rank, such as 16")}
    if not config.use_tis and config.has_built_in_algorithm:  # A run in bfloat16 turns it on.
        reasons = {**reasons, **dict.fromkeys(_FOR_TIS, "it needs --use-tis")}
    messages = {name: f"{name} has no effect: {reasons[name].rstrip('.')}." for name in _changed(config, reasons)}
    refused = {name: message for name, message in messages.items() if name in config.chosen_for_this_run}
    _report(refused, messages if config.trains else {})


def unused_without_generation() -> dict[str, str]:
    return dict.fromkeys(
        _FOR_GENERATION, "this run generates nothing, as it has no evaluation set that a reward scores"
    )


def _changed(config: TrainConfig, names: Collection[str]) -> set[str]:
    return config.model_fields_set.intersection(names, TrainConfig.changed_in(config))


def _report(refused: Mapping[str, str], inherited: Mapping[str, str]) -> None:
    if refused:
        raise InputError("\n".join(refused[name] for name in sorted(refused)))
    for name in sorted(inherited):
        logger.warning("%s", inherited[name])


def _unused(config: TrainConfig) -> Iterator[_Unused]:
    if config.export_only:
        names = TrainConfig.model_fields.keys() - _FOR_EXPORT - ({"save"} if config.save == config.load else set())
        yield _Unused(names, "has no effect on an export. Leave it out.", _MODES)
        if not config.lora_rank:
            yield _Unused(["lora_export"], "has no effect, as the run trained no adapters.", _MODES)
        return
    yield from _in_a_sweep(config)
    yield from _in_evaluation(config)
    yield from _in_the_engine(config)
    yield from _for_another_loss(config)
    if config.eval_only:
        names = _FOR_TRAINING - ({"ref_load"} if config.loss_type == "dpo" else set())
        yield _Unused(names, "is for training, and has no effect on an evaluation. Leave it out.", _MODES)
        return
    if not config.is_offline:
        yield from _in_the_objective(config)
    yield from _in_the_loop(config)


def _in_a_sweep(config: TrainConfig) -> Iterator[_Unused]:
    if config.is_sweep:
        yield _Unused(["allow_data_change"], "is for a single run. Start another sweep with --save.", [])
    if config.seeds:
        yield _Unused(["seed"], "has no effect, as seeds takes its place.", ["seeds"])
    yield _Unused(set_by_every_arm(config.grid), "has no effect, as every arm of the grid sets it.", ["grid"])


def _in_evaluation(config: TrainConfig) -> Iterator[_Unused]:
    if not config.eval_prompt_data:
        reason = "needs an evaluation set: --eval-prompt-data NAME PATH."
        yield _Unused(_FOR_EVALUATION_SETS, reason, ["eval_prompt_data", "prompt_data"])
    if not config.eval_max_prompts:
        yield _Unused(["eval_subset"], "needs --eval-max-prompts.", ["eval_max_prompts"])
    if not config.eval_sampling(config.sampling).temperature:
        reason = "has no effect, as evaluation is greedy. Set --eval-temperature."
        yield _Unused(["eval_top_p", "eval_top_k"], reason, ["eval_temperature", "n_samples_per_eval_prompt"])
    if config.n_samples_per_eval_prompt == 1:
        reason = "is for pass@k, which needs --n-samples-per-eval-prompt above 1."
        yield _Unused(["eval_pass_reward"], reason, ["n_samples_per_eval_prompt"])
    if config.eval_only and (config.n_samples_per_eval_prompt == 1 or config.eval_temperature is not None):
        yield _Unused(["rollout_temperature"], "has no effect on this evaluation. Set --eval-temperature.", _MODES)
    if config.eval_only and config.eval_max_response_len:
        yield _Unused(["rollout_max_response_len"], "is overridden by eval_max_response_len.", _MODES)


def _in_the_engine(config: TrainConfig) -> Iterator[_Unused]:
    engine = ["rollout_backend", "sglang_urls", "sglang_engine_kinds"]
    if "sglang_python" not in config.engine.settings or config.engine_urls:
        yield _Unused(["sglang_python"], "has no effect, as the run launches no SGLang server.", engine)
    if "prefill" not in config.sglang_engine_kinds and not config.sglang_options:
        yield _Unused(["sglang_open_ports"], "has no effect, as every server listens on loopback.", engine)


def _for_another_loss(config: TrainConfig) -> Iterator[_Unused]:
    loss, causes = config.loss_type, ["loss_type"]
    if loss != "sft":
        yield _Unused(["response_key"], "needs --loss-type sft.", causes)
    if loss != "dpo":
        yield _Unused(["dpo_beta", "chosen_key", "rejected_key"], "needs --loss-type dpo.", causes)
    if config.is_offline:
        names = (_FOR_SAMPLING - {"calculate_per_token_loss"}) | {"ref_load"} if loss == "sft" else _FOR_SAMPLING
        yield _Unused(names, f"is for reinforcement learning, and has no effect on {loss}.", causes)


def _in_the_objective(config: TrainConfig) -> Iterator[_Unused]:
    name, roles, algorithm = config.advantage_estimator, config.role_names, ["advantage_estimator", "plugins"]
    if "critic" not in roles:
        for_critic = set(CRITIC_SETTINGS) - ({"gamma"} if config.algorithm.token_returns else set())
        yield _Unused(for_critic, f"needs a critic, and {name} has none. Try ppo.", algorithm)
    kl_terms = ["kl_loss_coef", "kl_coef", "use_kl_loss", *algorithm]
    if "reference" not in roles:
        reason = "needs a KL term. Set --kl-loss-coef, --kl-coef or --use-kl-loss."
        yield _Unused(["ref_load", "ref_update_interval", "kl_loss_type", "use_unbiased_kl"], reason, kl_terms)
    if config.updates_per_step == 1 and not config.use_rollout_routing_replay:
        reason = "needs several updates a step. Set --global-batch-size, or use --use-rollout-routing-replay."
        yield _Unused(["use_routing_replay"], reason, ["global_batch_size", "use_rollout_routing_replay"])
    if config.calculate_per_token_loss and config.loss_aggregation != "token":
        reason = "is overridden by calculate_per_token_loss. Set one of them."
        yield _Unused(["loss_aggregation"], reason, ["calculate_per_token_loss", *algorithm])
    if config.normalize_advantages:
        reason = "is undone by normalize_advantages. Add --no-normalize-advantages."
        yield _Unused(["batch_std_normalization"], reason, ["normalize_advantages", *algorithm])
    if config.updates_per_step == 1 and not config.ratio_to_engine:
        reason = "needs several updates a step, by --global-batch-size, or else --use-rollout-logprobs."
        yield _Unused(["use_opsm"], reason, ["global_batch_size", "use_rollout_logprobs", *algorithm])
    if config.algorithm.ratio_to_engine:
        yield _Unused(["use_tis", *_FOR_TIS], f"has no effect, as the ratio of {name} is to the engine.", algorithm)
    if not config.has_built_in_algorithm:  # A plugin may read any of the rest.
        return
    yield _Unused(["algorithm_options"], f"is for an algorithm of your own, and {name} reads none.", algorithm)
    for names, readers in _READ_BY.items():
        if name not in readers:
            yield _Unused(names, f"needs another --advantage-estimator than {name}: {', '.join(readers)}.", algorithm)
    if name == "rloo" and not (config.has_kl_term or config.use_opsm):
        yield _Unused(["use_rollout_logprobs"], "has no effect, as rloo has no ratio. Try --use-tis.", algorithm)
    if not config.use_opsm:
        yield _Unused(["opsm_delta"], "needs --use-opsm.", ["use_opsm"])
    if not config.overlong_penalty_factor:
        causes = ["overlong_penalty_factor", *algorithm]
        yield _Unused(["overlong_buffer_len"], "needs --overlong-penalty-factor.", causes)


def _in_the_loop(config: TrainConfig) -> Iterator[_Unused]:
    if not config.fine_tune:
        yield _Unused(["fine_tune_checkpoint"], "needs --fine-tune.", ["fine_tune"])
    if config.optimizer != "adam":
        yield _Unused(["adam_beta1", "adam_beta2", "adam_eps"], "needs --optimizer adam.", ["optimizer"])
    if config.lr_decay_style == "constant":
        yield _Unused(["min_lr"], "needs --lr-decay-style linear or cosine.", ["lr_decay_style"])
    filters = [*FilterConfig.model_fields, "advantage_estimator"]
    if not FilterConfig.changed_in(config):
        yield _Unused(["max_sampling_rounds"], "needs a filter, such as --dynamic-sampling.", filters)
    if config.prompt_sampler == "uniform":
        yield _Unused(["retire_pass_rate", "pass_reward"], "needs --prompt-sampler.", ["prompt_sampler"])
    if not config.use_wandb:
        yield _Unused(WandbConfig.model_fields, "needs --use-wandb.", ["use_wandb"])
    if not config.resource:
        used_here = {"sync_timeout"} if config.opd_teacher_url else set()
        used_here |= {"service_start_timeout"} if config.engine.runs_servers else set()
        reason = """is for a run on Ray. Add --resource, such as '{"actor": [1, 0], "rollout": [1, 0]}'."""
        yield _Unused(ClusterConfig.model_fields.keys() - used_here, reason, ["resource"])
    if not config.ray_address and config.bus_storage in ("SimpleStorage", "RayStore"):
        reason = "has no effect, as every port is on loopback or has a token."
        yield _Unused(["ray_open_ports"], reason, ["ray_address", "bus_storage"])
    for name in ("resource", "node_resources"):
        if absent := sorted((getattr(config, name) or {}).keys() - set(config.role_names)):
            causes = [*AlgorithmConfig.model_fields, "global_batch_size", "genrm_model_path"]
            yield _Unused([name], f"names {absent[0]}, a role that this run does not have.", causes)
