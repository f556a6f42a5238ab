"""Defaults that learn, by task and learner. The schema's own are GSP-RL's, which only its files get."""

from copy import copy
from typing import Any

from pydantic import create_model

from runkit import Layer, resolve
from runkit.secrets import require_variables
from swarm_app.config import ARGOS, BUILTIN, COPPELIASIM, SwarmConfig
from swarm_app.schedules import schedules_for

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
}
# A step costs more in an outside simulator, so there are fewer and each gets more updates.
_TRANSPORT_BUDGETS: dict[str, Settings] = {
    BUILTIN: {"num_steps": 400_000, "learn_every": 8.0, "mem_size": 1_000_000, "num_worlds": 64},
    ARGOS: {"num_steps": 100_000, "learn_every": 4.0, "mem_size": 400_000},
    COPPELIASIM: {"num_steps": 50_000, "learn_every": 1.0, "mem_size": 400_000},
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
_OVER_THE_WIRE: Settings = {"reward_scale": 1.0}
# The size of their rewards is not known, and a Q-network's squared error is the most easily upset by large ones.
_OTHER_DISCRETE_TASKS: Settings = {"huber": True}
_RDDPG: Settings = {"batch_size": 32}  # Its batches are of sequences.

TASK_KEYS = frozenset(
    {*_EVERY_TASK, *_TRANSPORT, *_TRANSPORT_BUDGETS[BUILTIN], *_OTHER_TASKS, *_OTHER_DISCRETE_TASKS, "learning_scheme"}
)


def task_defaults(config: SwarmConfig, *, transport: bool) -> Settings:
    """For the config's simulator and learner. Only ARGoS's protocol carries both the transport task and others."""
    if transport:
        task = _TRANSPORT | _TRANSPORT_BUDGETS[config.simulator]
    else:
        place = _OVER_THE_WIRE if config.is_outside else _IN_PROCESS
        task = _OTHER_TASKS | place | ({} if config.continuous else _OTHER_DISCRETE_TASKS)
    return _EVERY_TASK | task | (_RDDPG if config.learning_scheme == "RDDPG" else {})


def learner_for(config: SwarmConfig) -> str:
    """The one that suits the task's actions. The transport task takes either kind."""
    if config.has_transport_settings:
        return "DDQN"
    from swarm_app.environments import open_environment  # It brings in torch.

    require_variables(config.model_dump(mode="json"))
    environment = open_environment(config, 1)
    environment.close()
    return "DDQN" if environment.spec.action_count else "TD3"


def shown_schema() -> type[SwarmConfig]:
    """The schema with the built-in simulator's defaults, for --help and the settings page."""
    values = task_defaults(SwarmConfig(), transport=True)
    values |= schedules_for(resolve(SwarmConfig, Layer(values, "the defaults")))
    fields: Settings = {}
    for key, value in values.items():
        field = copy(SwarmConfig.model_fields[key])
        field.default = value
        fields[key] = (field.annotation, field)
    return create_model("SwarmConfig", __base__=SwarmConfig, **fields)
