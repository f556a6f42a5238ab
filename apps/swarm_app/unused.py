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
    PpoConfig,
    RadioConfig,
)
from runkit import WandbConfig
from swarm_app.config import SwarmConfig
from swarm_app.task import foreign_keys
from swarm_app.user_code import CustomConfig

_EPSILON = ("epsilon", "eps_min", "eps_dec", "eps_decay_episodes")
_PREDICTOR_TRAINING = ("gsp_training", "gsp_lr", "gsp_batch_size", "gsp_learning_frequency")
_MESSAGES = ("neighbors", "broadcast", "neighbor_hops", "gsp_message", "message_bits", "custom_message")
_BY_LEARNER = ("learning_scheme", "continuous_actions", "simulator", "gsp", "gsp_training", "custom_learner")
_OWN_KEYS = {
    ("TD3",): ["alpha", "beta", "update_actor_iter"],
    ("RDDPG",): ["burn_in"],
    ("SAC",): ["initial_temperature", "target_entropy"],
    ("DQN", "DDQN"): ["dueling"],
    ("QMIX",): ["mixer_size"],
    ("IPPO", "MAPPO"): list(PpoConfig.model_fields),
}
_TRAINING = (
    *(
        LearnerConfig.model_fields.keys()
        - {"learning_scheme", "continuous_actions", "hidden_sizes", "dueling", "compile"}
    ),
    *(PpoConfig.model_fields.keys() - {"use_lstm"}),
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
    *(ActorConfig.model_fields.keys() - {"learning_scheme", "continuous_actions", "device"}),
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
    for rules in (_by_action, _by_task, _by_exploration, _by_storage, _by_learner, _by_prediction):
        for rule in rules(config):
            found = dict.fromkeys(rule.keys, rule) | found
    return found


def _by_action(config: SwarmConfig) -> Iterator[Unused]:
    if not config.trains:
        yield Unused(_TRAINING, "without training", ("eval_only", "export_only"), is_expected=True)
    if config.export_only:
        yield Unused(_SIMULATION, "on an export", ("export_only",), is_expected=True)
    if not config.export_c:
        yield Unused(["export_c_weights"], "without export_c", ("export_c",))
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
    if not config.walls:
        yield Unused(["wall_thickness"], "without walls", ("walls",))
    if not config.num_obstacles:
        yield Unused(["coppelia_obstacle"], "without num_obstacles", ("num_obstacles",))
    if not config.max_num_robot_failures:
        yield Unused(["chance_failure"], "without max_num_robot_failures", ("max_num_robot_failures",))


def _by_exploration(config: SwarmConfig) -> Iterator[Unused]:
    scheme, under = config.scheme, f"under {config.learning_scheme}"
    if scheme.actions != "either":
        yield Unused(["continuous_actions"], f"{under}, whose actions are always {scheme.actions}", _BY_LEARNER)
    kind, key = ("continuous", "options_per_action") if config.continuous else ("discrete", "min_max_action")
    yield Unused([key], f"{under}, whose actions are {kind}", _BY_LEARNER)
    why = "which samples its actions" if scheme.exploration == "sampling" else f"whose actions are {kind}"
    if scheme.exploration != "epsilon":
        yield Unused(_EPSILON, f"{under}, {why}", _BY_LEARNER)
    if scheme.exploration != "noise" and not _predictor_is_an_agent(config):
        yield Unused(["noise"], f"{under}, {why}", _BY_LEARNER)
    if config.epsilon <= config.eps_min:
        yield Unused(["eps_dec", "eps_decay_episodes"], "unless epsilon is above eps_min", (*_EPSILON, "fine_tune"))
    if config.eps_decay_episodes:
        yield Unused(["eps_dec"], "beside eps_decay_episodes", ("eps_decay_episodes",))


def _by_storage(config: SwarmConfig) -> Iterator[Unused]:
    under = f"under {config.learning_scheme}"
    if config.scheme.is_on_policy:
        keys = ["warmup", "learn_every", "n_step", "priority_exponent", "importance_exponent"]
        yield Unused([*keys, *([] if config.gsp else ["mem_size"])], f"{under}, which has no replay", _BY_LEARNER)
    else:
        yield Unused(["rollout_length"], f"{under}, which learns from replay", _BY_LEARNER)
    if not config.priority_exponent:
        yield Unused(["importance_exponent"], "without priority_exponent", ("priority_exponent",))


def _by_learner(config: SwarmConfig) -> Iterator[Unused]:
    name, scheme, by = config.learning_scheme, config.scheme, _BY_LEARNER
    under = f"under {name}"
    if config.lr_decay_steps:
        yield Unused(["lr_decay_episodes"], "beside lr_decay_steps", ("lr_decay_steps",))
    if config.custom_learner:  # It is given the whole config.
        return
    for owners, keys in _OWN_KEYS.items():
        if name not in owners:
            yield Unused(keys, f"{under}, only under {' or '.join(owners)}", by)
    if name == "TD3" and config.lr not in (config.alpha, config.beta) and not (config.gsp and config.gsp_lr is None):
        yield Unused(["lr"], "under TD3 once alpha and beta are set", (*by, "alpha", "beta", "gsp_lr"))
    copies_targets = scheme.exploration == "epsilon"
    targets = (
        "whose target is copied every replace_target_counter updates"
        if copies_targets
        else "whose targets move by tau"
    )
    targets = "which has no target networks" if scheme.is_on_policy else targets
    if not copies_targets:
        yield Unused(["replace_target_counter"], f"{under}, {targets}", by)
    if (copies_targets or scheme.is_on_policy) and not _predictor_is_an_agent(config):
        yield Unused(["tau"], f"{under}, {targets}", by)
    if name == "RDDPG" and config.n_step > config.sequence_length:
        yield Unused(["n_step"], "beyond RDDPG's sequence_length", (*by, "sequence_length"))
    if scheme.is_on_policy and config.use_lstm and config.sequence_length > config.rollout_length:
        yield Unused(
            ["sequence_length"], f"beyond rollout_length, which is {config.rollout_length}", (*by, "rollout_length")
        )
    if name == "SAC" and config.fine_tune:
        reason = "with fine_tune, which loads the temperature that was learned"
        yield Unused(["initial_temperature"], reason, ("fine_tune",), is_expected=True)
    if not (name == "RDDPG" or (scheme.is_on_policy and config.use_lstm)):
        yield Unused(["sequence_length"], "without RDDPG or use_lstm", (*by, "use_lstm"))
        if not (config.gsp and config.recurrent):
            reason = "without RDDPG, use_lstm or a recurrent predictor"
            yield Unused(EncoderConfig.model_fields, reason, (*by, "use_lstm", "recurrent"))
    if not config.compile and _runs_on_cuda(config):
        yield Unused(["compile"], "on a CUDA device", ("device",))


def _predictor_is_an_agent(config: SwarmConfig) -> bool:
    return config.gsp and config.gsp_training == "ddpg"


def _by_prediction(config: SwarmConfig) -> Iterator[Unused]:
    if config.custom_observation and not config.global_knowledge:
        yield Unused(["observation_scaling"], "beside custom_observation", ("custom_observation", "global_knowledge"))
    if not (config.global_knowledge or (config.sends_messages and not config.neighbors)):
        reason = "beside neighbors" if config.sends_messages else "without gsp or global_knowledge"
        yield Unused(["pooling"], reason, ("gsp", "global_knowledge", "neighbors", "simulator"), is_expected=True)
    if not config.sends_messages:
        yield Unused(_MESSAGES, "without gsp or raw_messages", ("gsp", "raw_messages", "simulator"))
        if not config.global_knowledge:
            yield Unused(RadioConfig.model_fields, "without gsp or global_knowledge", ("gsp", "global_knowledge"))
    elif not config.neighbors:
        yield Unused(["neighbor_hops"], "without neighbors", ("neighbors",))
    if config.sends_messages and config.custom_message:
        yield Unused(["gsp_message"], "beside custom_message", ("custom_message",))
    if not config.gsp:
        keys = GspConfig.model_fields.keys() - {"gsp", "raw_messages", *_MESSAGES}
        own = ["custom_target", "custom_predictor", "eval_ablations"]
        yield Unused([*keys, *own], "without gsp", ("gsp", "simulator"))
        return
    kinds = ("recurrent", "attention", "custom_predictor")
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
