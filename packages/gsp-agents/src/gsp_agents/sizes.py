"""The sizes of a robot's inputs and outputs."""

from dataclasses import dataclass

import torch

from gsp_agents import pooling, sensing
from gsp_agents.communication import Topology
from gsp_agents.config import ActorConfig
from gsp_agents.environment import Spec
from gsp_agents.parts import Parts, require_shape
from gsp_agents.targets import Target

ROBOT_STATE_SIZE = 4
FLOAT_BYTES = 4
PROBE_ROBOTS = 3


@dataclass(frozen=True)
class Sizes:
    streams: int
    message: int
    """The numbers that a robot sends."""
    senders: int
    """The robots whose messages each one receives, with itself."""
    heard: int
    """The predictor's inputs for one step."""
    steps: int
    """The length of the predictor's window."""
    predicted: int
    others: int
    """Other robots whose states are known."""
    inputs: int
    """What the learner sees: any kind, then the observation, then the others' states, then the prediction."""
    received: int
    """Numbers that reach a robot from the others in a step."""

    @property
    def window(self) -> int:
        return self.heard * self.steps

    @classmethod
    def of(cls, config: ActorConfig, spec: Spec, parts: Parts) -> "Sizes":
        """Calls the custom parts on zeros, and raises ValueError if one gives the wrong shape."""
        readings = torch.zeros(PROBE_ROBOTS, spec.observation_size)
        if parts.observation:
            features = parts.observation(readings)
            observed = require_shape("observation", features, PROBE_ROBOTS, None, meaning="[robots, m]").shape[1]
        else:
            observed = spec.observation_size + (config.observation_scaling != "none") * sensing.ADDED_BY_SCALING
        width = senders = heard = predicted = received = 0
        if config.gsp:
            if parts.message:
                require_shape("message", parts.message(readings), PROBE_ROBOTS, meaning="[robots]")
            predicted = Target(config, spec, parts).size
            topology = Topology.of(config, spec.robots)
            width, senders = topology.width(predicted), topology.senders.shape[1]
            statistics = pooling.RING_STATISTICS if config.broadcast else pooling.STATISTICS
            heard = width * (statistics if config.pools_messages else senders)
            received = len(set(topology.senders[0]) - {0}) * width
        steps = config.gsp_sequence_length if config.recurrent or config.attention or parts.predictor else 1
        others = spec.robots - 1 if config.global_knowledge else 0
        known = (pooling.STATISTICS if config.pooling and others else others) * ROBOT_STATE_SIZE
        inputs, received = len(spec.kinds) + observed + known + predicted, received + others * ROBOT_STATE_SIZE
        return cls(spec.streams, width, senders, heard, steps, predicted, others, inputs, received)


def replay_bytes(config: ActorConfig, spec: Spec, parts: Parts) -> int:
    """The memory of an actor's full buffers, including each stream's pending n-step transitions."""
    sizes = Sizes.of(config, spec, parts)
    transition = 2 * sizes.inputs + (spec.action_size or 2) + 2 + spec.action_mask * (spec.action_count or 0)
    prediction = sizes.window * (2 if config.gsp_training == "ddpg" else 1) + sizes.predicted
    if config.scheme.is_on_policy:
        # An update holds two more copies of a rollout, whose rows have one observation but may have a memory.
        memory = config.use_lstm * 2 * config.recurrent_num_layers * config.recurrent_hidden_size
        rollout = 3 * spec.streams * (config.rollout_length + 2) * (transition - sizes.inputs + memory + 4)
        return (rollout + config.mem_size * prediction) * FLOAT_BYTES
    waiting = config.sequence_length if config.learning_scheme == "RDDPG" else config.n_step
    return (
        (config.mem_size + spec.streams * max(waiting, config.gsp_horizon)) * (transition + prediction) * FLOAT_BYTES
    )
