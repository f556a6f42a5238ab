"""A setting that would have no effect is refused if it was chosen for this run, and gets a warning if inherited."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from pydantic_core import to_jsonable_python

from relax_app.config import TrainConfig
from relax_backends import MegatronConfig, TrainerConfig
from relax_core import AlgorithmConfig, ClusterConfig, EvalConfig
from relax_core.algorithms.config import CRITIC_SETTINGS
from relax_core.algorithms.registry import BUILT_IN
from relax_core.roles.plan import needed_roles
from relax_rollout import FilterConfig
from runkit import Layer, UsageError, WandbConfig

logger = logging.getLogger(__name__)

_MODES = ("eval_only", "export_only")
_FOR_EXPORT = {
    *("load", "save_hf", "overwrite", "checkpoint", "dry_run", *_MODES),
    *("hf_checkpoint", "chat_template", "device", "dtype", "lora_export", "rollout_stop_token_ids"),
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
    *("eval_interval", "skip_eval_before_train"),
} - {"plugins", "service_start_timeout"}
_FOR_EVALUATION_SETS = {*EvalConfig.model_fields, "eval_input_key", "eval_label_key", "eval_max_prompts"}


@dataclass(frozen=True)
class _Unused:
    names: Collection[str]
    reason: str
    causes: Collection[str]
    """The settings that decide it. If a later layer gives one of them, an earlier layer's `names` are inherited."""


def refuse_unused(config: TrainConfig, layers: list[Layer], *, inherited: Collection[str]) -> None:
    """`inherited` has the origins of layers that were not written for this run, as a stored run's is not."""
    problems, warnings = {}, {}
    for unused in _unused(config):
        for name in unused.names:
            index = max((index for index, layer in enumerate(layers) if name in layer.values), default=None)
            if index is None or name not in layers[index].chosen or _changes_nothing(config, name, layers[:index]):
                continue
            layer, later = layers[index], layers[index + 1 :]
            overruled = any(cause in each.values for each in later for cause in unused.causes)
            if not (overruled or layer.run_format or layer.origin in inherited):
                problems.setdefault(name, f"{layer.origin}: {name} {unused.reason}")
            elif unused.causes != _MODES:  # Evaluating a job leaves its training settings unused, as anyone expects.
                warnings.setdefault(name, f"{layer.origin}: {name} {unused.reason}")
    if problems:
        raise UsageError("\n".join(problems[name] for name in sorted(problems)))
    for name in sorted(warnings):
        logger.warning("%s", warnings[name])


def _changes_nothing(config: TrainConfig, name: str, earlier: list[Layer]) -> bool:
    """Giving a setting its default, or the value that it has in the loaded run, asks for nothing."""
    default = TrainConfig.model_fields[name].get_default(call_default_factory=True)
    known = [default, *(layer.values[name] for layer in earlier if layer.run_format and name in layer.values)]
    return to_jsonable_python(getattr(config, name)) in to_jsonable_python(known, fallback=str)


def _unused(config: TrainConfig) -> Iterator[_Unused]:
    if config.export_only:
        names = TrainConfig.model_fields.keys() - _FOR_EXPORT - ({"save"} if config.save == config.load else set())
        yield _Unused(names, "has no effect on an export. Leave it out.", _MODES)
        return
    yield from _in_evaluation(config)
    if config.eval_only:
        yield _Unused(_FOR_TRAINING, "has no effect on an evaluation, which runs in one process.", _MODES)
        return
    yield from _in_the_objective(config)
    yield from _in_the_loop(config)


def _in_evaluation(config: TrainConfig) -> Iterator[_Unused]:
    if not config.eval_prompt_data:
        reason = "needs an evaluation set: --eval-prompt-data NAME PATH."
        yield _Unused(_FOR_EVALUATION_SETS, reason, ["eval_prompt_data", "prompt_data"])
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


def _in_the_objective(config: TrainConfig) -> Iterator[_Unused]:
    name, roles, algorithm = config.advantage_estimator, needed_roles(config, config), ["advantage_estimator"]
    if "critic" not in roles:
        yield _Unused(CRITIC_SETTINGS, f"needs a critic, and {name} has none. Try ppo.", algorithm)
    kl_terms = ["kl_loss_coef", "kl_coef", "use_kl_loss", *algorithm]
    if "reference" not in roles:
        reason = "needs a KL term. Set --kl-loss-coef, --kl-coef or --use-kl-loss."
        yield _Unused(["ref_load", "kl_loss_type", "use_unbiased_kl"], reason, kl_terms)
    if name not in BUILT_IN:  # A plugin may read any of the rest.
        return
    yield _Unused(["algorithm_options"], f"is for an algorithm of your own, and {name} reads none.", algorithm)
    if name == "sapo":
        yield _Unused(["eps_clip", "eps_clip_high", "eps_clip_c"], "has no effect, as sapo has no clip.", algorithm)
    else:
        yield _Unused(["sapo_tau_pos", "sapo_tau_neg"], "needs --advantage-estimator sapo.", algorithm)
    if name == "ppo":
        yield _Unused(["disable_grpo_std_normalization"], "has no effect, as ppo has no group baseline.", algorithm)
    if not config.use_tis:
        causes = ["use_tis", "max_staleness", "use_rollout_logprobs"]
        yield _Unused(["tis_clip", "tis_clip_low"], "needs --use-tis.", causes)
    if not config.overlong_penalty_factor:
        causes = ["overlong_penalty_factor", *algorithm]
        yield _Unused(["overlong_buffer_len"], "needs --overlong-penalty-factor.", causes)


def _in_the_loop(config: TrainConfig) -> Iterator[_Unused]:
    if config.optimizer != "adam":
        yield _Unused(["adam_beta1", "adam_beta2", "adam_eps"], "needs --optimizer adam.", ["optimizer"])
    if config.lr_decay_style == "constant":
        yield _Unused(["min_lr"], "needs --lr-decay-style linear or cosine.", ["lr_decay_style"])
    filters = [*FilterConfig.model_fields, "advantage_estimator"]
    if not FilterConfig.changed_in(config):
        yield _Unused(["max_sampling_rounds"], "needs a filter, such as --dynamic-sampling.", filters)
    if not config.use_wandb:
        yield _Unused(WandbConfig.model_fields, "needs --use-wandb.", ["use_wandb"])
    if not config.resource:
        used_here = {"sync_timeout"} if config.opd_teacher_url else set()
        used_here |= {"service_start_timeout"} if config.rollout_backend == "sglang" else set()
        reason = """is for a run on Ray. Add --resource, such as '{"actor": [1, 0], "rollout": [1, 0]}'."""
        yield _Unused(ClusterConfig.model_fields.keys() - used_here, reason, ["resource"])
