"""Which settings have no effect on an invocation, and why."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gsp_agents import (
    ActorConfig,
    CoppeliaConfig,
    EncoderConfig,
    ExplorationConfig,
    ExternalConfig,
    GspConfig,
    LearnerConfig,
    RadioConfig,
)
from runkit import WandbConfig
from swarm_app.config import SwarmConfig
from swarm_app.task import foreign_keys
from swarm_app.user_code import CustomConfig

_EPSILON = ("epsilon", "eps_min", "eps_dec", "eps_decay_episodes")
_PREDICTOR_TRAINING = ("gsp_training", "gsp_lr", "gsp_batch_size", "gsp_learning_frequency")
_TRAINING = (
    *(LearnerConfig.model_fields.keys() - {"learning_scheme", "hidden_sizes"}),
    *ExplorationConfig.model_fields,
    *WandbConfig.model_fields,
    *_PREDICTOR_TRAINING,
    *("num_steps", "num_episodes", "num_worlds", "log_interval", "eval_interval", "keep_checkpoints", "seed"),
    *("fine_tune", "fine_tune_checkpoint", "custom_reward", "callbacks"),
)
_SIMULATION = (
    *ExternalConfig.model_fields,
    *CoppeliaConfig.model_fields,
    *RadioConfig.model_fields,
    *("eval_episodes", "eval_seed", "eval_ablations", "gsp_horizon", "gsp_label_scale", "save"),
)
_POLICY = (
    *(ActorConfig.model_fields.keys() - {"learning_scheme", "device"}),
    *CustomConfig.model_fields,
    *("checkpoint", "eval_ablations"),
)


class Unused(NamedTuple):
    keys: Iterable[str]
    reason: str
    """The words that follow "has no effect" in a message."""
    decided_by: tuple[str, ...]
    """The settings that make them unused."""
    is_expected: bool = False
    """If true, a run that inherits these keys gets no warning."""


def unused_settings(config: SwarmConfig) -> dict[str, Unused]:
    """Each key that has no effect, whatever its value, with the first reason found."""
    found: dict[str, Unused] = {}
    for rules in (_by_action, _by_task, _by_learner, _by_prediction):
        for rule in rules(config):
            found = dict.fromkeys(rule.keys, rule) | found
    return found


def _by_action(config: SwarmConfig) -> Iterator[Unused]:
    if not config.trains:
        yield Unused(_TRAINING, "without training", ("eval_only", "export_only"), is_expected=True)
    if config.export_only:
        yield Unused(_SIMULATION, "on an export", ("export_only",), is_expected=True)
    if config.baseline:
        yield Unused(_POLICY, "on a baseline", ("baseline",), is_expected=True)
    if not config.episodes_evaluated:
        yield Unused(["eval_seed"], "without eval_episodes", ("simulator", "eval_episodes"))
    if not config.use_wandb:
        yield Unused(WandbConfig.model_fields.keys() - {"use_wandb"}, "without use_wandb", ("use_wandb",))
    if not config.fine_tune:
        yield Unused(["fine_tune_checkpoint"], "without fine_tune", ("fine_tune",))
    elif config.destination.loads_a_run:
        yield Unused(["fine_tune", "fine_tune_checkpoint"], "on a run that is resumed", ("load",), is_expected=True)
    if config.seeds:
        yield Unused(["seed"], "beside seeds", ("seeds",))


def _by_task(config: SwarmConfig) -> Iterator[Unused]:
    kind, where, by = config.simulator_type, f"in {config.simulator}", ("simulator",)
    yield Unused(foreign_keys(kind), where, by, is_expected=True)
    if config.is_external:
        yield Unused(["num_worlds"], f"{where}, where each port is a world", by)
    yield Unused(kind.ignored, f"{where}, where the simulator decides it" if kind.decides_scenario else where, by)
    if kind.decides_scenario and not (config.message_loss or config.baseline):
        yield Unused(["eval_seed"], f"{where}, where the simulator draws the starts", by)
    if not config.use_gate:
        yield Unused(["gate_min", "coppelia_gate"], "without use_gate", ("use_gate",))
    if not config.num_obstacles:
        yield Unused(["coppelia_obstacle"], "without num_obstacles", ("num_obstacles",))
    if not config.max_num_robot_failures:
        yield Unused(["chance_failure"], "without max_num_robot_failures", ("max_num_robot_failures",))


def _by_learner(config: SwarmConfig) -> Iterator[Unused]:
    scheme = config.learning_scheme
    under, by = f"under {scheme}", ("learning_scheme", "simulator", "gsp", "gsp_training", "custom_learner")
    predictor_is_an_agent = config.gsp and config.gsp_training == "ddpg"
    if config.continuous:
        yield Unused([*_EPSILON, "options_per_action"], f"{under}, whose actions are continuous", by)
    else:
        keys = ["min_max_action", *([] if predictor_is_an_agent else ["noise"])]
        yield Unused(keys, f"{under}, whose actions are discrete", by)
    if config.epsilon <= config.eps_min:
        yield Unused(["eps_dec", "eps_decay_episodes"], "unless epsilon is above eps_min", (*_EPSILON, "fine_tune"))
    if config.eps_decay_episodes:
        yield Unused(["eps_dec"], "beside eps_decay_episodes", ("eps_decay_episodes",))
    if config.lr_decay_steps:
        yield Unused(["lr_decay_episodes"], "beside lr_decay_steps", ("lr_decay_steps",))
    if not config.priority_exponent:
        yield Unused(["importance_exponent"], "without priority_exponent", ("priority_exponent",))
    if config.custom_learner:  # It is given the whole config.
        return
    if scheme != "TD3":
        yield Unused(["alpha", "beta", "update_actor_iter"], f"{under}, as it is TD3's", by)
    elif config.lr not in (config.alpha, config.beta) and not (config.gsp and config.gsp_lr is None):
        yield Unused(["lr"], "under TD3 once alpha and beta are set", (*by, "alpha", "beta", "gsp_lr"))
    if config.continuous:
        yield Unused(["replace_target_counter"], f"{under}, whose targets move by tau", by)
    elif not predictor_is_an_agent:
        yield Unused(["tau"], f"{under}, whose target is copied every replace_target_counter updates", by)
    if scheme == "RDDPG" and config.n_step > config.sequence_length:
        yield Unused(["n_step"], "beyond RDDPG's sequence_length", (*by, "sequence_length"))
    if scheme != "RDDPG":
        yield Unused(["sequence_length", "burn_in"], f"{under}, as it is RDDPG's", by)
        if not (config.gsp and config.recurrent):
            yield Unused(EncoderConfig.model_fields, "without RDDPG or a recurrent predictor", (*by, "recurrent"))
    if config.cuda_graphs and (scheme == "RDDPG" or not _runs_on_cuda(config)):
        yield Unused(["cuda_graphs"], "under RDDPG or without a CUDA device", (*by, "device"))


def _by_prediction(config: SwarmConfig) -> Iterator[Unused]:
    if config.custom_observation and not config.global_knowledge:
        yield Unused(["observation_scaling"], "beside custom_observation", ("custom_observation", "global_knowledge"))
    if not config.gsp:
        own = ["custom_message", "custom_target", "custom_predictor", "eval_ablations"]
        yield Unused([*(GspConfig.model_fields.keys() - {"gsp"}), *own], "without gsp", ("gsp", "simulator"))
        if not config.global_knowledge:
            yield Unused(RadioConfig.model_fields, "without gsp or global_knowledge", ("gsp", "global_knowledge"))
        return
    kinds = ("recurrent", "attention", "custom_predictor")
    if not config.neighbors:
        yield Unused(["neighbor_hops"], "without neighbors", ("neighbors",))
    if config.custom_message:
        yield Unused(["gsp_message"], "beside custom_message", ("custom_message",))
    if config.custom_target:
        yield Unused(["gsp_target", "gsp_label_scale"], "beside custom_target", ("custom_target",))
    if config.gsp_target != "turn":
        yield Unused(["gsp_label_scale"], "unless gsp_target is turn", ("gsp_target",))
    if not (config.recurrent or config.attention or config.custom_predictor):
        yield Unused(["gsp_sequence_length"], "on the MLP predictor, which sees one step", kinds)
    if not config.attention:
        yield Unused(["attention_embedding_size"], "without attention", kinds)
    if (config.attention or config.custom_predictor) and config.gsp_training != "ddpg":
        yield Unused(["gsp_hidden_sizes"], "on an attention or custom predictor", (*kinds, "gsp_training"))


def _runs_on_cuda(config: SwarmConfig) -> bool:
    import torch

    return config.device.startswith("cuda") or (config.device == "auto" and torch.cuda.is_available())
