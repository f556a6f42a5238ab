"""Tuned defaults for each task, learner and run length. The schema's own are GSP-RL's, and apply only to its files."""

from copy import copy
from typing import Any

from pydantic import create_model

from gsp_agents import ExternalSimulator
from runkit import Layer, resolve
from swarm_app.config import SwarmConfig
from swarm_app.learner_choice import default_learner

Settings = dict[str, Any]

_EVERY_TASK: Settings = {
    "hidden_sizes": [128, 128],
    "gamma": 0.99,
    "weight_decay": 0.0,
    "eps_min": 0.05,
    "replace_target_counter": 250,
    "tau": 0.02,
    "noise": 0.2,
    "gsp_prediction_scale": 1.0,
    "gsp_hidden_sizes": [64, 64],
    "gsp_batch_size": 128,
    "recurrent_embedding_size": 32,
    "recurrent_hidden_size": 32,
    "recurrent_num_layers": 1,
    "meta_param_size": 16,
    "attention_embedding_size": 32,
}
_TRANSPORT: Settings = {
    "action_repeat": 20,
    "min_max_action": 0.1,
    "observation_scaling": "transport",
    "n_step": 5,
    "reward_scale": 0.005,
    "lr": 5e-4,
    "batch_size": 256,
    "gsp": True,
    "gsp_message": "drive",
    "pooling": True,
}
_OTHER_TASKS: Settings = {
    "num_steps": 100_000,
    "n_step": 3,
    "lr": 1e-3,
    "batch_size": 128,
    "learn_every": 2.0,
    "mem_size": 200_000,
}
_IN_PROCESS: Settings = {"num_worlds": 8, "reward_scale": 0.1}
_EXTERNAL: Settings = {"reward_scale": 1.0}
# The scale of their rewards is unknown, and large ones destabilise a Q-network that is trained on squared error.
_OTHER_DISCRETE_TASKS: Settings = {"huber": True}
_RDDPG: Settings = {"batch_size": 32}  # Its batches are of sequences.
_PPO: Settings = {
    "hidden_sizes": [64, 64],
    "batch_size": 256,
    "max_grad_norm": 1.0,
    "huber": False,
    "mem_size": 50_000,  # Only the predictor has replay, and it should follow the policy.
}
# The reward pays for the payload's direction at any speed. With less entropy, a policy may settle for creeping.
_PPO_IN_TRANSPORT: Settings = {"lr": 2e-3, "gamma": 0.95, "gae_lambda": 0.8, "entropy_coef": 0.05}
_PPO_IN_OTHER_TASKS: Settings = {"normalize_observations": True}

TASK_KEYS = frozenset(
    {*_EVERY_TASK, *_TRANSPORT, *_OTHER_TASKS, *_IN_PROCESS, *_OTHER_DISCRETE_TASKS, "learning_scheme"}
    | {*_PPO, *_PPO_IN_TRANSPORT, *_PPO_IN_OTHER_TASKS, "rollout_length"}
)
SCHEDULE_KEYS = frozenset(
    {"warmup", "eps_dec", "eps_decay_episodes", "lr_decay_steps", "lr_decay_episodes", "log_interval", "eval_interval"}
)

_EXPLORATION_FRACTION = 0.38
_EVALUATIONS, _ROWS_PER_EVALUATION, _SHORTEST_INTERVAL = 10, 2, 1000
_LONGEST_WARMUP = 1000
_STEPS_PER_ROLLOUT, _SHORTEST_ROLLOUT = 1024, 16
# Roughly the quickstart's mean episode length. It only sets the intervals of a run that is counted in episodes.
_STEPS_PER_EPISODE = 100
_MIN_EPISODES_PER_WORLD = 8


def task_defaults(config: SwarmConfig, *, transport: bool | None = None) -> Settings:
    """For the config's simulator and learner. `transport` corrects what the simulator declares, after a handshake."""
    kind = config.simulator_type
    transport = kind.is_transport if transport is None else transport
    if transport:
        task = dict(_TRANSPORT)
    else:
        place = _EXTERNAL if config.is_external else _IN_PROCESS
        task = _OTHER_TASKS | place | ({} if config.continuous else _OTHER_DISCRETE_TASKS)
    if transport == kind.is_transport:
        task.update({key: value for key, value in kind.training_defaults.items() if key != "learning_scheme"})
    # A user's simulator may give one of our settings a default of its own.
    for key in kind.model_fields.keys() & SwarmConfig.model_fields.keys() - {"simulator", "simulator_arguments"}:
        field = kind.model_fields[key]
        if not field.is_required() and field.default != SwarmConfig.model_fields[key].default:
            task[key] = field.get_default(call_default_factory=True)
    if config.scheme.is_on_policy:
        task |= _PPO | (_PPO_IN_TRANSPORT if transport else _PPO_IN_OTHER_TASKS)
    return _EVERY_TASK | task | (_RDDPG if config.learning_scheme == "RDDPG" else {})


def expected_steps(config: SwarmConfig) -> int:
    amount, unit = config.length
    return amount if unit == "step" else amount * _STEPS_PER_EPISODE


def schedules_for(config: SwarmConfig) -> Settings:
    """Learning rates decay over the whole run, and epsilon over a little more than its first third."""
    (amount, unit), steps, chosen = config.length, expected_steps(config), config.model_fields_set
    between_evaluations = max(steps // _EVALUATIONS, _SHORTEST_INTERVAL)
    values: Settings = {
        "eval_interval": between_evaluations,
        "log_interval": between_evaluations // _ROWS_PER_EVALUATION,
        "warmup": min(steps // 10, _LONGEST_WARMUP),
    }
    if not chosen & {"lr_decay_steps", "lr_decay_episodes"}:
        values[f"lr_decay_{unit}s"] = amount
    if unit == "episode":
        # More worlds than this would play all the episodes at once, before anything had been learned.
        values["num_worlds"] = min(config.num_worlds, max(amount // _MIN_EPISODES_PER_WORLD, 1))
        if "eps_dec" not in chosen:
            values["eps_decay_episodes"] = max(round(amount * _EXPLORATION_FRACTION), 1)
    elif (decay := config.epsilon - config.eps_min) > 0:
        values["eps_dec"] = float(f"{decay * config.learn_every / (steps * _EXPLORATION_FRACTION):.3g}")
    return values


def world_count(config: SwarmConfig) -> int:
    simulator = config.make_simulator() if config.is_external else None
    return len(simulator.ports) if isinstance(simulator, ExternalSimulator) else config.num_worlds


def rollout_length_for(config: SwarmConfig) -> int:
    """A rollout has about as many steps in all, however many worlds take them."""
    return max(_STEPS_PER_ROLLOUT // world_count(config), _SHORTEST_ROLLOUT)


def shown_schema() -> type[SwarmConfig]:
    """The schema with the built-in simulator's defaults, for --help and the settings page."""
    learner = {"learning_scheme": default_learner(SwarmConfig(), with_replay=False)}
    values = task_defaults(SwarmConfig(**learner)) | learner
    values |= schedules_for(config := resolve(SwarmConfig, Layer(values, "the defaults")))
    values["rollout_length"] = rollout_length_for(config)
    fields: Settings = {}
    for key, value in values.items():
        field = copy(SwarmConfig.model_fields[key])
        field.default = value
        fields[key] = (field.annotation, field)
    return create_model("SwarmConfig", __base__=SwarmConfig, **fields)
