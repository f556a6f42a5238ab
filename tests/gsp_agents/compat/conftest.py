import numpy as np
import pytest
import torch

from gsp_agents.compat import Actor

CONFIG = {
    "GAMMA": 0.9,
    "TAU": 0.25,
    "ALPHA": 1e-3,
    "BETA": 2e-3,
    "LR": 1e-3,
    "EPSILON": 1.0,
    "EPS_MIN": 0.1,
    "EPS_DEC": 0.01,
    "BATCH_SIZE": 12,
    "MEM_SIZE": 600,
    "REPLACE_TARGET_COUNTER": 3,
    "NOISE": 0.1,
    "UPDATE_ACTOR_ITER": 2,
    "WARMUP": 0,
    "GSP_LEARNING_FREQUENCY": 1,
    "GSP_BATCH_SIZE": 6,
}
SIZES = {
    "id": 7,
    "input_size": 4,
    "output_size": 2,
    "min_max_action": 2.0,
    "meta_param_size": 5,
    "recurrent_hidden_size": 8,
    "recurrent_embedding_size": 6,
    "recurrent_num_layers": 2,
    "gsp_input_size": 3,
    "gsp_min_max_action": 0.5,
    "gsp_sequence_length": 3,
}
PREDICTORS = {
    None: {},
    "mlp": {"gsp": True},
    "recurrent": {"gsp": True, "recurrent_gsp": True},
    "attention": {"gsp": True, "attention": True},
}


@pytest.fixture(autouse=True)
def seeded_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture
def config():
    return dict(CONFIG)


@pytest.fixture
def make():
    """`make(network, predictor, **changes)`: keys in upper case change the config, the others the arguments."""

    def build(network, predictor=None, **changes):
        config = CONFIG | {key: value for key, value in changes.items() if key.isupper()}
        arguments = {key: value for key, value in changes.items() if not key.isupper()}
        return Actor(config=config, network=network, **SIZES | PREDICTORS[predictor] | arguments)

    return build


@pytest.fixture
def fill():
    """`fill(actor, steps)` stores random episodes of 6 steps, for the policy and for the predictor if there is one."""

    def store(actor, steps=12):
        rng = np.random.default_rng(1)
        states = rng.normal(size=(steps + 1, actor.network_input_size))
        gsp_input = rng.normal(size=(steps + 1, actor.gsp_network_input))
        for step in range(steps):
            action = rng.integers(2) if "q_eval" in actor.networks else rng.uniform(-2, 2, 2)
            actor.store_agent_transition(states[step], action, rng.normal(), states[step + 1], step % 6 == 5)
            if actor.gsp:
                actor.store_gsp_transition(
                    gsp_input[step], rng.random(), rng.normal(), gsp_input[step + 1], step % 6 == 5
                )
        return actor

    return store


@pytest.fixture
def weights():
    """`weights(actor)`: a copy of every weight, by name."""

    def copied(actor):
        return {
            f"{group}.{key}.{name}": tensor.clone()
            for group, networks in {"policy": actor.networks, "gsp": actor.gsp_networks or {}}.items()
            for key, network in networks.items()
            if isinstance(network, torch.nn.Module)
            for name, tensor in network.state_dict().items()
        }

    return copied
