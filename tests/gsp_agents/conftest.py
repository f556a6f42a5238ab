import gymnasium
import pytest

from gsp_agents import Actor, ActorConfig, BuiltinEnvironment, GymnasiumEnvironment, TrainingLoop
from swarm_sim import TransportConfig

SMALL = {
    "hidden_sizes": [16, 16],
    "gsp_hidden_sizes": [16],
    "recurrent_embedding_size": 8,
    "recurrent_hidden_size": 8,
    "recurrent_num_layers": 2,
    "meta_param_size": 4,
    "attention_embedding_size": 8,
    "sequence_length": 6,
    "burn_in": 2,
    "batch_size": 8,
    "gsp_batch_size": 8,
    "gsp_learning_frequency": 1,
    "mem_size": 500,
    "warmup": 12,
    "learn_every": 3,
    "lr": 1e-3,
    "eps_dec": 0.01,
    "device": "cpu",
}


@pytest.fixture
def small():
    return dict(SMALL)


@pytest.fixture
def gym(monkeypatch):
    """`gym(task, worlds, **arguments)` gives the worlds of a Gymnasium class."""

    def build(task, worlds=1, **arguments):
        registered = gymnasium.envs.registration.EnvSpec("Tiny-v0", task, disable_env_checker=True)
        monkeypatch.setitem(gymnasium.registry, "Tiny-v0", registered)
        return GymnasiumEnvironment("Tiny-v0", worlds, arguments=arguments)

    return build


@pytest.fixture
def transport():
    """`transport(continuous, worlds, **scenario)`: episodes of 12 steps, so that tests cross their ends."""

    def build(continuous=False, worlds=3, **scenario):
        config = TransportConfig(**{"action_repeat": 10, "max_ticks": 120, **scenario})
        return BuiltinEnvironment(config, worlds, continuous=continuous)

    return build


@pytest.fixture
def swarm(transport):
    """`swarm(scenario, **settings)` gives a training loop on the transport task."""

    def build(scenario=None, **settings):
        config = ActorConfig(**{**SMALL, "observation_scaling": "transport", **settings})
        environment = transport(config.continuous, **scenario or {})
        return TrainingLoop(Actor(config, environment.spec), environment)

    return build
